import os
import shutil
import subprocess

import pytest
import yaml

from support.runs import (
    SCRIPTS_DIRECTORY,
    assert_same_weights,
    create_cpu_environment,
    find_free_port,
    load_run_weights,
    start_process,
    wait_for_processes,
)

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # inside namespaces that reach only each other


@pytest.fixture(scope="module")
def nodes():
    """Create two network namespaces joined by a veth pair, and yield the command prefix that enters each."""
    names = [f"supcon-{os.getpid()}-{node}" for node in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and permission to create network namespaces")
    commands = [
        f"netns add {names[1]}",
        f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}",
    ]
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {subcommand}"
            for subcommand in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def build_accelerate_command(root, directory, node):
    return [
        SCRIPTS_DIRECTORY / "accelerate", "launch", "--config_file", root / "launchers" / "accelerate-v100.yaml",
        "--mixed_precision", "no", "--num_machines", 2, "--num_processes", 2, "--machine_rank", node,
        "--main_process_ip", ADDRESSES[0], "--main_process_port", 29500, "-m", "supcon_mpl",
    ]  # fmt: skip


def build_deepspeed_command(root, directory, node):
    (directory / f"hosts{node}").write_text((root / "launchers" / "hostfile").read_text().replace("slots=4", "slots=1"))
    return [
        SCRIPTS_DIRECTORY / "deepspeed", "--hostfile", directory / f"hosts{node}", "--no_ssh", "--node_rank", node,
        "--master_addr", ADDRESSES[0], "--module", "supcon_mpl",
    ]  # fmt: skip


@pytest.mark.parametrize("launcher", [build_accelerate_command, build_deepspeed_command])
def test_two_nodes_end_with_the_weights_of_two_ranks_on_one(
    launcher, nodes, two_rank_run, train_arguments, pytestconfig, tmp_path
):
    env = create_cpu_environment(GLOO_SOCKET_IFNAME="eth0", SOME_TOKEN="do-not-write-this")
    del env["CUDA_VISIBLE_DEVICES"]  # deepspeed rejects it together with a hostfile
    env["ACCELERATE_USE_CPU"] = "true"
    commands = [
        [*prefix, *launcher(pytestconfig.rootpath, tmp_path, node), *train_arguments(tmp_path / "run")]
        for node, prefix in enumerate(nodes)
    ]
    assert "2 x CPU" in wait_for_processes([start_process(command, env=env, cwd=tmp_path) for command in commands])[0]
    assert_same_weights(load_run_weights(tmp_path / "run"), load_run_weights(two_rank_run))
    assert not any(b"do-not-write-this" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_torchrun(two_rank_run, train_arguments, tmp_path):
    torchrun = SCRIPTS_DIRECTORY / "torchrun"
    launcher = [torchrun, "--nproc-per-node", 2, "--master-port", find_free_port(), "-m", "supcon_mpl"]
    wait_for_processes([start_process([*launcher, *train_arguments(tmp_path)])])
    assert_same_weights(load_run_weights(tmp_path), load_run_weights(two_rank_run))


def test_accelerates_precision_and_zero_stage_reach_the_run(train_arguments, pytestconfig, tmp_path):
    config_file = pytestconfig.rootpath / "launchers/accelerate-rtx3090.yaml"
    launcher = [
        SCRIPTS_DIRECTORY / "accelerate", "launch", "--config_file", config_file,
        "--num_processes", 2, "--zero_stage", 2, "--main_process_port", find_free_port(), "-m", "supcon_mpl",
    ]  # fmt: skip
    settings = "runtime.precision=auto", "pretrain.steps=0", "finetune.steps=0", "train.steps=2"
    (output,) = wait_for_processes([start_process([*launcher, *train_arguments(tmp_path, *settings)])])
    assert "2 x CPU, bf16, ZeRO 2" in output
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["runtime"]["zero"] == 2
