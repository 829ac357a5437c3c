"""A stage's method, engines and batch streams, which run one training step at a time."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from supcon_mpl.config.schema import STAGES, Config
from supcon_mpl.data.batch import Batch
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.training_data import TrainingData
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.engine.backend import Backend
from supcon_mpl.methods.base import Metrics
from supcon_mpl.models.detector import Detector
from supcon_mpl.training.batch_source import BatchSource, BatchSpec
from supcon_mpl.training.checkpoints import METHOD_STATE_PREFIX, Checkpoint
from supcon_mpl.training.plan import Stage

MIN_STEPS_TO_COMPILE = 500
"""Compilation takes one to two minutes, more than it would save in a shorter stage."""


class StepRunner:
    def __init__(
        self,
        stage: Stage,
        networks: Mapping[str, Detector],
        data: TrainingData,
        loader: FaceLoader,
        batch_source: BatchSource,
        config: Config,
        distributed: DistributedContext,
        start_step: int = 0,
    ) -> None:
        self.step = start_step
        """The number of completed steps."""
        self._stage, self._distributed = stage, distributed
        self._seed = (config.seed, STAGES.index(stage.name))
        self.backend = Backend(config, distributed, loader.wait_until_idle)
        should_compile = config.runtime.compile or stage.steps >= MIN_STEPS_TO_COMPILE
        self.backend.prepare_models(list(networks.values()), stage.method.compilable and should_compile)
        self.method = stage.method(config.method, self.backend, *networks.values())

        self.streams: dict[str, Iterator[Batch]] = {}
        for name, batch_size in stage.batch_sizes.items():
            spec = BatchSpec(
                getattr(data, name), name == "labeled", batch_size, stage.method.streams[name], self._seed, start_step
            )
            self.streams[name] = batch_source.create_batches(spec, loader, self.backend)
        self._batches = pairwise(iter(lambda: {name: next(stream) for name, stream in self.streams.items()}, None))

    def train_step(self) -> Metrics:
        batches, next_batches = next(self._batches)
        self._seed_generators()
        self.backend.step = self.step
        engines = self.backend.engines.values()
        for engine in engines:
            engine.set_lr(self._stage.compute_lr(self.step))
        metrics = self.method.step(batches, next_batches)
        self.step += 1
        # The last engine belongs to the stage's output network.
        *other_engines, (_, output_engine) = self.backend.engines.items()
        metrics |= {f"{name}_gradient_norm": engine.gradient_norm for name, engine in other_engines}
        metrics["gradient_norm"] = output_engine.gradient_norm
        return metrics | {"skipped": torch.stack([engine.overflowed for engine in engines]).any().float()}

    def gather_state(self) -> dict[str, Tensor]:
        """Return the state of the engines and the method on rank 0, and {} elsewhere. Every rank must call this."""
        tensors = {
            f"engines/{name}/{key}": tensor
            for name, engine in self.backend.engines.items()
            for key, tensor in engine.state_dict().items()
        }
        local_state = {name: tensor.detach().cpu() for name, tensor in self.method.state.items()}
        for rank, state in enumerate(self._distributed.all_gather_object(local_state)):
            tensors |= {f"{METHOD_STATE_PREFIX}{rank}/{name}": tensor.clone() for name, tensor in state.items()}
        return (
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()} if self._distributed.is_main else {}
        )

    def restore_state(self, checkpoint: Checkpoint) -> None:
        """Load the state of the engines and the method. If the world size changed, use rank 0's method state."""
        for name, engine in self.backend.engines.items():
            engine.load_state_dict(checkpoint.get_tensors(f"engines/{name}/"))
        rank = self._distributed.rank if checkpoint.record.ranks == self._distributed.world_size else 0
        for name, saved in checkpoint.get_tensors(f"{METHOD_STATE_PREFIX}{rank}/").items():
            existing = self.method.state.get(name)
            # Keep the tensor object, since the method may have other references to it.
            restored = saved.to(self._distributed.device if existing is None else existing.device, copy=True)
            self.method.state.setdefault(name, restored).data = restored

    def _seed_generators(self) -> None:
        """Seed the RNGs from the step and the rank, so that a checkpoint needs no RNG state to reproduce dropout."""
        seed = int(np.random.SeedSequence([*self._seed, self.step, self._distributed.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._distributed.device.type == "cuda":
            torch.cuda.manual_seed(seed)
