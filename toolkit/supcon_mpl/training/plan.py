"""Convert a recipe into a list of stages, with batch sizes that are valid for the world size."""

import math
from dataclasses import dataclass

from supcon_mpl.common.errors import UserError
from supcon_mpl.config import schema as settings
from supcon_mpl.config.schema import STAGES, Config
from supcon_mpl.methods.base import Method
from supcon_mpl.methods.registry import find_method
from supcon_mpl.models.heads import CLOSED_FORM_HEADS
from supcon_mpl.training.configuration import override_config

MIN_MICRO_BATCH_SIZE = 2
"""Per rank: BatchNorm needs two samples, and a labeled batch needs one of each class."""


@dataclass(frozen=True)
class Stage:
    name: str
    method: type[Method]
    networks: tuple[str, ...]
    """Role names. The last is the stage's output network, which is validated and saved."""
    steps: int
    batch_sizes: dict[str, int]
    """The global batch size of each of the method's streams."""
    peak_lr: float
    optimizer: settings.OptimizerConfig

    def compute_lr(self, step: int) -> float:
        """Return the learning rate of the update that follows `step` completed steps."""
        warmup = self.optimizer.warmup
        if step < warmup:
            return self.peak_lr * (step + 1) / warmup
        progress = (step - warmup) / (self.steps - warmup)
        decay = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.peak_lr * decay[self.optimizer.schedule]


def convert_to_global_batches(config: Config, world_size: int) -> Config:
    if not config.batch.per_rank:
        return config
    per_rank_sizes = {
        "batch.labeled": config.batch.labeled,
        "batch.unlabeled": config.batch.unlabeled,
        "pretrain.batch": config.pretrain.batch,
        "finetune.batch": config.finetune.batch,
    }
    return override_config(
        config, {key: size and size * world_size for key, size in per_rank_sizes.items()} | {"batch.per_rank": False}
    )


def plan_stages(config: Config, world_size: int) -> list[Stage]:
    main_method = find_method(config.method.name)
    has_teacher = main_method.teacher_method is not None and (config.train.steps > 0 or not config.finetune.steps)
    networks = {
        "pretrain": ("teacher",) if has_teacher else ("student",),
        "train": ("teacher", "student") if has_teacher else ("student",),
        "finetune": ("student",),
    }
    stages = []
    for name in ("train", "pretrain", "finetune"):  # the other batch sizes default to the main stage's
        section = getattr(config, name)
        if section.steps:
            method = main_method if name == "train" else main_method.teacher_method or main_method
            batch_sizes = _get_batch_sizes(config, name, method, world_size)
            lr = config.optimizer.lr if section.lr is None else section.lr
            exponent = {"none": 0, "sqrt": 0.5, "linear": 1}[config.optimizer.lr_scaling]
            lr *= (sum(batch_sizes.values()) / config.optimizer.reference_batch) ** exponent
            stages.append(Stage(name, method, networks[name], section.steps, batch_sizes, lr, config.optimizer))
    if not stages and not config.probe.fit and not is_closed_form_adaptation(config):
        raise UserError("every stage has 0 steps; set train.steps")
    _check_closed_forms(config, stages)
    return sorted(stages, key=lambda stage: STAGES.index(stage.name))


def is_closed_form_adaptation(config: Config) -> bool:
    """Return whether `config` only appends an update for its pool to the head of `model.init`."""
    has_steps = any(getattr(config, stage).steps for stage in STAGES)
    is_refitted = has_steps or config.probe.fit
    return find_method(config.method.name).analyzes_pool and bool(config.model.init) and not is_refitted


def _check_closed_forms(config: Config, stages: list[Stage]) -> None:
    analyzes_pool = any(stage.method.analyzes_pool for stage in stages)
    if config.probe.fit and config.model.classifier not in CLOSED_FORM_HEADS:
        raise UserError(
            f"model.classifier={config.model.classifier} has no closed form; set model.classifier=mixture, or linear"
        )
    if (config.probe.fit or analyzes_pool) and config.data.forgeries == 1:
        raise UserError(
            "the ridge head needs fake samples from the shards, but data.forgeries=1 synthesizes all of them; "
            "set it below 1"
        )
    pool = config.pool
    has_pool_labels = pool.labels or pool.real or pool.reveal or pool.reveal_real
    if has_pool_labels and not analyzes_pool and not is_closed_form_adaptation(config):
        raise UserError(
            "pool.labels, pool.real, pool.reveal and pool.reveal_real require method.name=supcon-mpl-pu, "
            "with model.init or train.steps; unset them"
        )
    if config.model.tune == "head" and (config.data.forgeries or any(stage.method.needs_pixels for stage in stages)):
        raise UserError(
            "forgeries and OST need images, but model.tune=head trains on cached features only; set model.tune=norms"
        )


def _get_batch_sizes(config: Config, stage: str, method: type[Method], world_size: int) -> dict[str, int]:
    def check_size(key: str, size: int) -> int:
        return _check_batch_size(key, size, world_size, config.batch.accumulation or 1)

    if "unlabeled" in method.streams:
        return {name: check_size(f"batch.{name}", getattr(config.batch, name)) for name in method.streams}
    if stage_batch_size := getattr(getattr(config, stage), "batch", None):
        return {"labeled": check_size(f"{stage}.batch", stage_batch_size)}
    return {"labeled": check_size("batch.labeled + batch.unlabeled", config.batch.labeled + config.batch.unlabeled)}


def _check_batch_size(key: str, size: int, world_size: int, accumulation: int) -> int:
    micro_batch_count = world_size * accumulation
    if size % micro_batch_count == 0 and size >= MIN_MICRO_BATCH_SIZE * micro_batch_count:
        return size
    nearest_sizes = sorted(
        {
            max(MIN_MICRO_BATCH_SIZE, round_count(size / micro_batch_count)) * micro_batch_count
            for round_count in (math.floor, math.ceil)
        }
    )
    partition = f"{world_size} rank(s)" + (f" x {accumulation} micro-batches" if accumulation > 1 else "")
    problem = (
        f"gives each of {partition} fewer than the {MIN_MICRO_BATCH_SIZE} images that BatchNorm needs"
        if size < MIN_MICRO_BATCH_SIZE * micro_batch_count
        else f"is not divisible by {partition}"
    )
    raise UserError(
        f"{key} (global size {size}) {problem}; the nearest valid size is {' or '.join(map(str, nearest_sizes))}"
    )
