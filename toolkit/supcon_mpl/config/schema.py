"""The typed schema of a run's settings. The defaults are the paper's.

Each field's `description` is Markdown, with links relative to docs/. `supcon_mpl.cli.settings_reference` generates
docs/settings.md and the keys in `supcon-mpl train --help` from them.
"""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

PROBE = "probe"
STAGES = ("pretrain", "train", "finetune")
"""The stages that take optimizer steps."""
STAGE_ORDER = (PROBE, *STAGES)
Precision = Literal["fp32", "fp16", "bf16"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]
Operation = Literal[
    "identity", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "brightness", "color",
    "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize",
]  # fmt: skip
_OPERATION_NAMES = ", ".join(f"`{name}`" for name in get_args(Operation))


def to_list(value: Any) -> Any:
    """Convert None, a single value, a list or a tuple to a list, with paths as strings."""
    items = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return list(map(_convert_path_to_str, items))


def _convert_path_to_str(value: Any) -> Any:
    return str(value) if isinstance(value, PurePath) else value


def _reject_password(uri: str) -> str:
    if urlsplit(uri).password:
        raise ValueError("the URI has a password, which would be saved with the run; put it in MLFLOW_TRACKING_URI")
    return uri


def _migrate_reader_name(name: Any) -> Any:
    """Map `webdataset`, the OpenCV reader's name in older stored runs, to `opencv`."""
    return "opencv" if name == "webdataset" else name


def _validate_readout(name: str) -> str:
    if not re.fullmatch(r"(mean|centre|eyes|mouth|class)-[1-9]\d*", name):
        raise ValueError(
            f"'{name}' is not a readout; use mean, centre, eyes, mouth or class with a 1-based block number, "
            "as in mean-8"
        )
    return name


StringList = Annotated[list[str], BeforeValidator(to_list)]
Readout = Annotated[str, AfterValidator(_validate_readout)]
PathString = Annotated[str, BeforeValidator(_convert_path_to_str)]


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class DataConfig(ConfigSection):
    labeled: StringList = Field(
        default=[],
        description="One or more shard sets, as directories or URLs. Their train splits are used for training, and "
        "their val splits for validation.",
    )
    unlabeled: StringList = Field(
        default=[],
        description="Shard sets whose train splits are used with their labels hidden. If empty, the labeled sets.",
    )
    framed_like: StringList = Field(
        default=[],
        description="Shard sets that the model must be able to score, although their [crop margin is "
        "smaller](data.md#framing). Only their framing is read.",
    )
    keep_framing: bool = Field(
        default=False,
        description="Ignore the unlabeled sets when choosing the framing, which is then that of `model.init` or of "
        "the labeled sets.",
    )
    labeled_domains: StringList = Field(
        default=[],
        description="The generators whose fakes are used with labels, for training and validation. Names are "
        "case-insensitive, and `*` is a wildcard. If empty, all.",
    )
    unlabeled_domains: StringList = Field(
        default=[],
        description="Like `data.labeled_domains`, for the unlabeled data. If empty, all; or, without "
        "`data.unlabeled`, the labeled domains.",
    )
    labeled_samples: PositiveInt | None = Field(
        default=None, description="The maximum number of samples from each labeled set. If unset, all."
    )
    unlabeled_samples: PositiveInt | None = Field(
        default=None, description="The maximum number of samples from each unlabeled set. If unset, all."
    )
    labeled_fraction: float = Field(
        default=1,
        gt=0,
        le=1,
        description="The fraction of each set's training groups that keep their labels. `seed` selects them, and all "
        "groups remain in the unlabeled data.",
    )
    labeled_groups: PositiveInt | None = Field(
        default=None, description="Like `data.labeled_fraction`, as a number of groups. Set only one of the two."
    )
    unlabeled_apart: bool = Field(default=False, description="Exclude the labeled groups from the unlabeled data.")
    unlabeled_fake_share: float | None = Field(
        default=None,
        ge=0,
        lt=1,
        description="For experiments: drop videos from the unlabeled data until this fraction is fake. The value is "
        "not passed to any method.",
    )
    folds: int | None = Field(
        default=None,
        ge=2,
        description="Partition the labeled sets' train and test groups into this many folds, and hold one out for "
        "`evaluate`. The val split is unchanged.",
    )
    fold: NonNegativeInt = Field(default=0, description="The 0-based index of the held-out fold.")
    paired: bool = Field(
        default=False, description="Sample each stored fake [together with its original](cross-domain.md#pairs)."
    )
    forgeries: UnitInterval = Field(
        default=0,
        description="The fraction of a labeled batch's fakes that are "
        "[synthesized](cross-domain.md#synthesised-forgeries).",
    )
    forgery: str = Field(
        default="blend", description="How fakes are synthesized: `blend`, or a [custom](extending.md) `module:Class`."
    )
    self_blend: UnitInterval = Field(
        default=0.5, description="The fraction of synthesized fakes that blend a face onto itself."
    )
    degrade: UnitInterval = Field(
        default=0,
        description="The probability of a blur, and of JPEG compression at quality 30 to 100, before an image's "
        "augmented views are made.",
    )
    augmentation: str = Field(
        default="randaugment",
        description="`randaugment`, [`mild`](method.md#views), or a [custom](extending.md) `module:Class`.",
    )
    operations: Annotated[list[Operation], BeforeValidator(to_list)] = Field(
        default=[],
        description=f"RandAugment's operations. If empty, all {len(get_args(Operation))}: {_OPERATION_NAMES}.",
    )
    reader: Annotated[Literal["auto", "dali", "opencv"], BeforeValidator(_migrate_reader_name)] = Field(
        default="auto",
        description="The JPEG reader for training: `dali` or `opencv`. `auto` uses OpenCV if DALI is not installed. "
        "Scoring always decodes with OpenCV.",
    )
    decoder: Literal["auto", "cpu", "gpu"] = Field(
        default="auto",
        description="Where DALI decodes: `cpu` or `gpu`. `auto` follows the [hardware "
        "profile](clusters.md#hardware-profiles).",
    )
    cache_gb: NonNegativeFloat = Field(
        default=4,
        description="Device memory on each rank for decoded images, in GB; 4 GB holds 220,000 at 64 px. A set is "
        "cached entirely or not at all. The same limit applies to features that optimizer steps read, and with 0 no "
        "feature is stored on disk.",
    )
    views: int = Field(
        default=2,
        ge=1,
        le=100,
        description="The number of views of each sample whose [features are cached](cross-domain.md#stored-features).",
    )
    feature_cache: PathString | None = Field(
        default=None, description="The directory of the feature cache. If unset, the run's `features/`."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError(
                f"data.fold={self.fold} is 0-based, and must be below data.folds ({self.folds or 'unset'})"
            )
        if self.labeled_groups and self.labeled_fraction < 1:
            raise ValueError(
                f"data.labeled_groups={self.labeled_groups} conflicts with "
                f"data.labeled_fraction={self.labeled_fraction:g}; set only one of them"
            )
        return self


class ModelConfig(ConfigSection):
    backbone: str = Field(
        default="resnet50",
        description="Any timm model, with or without a tag such as `.a1_in1k`; or an [`hf-hub:` or "
        "`local-dir:`](extending.md#weights) location.",
    )
    pretrained: bool = Field(default=True, description="Download the backbone's weights from huggingface.co.")
    weights: PathString | None = Field(
        default=None,
        description="A [file](extending.md#weights) with the backbone's weights, used instead of a download.",
    )
    size: int = Field(
        default=64,
        ge=32,
        le=1024,
        description="The input size in pixels, from 32 to 1,024. For a backbone with patches, a multiple of the patch "
        "size.",
    )
    init: PathString | None = Field(
        default=None, description="A run, or one of its stages, whose weights initialize the teacher and the student."
    )
    teacher_init: PathString | None = Field(
        default=None,
        description="Like `model.init`, for the teacher only. With `pretrain.steps=0`, several runs can use one "
        "teacher.",
    )
    readouts: Annotated[list[Readout], BeforeValidator(to_list)] = Field(
        default=[],
        description="The [blocks of a ViT](cross-domain.md#foundation-backbones) to read instead of its output, such "
        "as `[centre-7,mean-8]`.",
    )
    classifier: str = Field(
        default="linear",
        description="`linear`; `mixture`, with [one linear classifier per generator](cross-domain.md#the-probe); "
        "`spherical`, on L2-normalized features; `cosine`, which the `ost` method trains with AM-Softmax; "
        "or a custom `module:Class`.",
    )
    tune: Literal["all", "norms", "lora", "head"] = Field(
        default="all",
        description="[Which weights are trained](cross-domain.md#foundation-backbones): `all`, `head`, `norms` or "
        "`lora`.",
    )
    lora_rank: PositiveInt = Field(default=8, description="The rank of the adapters under `model.tune=lora`.")
    frozen_blocks: NonNegativeInt = Field(
        default=0,
        description="Freeze the stem and this many of the backbone's first blocks, and keep them in evaluation mode. "
        "`model.tune` applies to the rest.",
    )
    checkpointing: bool = Field(
        default=False, description="Recompute activations in the backward pass, to save memory."
    )
    sync_batchnorm: bool = Field(
        default=False,
        description="Compute BatchNorm statistics over all ranks. This is slower: each layer communicates with the "
        "other ranks, and training passes run without CUDA graphs.",
    )


class BatchConfig(ConfigSection):
    labeled: PositiveInt = Field(
        default=64,
        description="Labeled images per step, over all ranks. For `supervised`, `supcon` and `ost`, setting it "
        "without `batch.unlabeled` sets the total batch size.",
    )
    unlabeled: NonNegativeInt = Field(
        default=448,
        description="Unlabeled images per step, over all ranks. A stage without unlabeled data uses `batch.labeled` + "
        "`batch.unlabeled` labeled images.",
    )
    per_rank: bool = Field(
        default=False,
        description="Interpret `batch.labeled`, `batch.unlabeled`, `pretrain.batch` and `finetune.batch` per rank.",
    )
    accumulation: PositiveInt | None = Field(
        default=None, description="The number of micro-batches that each rank splits its batch into. If unset, 1."
    )


class OptimizerConfig(ConfigSection):
    name: Literal["adam", "sgd"] = Field(
        default="adam", description="`adam`, or `sgd` with momentum 0.9. Each stage starts with a new optimizer state."
    )
    lr: NonNegativeFloat = Field(default=1e-4, description="The learning rate.")
    weight_decay: NonNegativeFloat = Field(
        default=0, description="The weight decay. For Adam it is decoupled, as in AdamW."
    )
    clip: NonNegativeFloat | None = Field(
        default=None, description="The maximum norm of an engine's gradient. If unset, no clipping."
    )
    warmup: NonNegativeInt = Field(default=0, description="Steps of linear warmup in each stage.")
    schedule: Literal["constant", "cosine", "linear"] = Field(
        default="constant",
        description="`constant`; or `cosine` or `linear`, which decay to 0 at the end of each stage.",
    )
    lr_scaling: Literal["none", "linear", "sqrt"] = Field(
        default="none",
        description="How the learning rate scales with the stage's global batch size divided by "
        "`optimizer.reference_batch`: `none`, `linear` or `sqrt`.",
    )
    reference_batch: PositiveInt = Field(
        default=512, description="The batch size that the learning rate was chosen for."
    )
    average: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The decay, such as 0.99, of an exponential moving average of the student's weights. If set, the "
        "average is validated and saved.",
    )


class MethodSettings(ConfigSection):
    """The `method.*` keys. A method's `Settings` attribute is this class or a subclass of it."""

    name: str = Field(
        default="supcon-mpl",
        description="`supcon-mpl`, `supcon-mpl-pu`, `mpl`, `supcon`, `supervised`, `fixmatch`, `freematch`, `gend`, "
        "`sam`, `ost`, or a [custom](extending.md) `module:Class`.",
    )


class ProbeConfig(ConfigSection):
    fit: bool = Field(
        default=False, description="Fit [a head in closed form](cross-domain.md#the-probe) before the other stages."
    )
    ridge: float | None = Field(
        default=None,
        ge=1e-3,
        description="The head's ridge penalty. If unset, it is chosen by cross-validation over groups.",
    )


class PoolConfig(ConfigSection):
    labels: StringList = Field(
        default=[], description="CSV files with [labels for part of the pool](new-generator.md#labelling-a-few)."
    )
    real: StringList = Field(
        default=[],
        description="Shard sets of [trusted real videos](new-generator.md#trusted-real-videos) from the pool's source.",
    )
    weight: float = Field(
        default=0.3, gt=0, lt=1, description="The maximum weight of a new generator beside those of the same source."
    )
    ridge: float | None = Field(
        default=None,
        ge=1e-3,
        description="The ridge penalty of the pool analysis. If unset, the feature dimension divided by 3,072.",
    )
    reveal: NonNegativeInt = Field(
        default=0, description="For experiments: the number of pool videos whose hidden labels are revealed."
    )
    reveal_real: NonNegativeInt = Field(
        default=0, description="For experiments: the number of real videos that are moved from the pool to `pool.real`."
    )
    choice: Literal["suggested", "random"] = Field(
        default="suggested", description="Which videos `pool.reveal` selects: the `suggested` ones, or `random` ones."
    )


class StageConfig(ConfigSection):
    steps: NonNegativeInt = Field(
        default=0, description="The number of optimizer steps, which the recipe usually sets. 0 skips the stage."
    )
    lr: NonNegativeFloat | None = Field(
        default=None, description="The stage's learning rate. If unset, `optimizer.lr`."
    )


class LabeledStageConfig(StageConfig):
    batch: PositiveInt | None = Field(
        default=None, description="The stage's batch size. If unset, `batch.labeled` + `batch.unlabeled`."
    )


class RuntimeConfig(ConfigSection):
    hardware: str = Field(
        default="auto",
        description="A [hardware profile](clusters.md#hardware-profiles), by name or path. `auto` selects one by the "
        "device's name.",
    )
    precision: Precision | Literal["auto"] = Field(
        default="auto", description="`fp32`, `fp16` or `bf16`. `auto` follows the hardware profile."
    )
    gradient_dtype: Precision | Literal["auto"] = Field(
        default="auto",
        description="The dtype in which gradients are reduced across ranks: `fp32`, `fp16` or `bf16`. `auto` follows "
        "the hardware profile.",
    )
    zero: int | None = Field(default=None, ge=0, le=2, description="DeepSpeed's ZeRO stage: 0, 1 or 2. If unset, 0.")
    overlap: bool = Field(
        default=True,
        description="Overlap the teacher's computation with the student's. The result is the same either way.",
    )
    cuda_graphs: bool = Field(default=True, description="On a GPU, replay each pass as a CUDA graph, in one launch.")
    compile: bool | None = Field(
        default=None,
        description="Apply `torch.compile` to the backbone's blocks, which takes minutes at the first start. If "
        "unset, the hardware profile decides for stages of 500 steps or more, and it is `false` under "
        "`deterministic`.",
    )
    cpu_kernels: bool = Field(
        default=True,
        description="On a CPU, train with [custom implementations](architecture.md#on-a-cpu) of convolutions and "
        "BatchNorm.",
    )
    timeout: PositiveInt = Field(
        default=300,
        description="Seconds that a rank waits for an unresponsive rank. Rank 0's downloads, saves and reports may "
        "take longer.",
    )


class CheckpointConfig(ConfigSection):
    every: PositiveInt = Field(
        default=500,
        description="Steps between checkpoints. One is also saved at the end of each stage, and on a stop signal.",
    )


class LogConfig(ConfigSection):
    every: PositiveInt = Field(default=20, description="Steps between log records.")
    trace: int = Field(
        default=0,
        ge=0,
        le=100,
        description="The number of steps to profile in each stage, after its third. The trace in `traces/` marks the "
        "teacher's and the student's streams; open it in Perfetto.",
    )


class ValidationConfig(ConfigSection):
    every: PositiveInt = Field(
        default=250, description="Steps between validations. One also runs at the end of each stage."
    )
    samples: PositiveInt = Field(default=4096, description="The maximum number of validation samples to score.")
    keep: Literal["last", "best"] = Field(
        default="last",
        description="Which student a stage saves: the `last`, or the one with the `best` validation AUC. The next "
        "stage always starts from the last.",
    )
    deliver: Literal["best-founded", "student"] = Field(
        default="best-founded",
        description="The final model. `best-founded` selects the teacher if the student ends [clearly "
        "worse](training.md#the-final-model); `student` always selects the student.",
    )


class TrackingConfig(ConfigSection):
    uri: Annotated[str, AfterValidator(_reject_password)] | None = Field(
        default=None,
        description="The MLflow store. If unset, `MLFLOW_TRACKING_URI`, else `sqlite:///mlflow.db`. A URI with a "
        "password is accepted only in the environment variable.",
    )
    experiment: str = Field(default="supcon-mpl", description="The name of the MLflow experiment.")
    log_model: bool = Field(
        default=False, description="Also upload the model to MLflow, [as an artifact](training.md#mlflow)."
    )


class OstOptions(ConfigSection):
    """Options of test-time adaptation, for `evaluate`, `predict` and `export`."""

    choice: Literal["random", "nearest", "average"] = Field(
        default="random",
        description="The template for each face: a `random` one, the `nearest` by features, or the `average` over "
        "four, at four times the cost.",
    )
    steps: int = Field(default=1, gt=0, le=100, description="The number of gradient descent steps for each face.")
    lr: NonNegativeFloat = Field(default=5e-4, description="The learning rate of those steps.")
    limit: NonNegativeFloat = Field(
        default=0.25,
        description="The maximum fraction of the loss that a step may remove; a larger step is scaled down. 0 "
        "disables the limit, and a model of the `ost` method has none.",
    )
    templates: StringList = Field(
        default=[],
        description="The shard sets that templates are sampled from. If empty, an export's templates, or the run's "
        "labeled sets.",
    )


class Config(ConfigSection):
    seed: int = Field(
        default=0, ge=0, lt=2**32, description="The seed for new layers, the sample order, the views and dropout."
    )
    deterministic: bool = Field(
        default=False, description="Use only bitwise reproducible kernels. This is slower on a GPU."
    )
    data: DataConfig = Field(default=DataConfig(), description="Shard sets, sampling, augmentation and loading.")
    model: ModelConfig = Field(default=ModelConfig(), description="The backbone, the head and their initial weights.")
    batch: BatchConfig = Field(default=BatchConfig(), description="Batch sizes and gradient accumulation.")
    optimizer: OptimizerConfig = Field(
        default=OptimizerConfig(), description="The optimizer and its learning rate schedule."
    )
    method: SerializeAsAny[MethodSettings] = Field(
        default=MethodSettings(),
        description="The [training method](method.md). Each method reads its own keys, and ignores those of the other "
        "bundled methods.",
    )
    probe: ProbeConfig = Field(default=ProbeConfig(), description="The probe stage, which takes no optimizer steps.")
    pool: PoolConfig = Field(
        default=PoolConfig(), description="The analysis of the unlabeled pool, for `supcon-mpl-pu`."
    )
    pretrain: LabeledStageConfig = Field(default=LabeledStageConfig(), description="Pretraining, on labeled data.")
    train: StageConfig = Field(default=StageConfig(), description="The main stage.")
    finetune: LabeledStageConfig = Field(default=LabeledStageConfig(), description="Fine-tuning, on labeled data.")
    runtime: RuntimeConfig = Field(
        default=RuntimeConfig(), description="Hardware, precision and distributed execution."
    )
    checkpoint: CheckpointConfig = Field(
        default=CheckpointConfig(), description="Checkpoints, from which a run resumes."
    )
    log: LogConfig = Field(default=LogConfig(), description="Metric logging and profiling.")
    validation: ValidationConfig = Field(default=ValidationConfig(), description="Validation and model selection.")
    tracking: TrackingConfig = Field(default=TrackingConfig(), description="Experiment tracking with MLflow.")
