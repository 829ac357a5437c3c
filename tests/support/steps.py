"""Running a method's step on tiny networks and random batches."""

import json
import os
import sys

import torch
from timm.layers import BatchNormAct2d
from torch import nn

from supcon_mpl.data.batch import Batch
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.loading.readers import choose_reader
from supcon_mpl.data.selection.training_data import select_data
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.engine.backend import Backend
from supcon_mpl.methods.registry import find_method
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.training.batch_source import ImageBatchSource
from supcon_mpl.training.configuration import build_config
from supcon_mpl.training.plan import plan_stages
from supcon_mpl.training.step_runner import StepRunner
from support.runs import start_ranks, wait_for_processes

LR, THRESHOLD, STEPS = 1e-3, 0.7, 4


def create_tiny_detector(seed, batchnorm=True, dropout=0.0):
    torch.manual_seed(seed)
    norm = nn.BatchNorm2d if batchnorm else lambda channels: nn.GroupNorm(2, channels)
    encoder = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), norm(8), nn.Tanh(), nn.Conv2d(8, 16, 3, bias=False),
        BatchNormAct2d(16, act_layer=nn.Tanh) if batchnorm else nn.Sequential(norm(16), nn.Tanh()),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), _CastToFloat(),
    )  # fmt: skip
    detector = Detector(encoder, 16)
    nn.init.normal_(detector.classifier.weight, std=1.5)  # so that some images pass the threshold, not all
    return detector


class _CastToFloat(nn.Module):
    def forward(self, features):
        return features.float()


def create_random_batches(step, distributed=None, views=2):
    generator = torch.Generator().manual_seed(step)
    batches = {}
    for name, count in (("labeled", 8), ("unlabeled", 24)):
        plain = torch.randn(count, 3, 1, 1, generator=generator) + torch.randn(count, 3, 8, 8, generator=generator)
        augmented = plain[:, None] + 0.3 * torch.randn(count, views, 3, 8, 8, generator=generator)
        labels = torch.arange(count) % 2 if name == "labeled" else torch.full((count,), -1)
        fields = (
            plain,
            augmented,
            labels,
            torch.rand(count, generator=generator),
            torch.empty(count, 5, 2),
            plain.flip(3),
        )
        if distributed:
            fields = (field[distributed.get_rank_slice(count)].to(distributed.device) for field in fields)
        batches[name] = Batch(*fields)
    return batches


class StepHarness:
    def __init__(self, settings=None, lr=LR, **network_options):
        defaults = {"runtime.precision": "fp32", "method.threshold": THRESHOLD, "deterministic": True}
        config = build_config(defaults | (settings or {}))
        self.distributed = init_distributed()
        self.backend = Backend(config, self.distributed)
        method = find_method(config.method.name)
        self.networks = [
            create_tiny_detector(seed, **network_options) for seed in range(2 if method.teacher_method else 1)
        ]
        self.backend.prepare_models(self.networks)
        self.method = method(config.method, self.backend, *self.networks)
        for engine in self.backend.engines.values():
            engine.set_lr(lr)
        self.history = []

    def run_steps(self, steps=STEPS, corrupt_batches=lambda batches: None):
        for step in range(len(self.history), len(self.history) + steps):
            views, self.backend.step = max(views.augmented for views in self.method.streams.values()), step
            batches = create_random_batches(step, self.distributed, views)
            corrupt_batches(batches)
            torch.manual_seed(step)
            metrics = self.method.step(batches, create_random_batches(step + 1, self.distributed, views))
            self.history.append(
                {name: float(self.distributed.all_reduce_mean(value)) for name, value in metrics.items()}
            )
        return self

    def get_weights(self):
        return [copy_state_dict(network) for network in self.networks]


def copy_state_dict(network):
    return {name: tensor.cpu().clone() for name, tensor in network.state_dict().items()}


def run_cases_on_two_ranks(cases, output_directory, **environment):
    """Run the settings of each of `cases` on two ranks, with BatchNorm only if synchronized; return results by case."""
    command = [
        sys.executable,
        "-m",
        "support.rank_trial",
        output_directory / "results.pt",
        json.dumps(list(cases.values())),
    ]
    wait_for_processes(start_ranks(command, 2, PYTHONPATH=os.pathsep.join(sys.path), **environment))
    return dict(zip(cases, torch.load(output_directory / "results.pt", map_location="cpu"), strict=True))


def create_step_runner(config, distributed):
    torch.manual_seed(0)
    data = select_data(config.data, True)
    stage = next(stage for stage in plan_stages(config, 1) if stage.name == "train")
    reader = choose_reader(config.data, config.model.size, distributed, data.labeled)
    model_spec = ModelSpec(config.model.backbone, config.model.size)
    source = ImageBatchSource(config, distributed, model_spec, reader)
    networks = {role: model_spec.build() for role in stage.networks}
    loader = FaceLoader(config.model.size, distributed.device, distributed.core_count, config.data.cache_gb)
    return StepRunner(stage, networks, data, loader, source, config, distributed), networks
