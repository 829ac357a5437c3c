"""Startup checks and core counts of a rank."""

import builtins
import io
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from faceshards.ranks import count_cores_per_rank, count_usable_cores
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import RuntimeConfig
from supcon_mpl.distributed import context
from supcon_mpl.distributed.launcher import RankInfo
from supcon_mpl.engine.deepspeed_engine import import_deepspeed


def test_two_ranks_on_one_gpu_are_rejected_before_nccl_connects(monkeypatch):
    def fail_to_connect(*_, **__):
        raise RuntimeError("Duplicate GPU detected")

    store, rank_infos = dist.HashStore(), [RankInfo(rank, 2, rank) for rank in range(2)]
    monkeypatch.setattr(context, "read_rank_info", rank_infos.pop)
    monkeypatch.setattr(context.hardware, "choose_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-0", name="V100"))
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "rendezvous", lambda _, rank, size, timeout: iter([(store, rank, size)]))
    monkeypatch.setattr(dist, "init_process_group", fail_to_connect)
    with ThreadPoolExecutor(2) as threads:
        for rank in [threads.submit(context.DistributedContext, RuntimeConfig(timeout=10)) for _ in range(2)]:
            with pytest.raises(UserError, match="2 ranks have only 1 GPU"):
                rank.result()


def test_importing_deepspeed_probes_no_op(distributed, monkeypatch):
    ops, probes = import_deepspeed(distributed.device.type).ops, []
    monkeypatch.delattr(ops, "__compatible_ops__")
    monkeypatch.setattr(ops, "_probe_compatible_ops", lambda: probes.append(None) or {})
    import_deepspeed.__wrapped__(distributed.device.type)
    assert not ops.__compatible_ops__.get("deepspeed_shm_comm")
    assert not probes


@pytest.mark.parametrize(
    ("quota", "affinity_count", "expected", "expected_per_rank"),
    [("400000 100000", 64, 4, 2), ("max 100000", 64, 64, 32), ("max 100000", 8, 8, 8)],
)
def test_core_count_honors_the_cgroup_quota(monkeypatch, quota, affinity_count, expected, expected_per_rank):
    quota_path, open_file, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity_count)))
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota_path or exists(path))
    monkeypatch.setattr(
        builtins, "open", lambda path, *a, **k: io.StringIO(quota) if path == quota_path else open_file(path, *a, **k)
    )
    assert count_usable_cores() == expected
    assert count_cores_per_rank(2) == expected_per_rank
