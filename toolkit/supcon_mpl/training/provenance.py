"""The data that a model and its ancestors were trained on, which is stored with the weights."""

from collections.abc import Collection
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from faceshards.store.manifest import FAKE, UNLABELED
from supcon_mpl.config.schema import PROBE, Config
from supcon_mpl.data.selection.published import find_published_leaks
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.data.selection.training_data import TrainingData
from supcon_mpl.evaluation.shortcuts import find_shortcuts, get_set_name
from supcon_mpl.methods.registry import find_method
from supcon_mpl.models.detector import Detector, ModelSpec
from supcon_mpl.models.store import (
    Calibration,
    DataProvenance,
    ModelSettings,
    PoolOutcome,
    SeenGroups,
    SignificanceTest,
    StoredModel,
)


class ValidationResult(NamedTuple):
    auc: float | None
    calibration: Calibration
    evidence: SignificanceTest | None = None


def describe_data(
    samples: Samples, role: Literal["labeled", "pool"], adaptation: PoolOutcome | None = None
) -> list[DataProvenance]:
    entries = []
    for shards, rows in samples.iter_set_rows():
        labels, domains, videos = (shards.samples[column][rows] for column in ("label", "domain", "video"))
        entry = DataProvenance(
            name=get_set_name(shards),
            fingerprint=shards.manifest.fingerprint,
            role=role,
            faces=len(rows),
            videos=len(np.unique(videos)),
            domains=sorted(shards.manifest.domains[domain] for domain in np.unique(domains[labels == FAKE])),
            unlabeled_faces=int((labels == UNLABELED).sum()),
            adaptation=adaptation,
        )
        entries.append(entry)
    return [entry for entry in entries if entry.faces]


class Provenance:
    def __init__(
        self, config: Config, model_spec: ModelSpec, data: TrainingData, ancestors: Collection[StoredModel]
    ) -> None:
        self.model_spec = model_spec
        self.pool_outcome: PoolOutcome | None = None
        self._config, self._data, self._ancestors = config, data, ancestors
        sources = [shards.manifest for shards in data.sets], [model.settings for model in ancestors]
        self.synthetic = any(source.synthetic for source_list in sources for source in source_list)
        self.as_published = any(source.as_published for source_list in sources for source in source_list)

    @cached_property
    def _seen_groups(self) -> SeenGroups:
        seen = self._data.get_seen_groups()
        for model in self._ancestors:
            seen |= model.seen_groups
        return seen

    @cached_property
    def _shortcuts(self) -> list[str]:
        run_values = [finding for shards in self._data.labeled.sets for finding in find_shortcuts(shards)]
        inherited = [finding for model in self._ancestors for finding in model.settings.shortcuts]
        return list(dict.fromkeys(run_values + inherited))

    @cached_property
    def _published_leaks(self) -> dict[str, list[int]]:
        return find_published_leaks(self._data.sets, self._ancestors)

    def _list_domains(self) -> list[str]:
        run_values = {domain for entry in describe_data(self._data.labeled, "labeled") for domain in entry.domains}
        return sorted(run_values.union(*(model.settings.domains for model in self._ancestors)))

    def _list_data_used(self, stage: str) -> list[DataProvenance]:
        entries = describe_data(self._data.labeled, "labeled")
        teacher_method = find_method(self._config.method.name).teacher_method
        labels_only = stage == "pretrain" and teacher_method is not None and "unlabeled" not in teacher_method.streams
        if stage != PROBE and not labels_only:
            entries += describe_data(self._data.unlabeled, "pool", self.pool_outcome)
        entries += [entry for model in self._ancestors for entry in model.settings.data]
        return [entry for index, entry in enumerate(entries) if entry not in entries[:index]]

    def create_stored_model(
        self, detector: Detector, stage: str, step: int, validation_result: ValidationResult
    ) -> StoredModel:
        config = self._config
        settings = ModelSettings(
            backbone=self.model_spec.backbone,
            backbone_arguments=dict(self.model_spec.arguments),
            readouts=self.model_spec.readouts,
            size=config.model.size,
            classifier=config.model.classifier,
            crop=self._data.crop,
            calibration=validation_result.calibration,
            method=config.method.name,
            stage=stage,
            seed=config.seed,
            domains=self._list_domains(),
            shards=sorted({shards.manifest.fingerprint for shards in self._data.sets}),
            labeled_shards=sorted(
                {shards.manifest.fingerprint for shards in self._data.labeled.sets}.union(
                    *(model.settings.labeled_shards for model in self._ancestors)
                )
            ),
            data=self._list_data_used(stage),
            data_is_complete=all(model.settings.data_is_complete for model in self._ancestors),
            folds=config.data.folds,
            fold=config.data.fold,
            step=step,
            val_auc=validation_result.auc,
            evidence=validation_result.evidence,
            shortcuts=self._shortcuts,
            synthetic=self.synthetic,
            as_published=self.as_published,
            published_leaks=self._published_leaks,
        )
        return StoredModel(detector, settings, self._seen_groups)
