"""The objects that all stages of a run use."""

from dataclasses import dataclass, field

from supcon_mpl.config.schema import Config
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.data.loading.readers import JpegReader
from supcon_mpl.data.selection.training_data import TrainingData
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.models.detector import Detector
from supcon_mpl.training.batch_source import BatchSource
from supcon_mpl.training.checkpoints import CheckpointRecord
from supcon_mpl.training.provenance import Provenance, ValidationResult
from supcon_mpl.training.run_directory import RunDirectory


@dataclass(frozen=True)
class TrainingContext:
    config: Config
    distributed: DistributedContext
    data: TrainingData
    reader: JpegReader
    run_directory: RunDirectory
    provenance: Provenance
    batch_source: BatchSource
    extra_fingerprints: dict[str, list[str]] = field(default_factory=dict)
    """By setting, digests of further inputs that must not change when the run resumes."""

    def get_fingerprints(self) -> dict[str, list[str]]:
        """Return digests of the inputs that a checkpoint depends on and does not contain."""
        return self.data.get_fingerprints() | self.batch_source.get_fingerprints() | self.extra_fingerprints

    def create_checkpoint_record(
        self, stage: str, step: int, pending_metrics: dict[str, float] | None = None
    ) -> CheckpointRecord:
        return CheckpointRecord(
            stage=stage,
            step=step,
            ranks=self.distributed.world_size,
            settings=flatten_dict(self.config.model_dump()),
            fingerprints=self.get_fingerprints(),
            mlflow_run_id=self.run_directory.uploader.run_id if self.run_directory.uploader else None,
            backbone=self.provenance.model_spec.backbone,
            pending_metrics=pending_metrics,
        )

    def save_model(self, detector: Detector, stage: str, step: int, validation_result: ValidationResult) -> None:
        """Save `detector` as the model of `stage`. Every rank must call this."""
        directory = self.run_directory.get_stage_model_path(stage)
        self.distributed.run_on_rank_zero(
            lambda: self.run_directory.save_model(
                self.provenance.create_stored_model(detector, stage, step, validation_result), directory
            )
        )
