"""The rows that `run.py` times. Each runs in a separate process, so that none inherits memory or threads."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil
import torch

from baselines import BaselineTrainer
from faceshards.shardset import ShardSet
from kernel_profile import profile_step
from supcon_mpl.config.schema import Config
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.loading.readers import choose_reader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.distributed.context import DistributedContext, init_distributed
from supcon_mpl.distributed.hardware import get_fastest_precision, get_peak_memory
from supcon_mpl.engine.backend import prepare_for_inference
from supcon_mpl.engine.flops import PassCost, measure_matmul_flops
from supcon_mpl.evaluation.scoring import compute_margins_and_features
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.tuning import prepare_tuning
from supcon_mpl.probing.feature_cache import PLAIN_VIEW, FeatureCache
from supcon_mpl.probing.feature_store import FeatureStore
from supcon_mpl.training.batch_source import ImageBatchSource
from supcon_mpl.training.configuration import build_config
from supcon_mpl.training.networks import create_model_spec, load_starting_models
from supcon_mpl.training.plan import convert_to_global_batches, plan_stages
from supcon_mpl.training.step_runner import StepRunner

REFERENCE_BASELINES: dict[str, dict[str, bool]] = {
    "plain": {"tuned": False},
    "tuned": {},
    "tuned-fp32": {"autocast": False},
    "compiled": {"compiled": True},
    "compiled-fp32": {"compiled": True, "autocast": False},
}
"""Ratios are to the fastest of these. The other baselines only show where the time goes."""
BASELINES = REFERENCE_BASELINES | {
    "tuned-our-passes": {"minimal_passes": True},
    "tuned-no-loader": {"loader": False},
    "tuned-evaluation": {"loader": False},
    "tuned-features": {"loader": False},
}
TOOLKIT_VARIANTS: dict[str, dict[str, Any]] = {
    "ours": {},
    "ours-no-cache": {"data.cache_gb": 0},
    "ours-compiled": {"runtime.compile": True},
    "ours-not-compiled": {"runtime.compile": False},
    "ours-no-overlap": {"runtime.overlap": False},
    "ours-no-graphs": {"runtime.cuda_graphs": False},
    "ours-no-loader": {},
    "ours-loader-alone": {"data.cache_gb": 0},
    "ours-cpu-loader-alone": {"data.cache_gb": 0, "data.decoder": "cpu"},
    "ours-evaluation": {"data.cache_gb": 0},
    "ours-features": {"data.cache_gb": 0},
}
INFERENCE_ROWS = ("evaluation", "features")
"""Suffixes of the rows that do not train. Each is compared with the `tuned` row of the same suffix."""
WARM_UP_ROUNDS = 2
"""These rounds compile, drain what the loaders fetched during start-up, and let the heap reach its size."""
ROUNDS = 5
INFERENCE_IMAGE_MULTIPLIER = 2
"""An evaluation round scores this many times the images of a training round."""


@dataclass(frozen=True)
class Workload:
    shards: str
    steps: int
    settings: dict[str, Any]
    """Batch sizes are per rank. Baselines use only `model.*`, `batch.*` and `method.name`."""
    timeout_seconds: int = 0
    """For one row; 0 is no limit."""
    profile: bool = False

    def build_row_config(self, name: str) -> Config:
        values = {"data.labeled": self.shards, "method.threshold": 0, "train.steps": 10**6, "batch.per_rank": True}
        return build_config(values | self.settings | TOOLKIT_VARIANTS.get(name, {}))

    def count_flops(self, name: str) -> float:
        """Return the FLOPs per source image of the row `name`, assuming that every pass runs every layer."""
        config = self.build_row_config(name)
        cost = PassCost.from_detector(_build_network(config), config.model.size, config.model.tune == "all")
        labeled, unlabeled, train_flops = config.batch.labeled, config.batch.unlabeled, cost.forward + cost.backward
        if name.endswith("loader-alone"):
            return 0
        if name.endswith(INFERENCE_ROWS):
            return cost.forward
        if config.method.name != "supcon-mpl":
            return train_flops * (2 if config.method.name == "supcon" else 1)
        uses_release_passes = name in BASELINES and "our-passes" not in name
        inference_images = 4 * labeled + 2 * unlabeled if uses_release_passes else 3 * labeled + unlabeled
        return 2 * train_flops + cost.forward * inference_images / (labeled + unlabeled)


def _build_network(config: Config, initial: Detector | None = None) -> Detector:
    torch.manual_seed(0)  # teacher and student start equal, as they do from pretrained weights
    network = initial or create_model_spec(config.model).build()
    prepare_tuning(network, config.model)
    return network.train()


class ToolkitTrainer:
    """The `StepRunner` that `train` uses, with its default settings."""

    def __init__(self, name: str, workload: Workload, distributed: DistributedContext) -> None:
        config = convert_to_global_batches(workload.build_row_config(name), distributed.world_size)
        self._distributed, self._data = distributed, select_data(config.data, needs_unlabeled=True)
        reader = choose_reader(config.data, config.model.size, distributed, self._data.labeled)
        self._loader = FaceLoader(config.model.size, distributed.device, distributed.core_count, config.data.cache_gb)
        (stage,) = plan_stages(config, distributed.world_size)
        initial_models = {role: model.detector for role, model in load_starting_models(config.model).items()}
        networks = {role: _build_network(config, initial_models.get(role)) for role in stage.networks}
        self.accepted: list[torch.Tensor] = []
        if name == "ours-features":
            store = FeatureStore(Path(os.devnull))  # data.cache_gb=0 stores nothing, so every round computes
            self._feature_cache = FeatureCache(
                networks["student"], create_model_spec(config.model), store, distributed, config.data,
                get_fastest_precision(distributed.device),
            )  # fmt: skip
            return
        if name == "ours-evaluation":
            self._detector = networks["student"]
            prepare_for_inference(self._detector, config.model.size, distributed.device)
            return
        source = ImageBatchSource(config, distributed, create_model_spec(config.model), reader)
        self._step_runner = StepRunner(stage, networks, self._data, self._loader, source, config, distributed)
        streams = self._step_runner.streams
        if name == "ours-no-loader":
            streams |= {key: repeat(next(stream)) for key, stream in streams.items()}
        if name.endswith("loader-alone"):
            self.train_step = lambda: list(map(next, streams.values()))

    def train_step(self) -> None:
        metrics = self._step_runner.train_step()
        if "accepted" in metrics:
            self.accepted.append(metrics["accepted"])

    def evaluate(self, count: int) -> None:
        compute_margins_and_features(self._detector, self._repeat_samples(count), self._loader, self._distributed)

    def extract_features(self, count: int) -> None:
        list(self._feature_cache.iterate_chunks(self._repeat_samples(count), PLAIN_VIEW))

    def _repeat_samples(self, count_per_rank: int) -> Samples:
        return self._data.labeled[
            np.resize(np.arange(len(self._data.labeled)), count_per_rank * self._distributed.world_size)
        ]

    @property
    def wait_seconds(self) -> float:
        return self._loader.wait_seconds


def _init_row_group(environment: dict[str, str]) -> DistributedContext:
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # these ranks rendezvous on a separate port
    os.environ.update(environment)
    return init_distributed()


def _create_timer(distributed: DistributedContext) -> Callable[[Callable[[], object]], float]:
    def measure_seconds(function: Callable[[], object]) -> float:
        distributed.any_rank(False)
        start = time.perf_counter()
        function()
        if distributed.device.type == "cuda":
            torch.cuda.synchronize()
        return max(distributed.all_gather_object(time.perf_counter() - start))

    return measure_seconds


def measure_row(name: str, workload: Workload, environment: dict[str, str]) -> dict[str, Any]:
    signal.alarm(workload.timeout_seconds)  # the default action ends this process, even inside a hung kernel
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader's workers, as in any script
    distributed = _init_row_group(environment)  # also tunes the allocator, for baselines and the toolkit alike
    config = workload.build_row_config(name)
    torch.manual_seed(distributed.rank)
    trainer: Any = (
        BaselineTrainer(ShardSet(workload.shards), config, distributed.core_count, **BASELINES[name])
        if name in BASELINES
        else ToolkitTrainer(name, workload, distributed)
    )
    steps = workload.steps * (10 if name.endswith("loader-alone") else 1)
    image_count = steps * (config.batch.labeled + config.batch.unlabeled)
    if name.endswith(INFERENCE_ROWS):
        image_count *= INFERENCE_IMAGE_MULTIPLIER

    def run_round() -> object:
        if name.endswith("evaluation"):
            return trainer.evaluate(image_count)
        if name.endswith("features"):
            return trainer.extract_features(image_count)
        return [trainer.train_step() for _ in range(steps)]

    measure_seconds = _create_timer(distributed)
    warm_up_seconds = sum(measure_seconds(run_round) for _ in range(WARM_UP_ROUNDS))
    initial_wait_seconds = trainer.wait_seconds
    round_seconds = [measure_seconds(run_round) for _ in range(ROUNDS)]
    speeds = [image_count * distributed.world_size / duration for duration in round_seconds]
    accepted = getattr(trainer, "accepted", [])[WARM_UP_ROUNDS * steps :]
    flops_per_second = median(speeds) / distributed.world_size * workload.count_flops(name)
    row: dict[str, Any] = {
        "images_per_second": median(speeds),
        "slowest_round": min(speeds),
        "fastest_round": max(speeds),
        "data_wait": max(
            distributed.all_gather_object((trainer.wait_seconds - initial_wait_seconds) / sum(round_seconds))
        ),
        "peak_gb": max(distributed.all_gather_object(_get_peak_bytes(distributed.device))) / 2**30,
        "accepted": fmean(map(float, accepted)) if accepted else 1.0,
        "start_up_seconds": max(0.0, warm_up_seconds - WARM_UP_ROUNDS * median(round_seconds)),
        "share_of_matmul": flops_per_second / measure_matmul_flops(distributed.device),
    }
    if workload.profile and not name.endswith(INFERENCE_ROWS):
        row["kernel_milliseconds"] = profile_step(trainer.train_step, distributed.device)
    return row


def _get_peak_bytes(device: torch.device) -> int:
    """Return the peak memory of `device`. On a CPU, add the private memory of the loader's workers."""
    workers = [] if device.type == "cuda" else psutil.Process().children()
    loaders = [worker for worker in workers if "compile_worker" not in " ".join(worker.cmdline())]
    return get_peak_memory(device) + sum(worker.memory_full_info().uss for worker in loaders)
