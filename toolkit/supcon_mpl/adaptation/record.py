"""The result of a run's pool analysis, as stored in `pool.json` and printed."""

from pathlib import Path

from pydantic import ValidationError

from supcon_mpl.adaptation.analysis.pool_analysis import MIN_GROUPS, PoolVerdict
from supcon_mpl.adaptation.labels import TO_LABEL_FILE
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.models.store import PoolOutcome

POOL_RECORD_FILE = "pool.json"
LABELING_ADVICE = f"For more, fill in {TO_LABEL_FILE}, or pass real videos from the pool's source with --real."
VERDICT_EXPLANATIONS = {
    PoolVerdict.NOTHING: "The pool does not differ significantly from the known real videos.",
    PoolVerdict.TOO_FEW: f"The pool has fewer than {MIN_GROUPS} source videos, or too few real ones are known.",
    PoolVerdict.ALL_DIFFERS: (
        "No part of the pool resembles the known real videos. It is from another source, or all fake. "
        f"{LABELING_ADVICE}"
    ),
    PoolVerdict.PART_DIFFERS: (
        "Part of the pool is far from the known real videos, in a different direction from the known fakes. "
        "That may be a new generator or another camera, "
        f"and unlabeled videos cannot distinguish the two. {LABELING_ADVICE}"
    ),
    PoolVerdict.OTHER_CAMERA: "Your labels show that the part of the pool that differs is real.",
    PoolVerdict.HARMS: "Learning the pool would lower the AUC of a known generator too far.",
    PoolVerdict.WORSE: "The new model was worse than the old one on your labels.",
}


class PoolRecord(PoolOutcome):
    verdict: PoolVerdict
    share: float | None
    """With the verdict `fakes`, the estimated fraction of the videos that are fake."""
    videos: int

    def get_outcome(self) -> PoolOutcome:
        return PoolOutcome(**self.model_dump(mode="json", include=set(PoolOutcome.model_fields)))

    def describe(self) -> str:
        if self.verdict == PoolVerdict.FAKES:
            sentences = [f"An estimated {self.share:.0%} of the pool's {self.videos:,} videos are fake."]
        else:
            sentences = [VERDICT_EXPLANATIONS[self.verdict]]
        knowledge = f"{self.labels:,} labels and {self.trusted_videos:,} trusted real videos"
        if not self.learnt:
            sentences.append("Nothing was changed.")
        elif self.verdict == PoolVerdict.FAKES or self.labels or self.trusted_videos:
            sentences.append(f"It was learned with {knowledge}.")
        else:
            sentences.append("The known generators' classifiers were reweighted for this source.")
        if self.check:
            sentences.append(f"On the pool's source: {self.check.describe()}.")
        elif self.learnt:
            sentences.append("The result is not checked on the pool's source: that takes labels of both classes.")
        return " ".join(sentences)

    def get_tags(self) -> dict[str, str]:
        values = {
            "verdict": self.verdict,
            "outcome": self.outcome,
            "labels": self.labels,
            "trusted": self.trusted_videos,
        }
        return {f"adapt.{name}": str(value) for name, value in values.items()}

    def get_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {"pool_labels": self.labels}
        if self.check:
            metrics |= {"pool_auc_before": self.check.before, "pool_auc_after": self.check.after}
        return metrics


def read_pool_record(run: Path) -> PoolRecord | None:
    if not (run / POOL_RECORD_FILE).is_file():
        return None
    try:
        return PoolRecord.model_validate_json((run / POOL_RECORD_FILE).read_bytes())
    except ValidationError as error:
        raise UserError(f"{run / POOL_RECORD_FILE} is corrupt ({describe_error(error)}); restore it") from error
