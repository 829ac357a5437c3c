"""Checks of a machine, or of every rank under a launcher. Each returns a summary, or raises a UserError."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.config.schema import Config
from supcon_mpl.data.loading.jpegs import JpegSource
from supcon_mpl.data.loading.opencv_reader import OpenCvReader
from supcon_mpl.data.loading.readers import find_decode_error
from supcon_mpl.distributed.context import DistributedContext, init_distributed
from supcon_mpl.distributed.hardware import CUDA_12_INSTALL_HINT
from supcon_mpl.engine.backend import Backend
from supcon_mpl.tracking.store import check_store, choose_uri, get_public_uri
from supcon_mpl.training.accelerate import apply_accelerate_settings

MESSAGE_BYTES = 32 << 20


@dataclass(frozen=True)
class CheckResult:
    check: str
    passed: bool
    detail: str
    ranks: list[int]


def run_checks(config: Config, shards: list[str]) -> Iterator[CheckResult]:
    """Run every check, and yield each distinct outcome with its ranks. Every rank must call this."""
    config = apply_accelerate_settings(config)
    distributed = init_distributed(config.runtime)
    checks: list[tuple[str, Callable[[], str]]] = [
        ("device", partial(_check_device, distributed)),
        ("ranks", partial(_check_all_reduce, distributed)),
        ("DeepSpeed", partial(_check_deepspeed, config, distributed)),
        ("DALI", partial(_check_dali, distributed)),
        *(
            ("shards", partial(_check_shards, location))
            for location in shards + config.data.labeled + config.data.unlabeled
        ),
        ("MLflow", lambda: distributed.run_on_rank_zero(partial(_check_mlflow, config))),
    ]
    for name, check in checks:
        try:
            outcome = True, check()
        except UserError as error:
            outcome = False, str(error)
        outcomes = distributed.all_gather_object(outcome)
        for distinct in dict.fromkeys(outcomes):
            yield CheckResult(
                name, *distinct, [rank for rank, rank_outcome in enumerate(outcomes) if rank_outcome == distinct]
            )


def _check_device(distributed: DistributedContext) -> str:
    torch_build = f"torch {torch.__version__}"
    gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if not torch.cuda.is_available() and not gpus_hidden and any(Path("/dev").glob("nvidia[0-9]*")):
        raise UserError(
            f"this node has a GPU that {torch_build} cannot use; check CUDA_VISIBLE_DEVICES, and for a driver "
            f"older than 580 {CUDA_12_INSTALL_HINT}"
        )
    try:
        ones = torch.ones(1, 1, 3, 3, device=distributed.device)
        torch.conv2d(ones, ones).item()
    except RuntimeError as error:
        raise UserError(
            f"{torch_build} fails on the {distributed.device_name} ({describe_error(error)}); {CUDA_12_INSTALL_HINT}"
        ) from error
    return f"{distributed.device_name}, {torch_build}, profile {distributed.profile.name}"


def _check_all_reduce(distributed: DistributedContext) -> str:
    if distributed.world_size == 1:
        return "one process; run doctor under your launcher to test the network"
    message = torch.ones(MESSAGE_BYTES // 4, device=distributed.device)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        distributed.start_all_reduce(message)()
        total = message[-1].item()
        seconds.append(time.perf_counter() - start)
    if total != distributed.world_size**3:
        raise UserError(
            f"an all-reduce returned {total:g}, expected {distributed.world_size**3}; "
            "export NCCL_P2P_DISABLE=1, and turn off PCIe ACS"
        )
    transferred_bits = 8 * MESSAGE_BYTES * 2 * (distributed.world_size - 1) / distributed.world_size
    gigabits_per_second = transferred_bits / max(distributed.all_gather_object(min(seconds))) / 1e9
    host_count = len(set(distributed.hosts))
    return (
        f"{distributed.world_size} ranks on {host_count} host(s); all-reduce at {gigabits_per_second:.2f} Gb/s per rank"
    )


def _check_deepspeed(config: Config, distributed: DistributedContext) -> str:
    backend = Backend(config, distributed)
    engine = backend.engine("probe", torch.nn.Linear(4, 2).to(distributed.device))
    engine.backward(engine(torch.ones(8, 4, device=distributed.device)).float().mean())
    if not engine.step():
        raise UserError(f"a step in {backend.precision} overflowed; set runtime.precision=fp32")
    return f"takes a step in {backend.precision} at ZeRO {config.runtime.zero or 0}"


def _check_dali(distributed: DistributedContext) -> str:
    try:
        from supcon_mpl.data.loading.dali_reader import DaliReader
    except ModuleNotFoundError:
        return "not installed, so OpenCV decodes; the cu13 and cu12 extras install it"
    coarse = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    jpegs = cv2.imencode(".jpg", cv2.resize(coarse, (256, 256)))[1].reshape(1, -1)
    reader = DaliReader(80, 1, distributed.device)
    if decode_error := find_decode_error(reader, OpenCvReader(80, 1), jpegs):
        raise UserError(
            f"{reader.name}, fails ({decode_error}); set data.decoder=cpu, or on a V100 {CUDA_12_INSTALL_HINT}"
        )
    return f"{reader.name}, agrees with OpenCV"


def _check_shards(location: str) -> str:
    shards = ShardSet(location)
    first_rows = np.unique(shards.samples["tar"], return_index=True)[1]
    tar_count = len(JpegSource(shards).read_rows(first_rows))
    return f"{location}: {len(shards.samples):,} faces; read one from each of its {tar_count:,} tars"


def _check_mlflow(config: Config) -> str:
    uri = choose_uri(config.tracking.uri)
    check_store(uri)
    return f"{get_public_uri(uri) or 'the store'} can be used"
