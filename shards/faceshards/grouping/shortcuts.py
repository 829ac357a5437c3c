"""Measurement of how well source file metadata alone predicts the label."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from faceshards.store.manifest import FAKE, REAL, UNLABELED, SkippedInput

MIN_FLAGGED_AUC = 0.65
MIN_FLAGGED_Z_SCORE = 3.0  # small sets reach a high AUC by chance
FOLD_COUNT = 5
MAX_CATEGORIES = 32


class MetadataShortcut(BaseModel):
    trait: str
    auc: float
    flagged: bool
    real: str  # the typical values of each class
    fake: str

    def describe(self) -> str:
        summary = f"real: {self.real}; fake: {self.fake}"
        return f"{self.trait} alone predicts the label with AUC {self.auc:.2f} ({summary})"


def measure_shortcuts(videos: np.ndarray, label: np.ndarray, group: np.ndarray) -> list[MetadataShortcut]:
    """Measure the AUC of each metadata trait. Each argument has one element per video; `videos` is VIDEO_DTYPE."""
    is_labeled = label != UNLABELED
    videos, is_fake, group = videos[is_labeled], label[is_labeled] == FAKE, group[is_labeled]
    if is_fake.all() or not is_fake.any():
        return []
    fold = np.unique(group, return_inverse=True)[1] % FOLD_COUNT
    sizes = np.char.add(np.char.add(videos["width"].astype("U6"), "x"), videos["height"].astype("U6"))
    quality = videos["jpeg_quality"]
    traits = {  # (values to display, features to predict from)
        "source size": (sizes, [sizes, videos["width"], videos["height"]]),
        "codec": (videos["codec"].astype(str), [videos["codec"]]),
        "JPEG quality": (np.where(quality, quality.astype("U3"), "no JPEG"), [quality]),
        "face size": (videos["face_size"], [videos["face_size"]]),
    }
    null_auc_std = np.sqrt((len(is_fake) + 1) / (12 * is_fake.sum() * (~is_fake).sum()))
    shortcuts = []
    for trait, (display_values, features) in traits.items():
        auc = max(_compute_held_out_auc(_discretize_values(feature), is_fake, fold) for feature in features)
        flagged = auc >= max(MIN_FLAGGED_AUC, 0.5 + MIN_FLAGGED_Z_SCORE * null_auc_std)
        shortcuts.append(
            MetadataShortcut(
                trait=trait,
                auc=auc,
                flagged=flagged,
                real=_summarize_values(display_values[~is_fake]),
                fake=_summarize_values(display_values[is_fake]),
            )
        )
    return shortcuts


def check_skip_imbalance(label: np.ndarray, skipped: Sequence[SkippedInput]) -> list[str]:
    """Report a class with a much higher skip rate than the other, since only its easy inputs remain."""
    skip_counts = np.array(
        [sum(skip.broken and skip.label == class_label for skip in skipped) for class_label in (REAL, FAKE)]
    )
    total_counts = skip_counts + [np.count_nonzero(label == class_label) for class_label in (REAL, FAKE)]
    if not skip_counts.any() or not total_counts.all():
        return []
    skip_rates, pooled_rate = skip_counts / total_counts, skip_counts.sum() / total_counts.sum()
    rate_difference = abs(skip_rates[0] - skip_rates[1])
    if (
        rate_difference < max(0.01, 2 * np.sqrt(pooled_rate * (1 - pooled_rate) * (1 / total_counts).sum()))
        or skip_rates.max() < 2 * skip_rates.min()
    ):
        return []
    return [
        f"skips fall mostly on one class: {skip_counts[0]:,} of {total_counts[0]:,} real and "
        f"{skip_counts[1]:,} of {total_counts[1]:,} fake inputs were unreadable or had no face"
    ]


def _discretize_values(values: np.ndarray) -> np.ndarray:
    """Return category indices: one per distinct string or low-cardinality number, otherwise quantile bins."""
    distinct, category = np.unique(values, return_inverse=True)
    if values.dtype.kind in "SU" or len(distinct) <= min(MAX_CATEGORIES, len(values) / 4):
        return category
    bin_count = int(np.clip(len(values) // 10, 2, MAX_CATEGORIES))
    return np.searchsorted(np.quantile(values, np.arange(1, bin_count) / bin_count), values)


def _compute_held_out_auc(category: np.ndarray, is_fake: np.ndarray, fold: np.ndarray) -> float:
    """Return the cross-validated AUC of scoring each category by its excess frequency among other folds' fakes."""
    concordant_count = pair_count = 0.0
    category_count = category.max() + 1
    for fold_index in range(FOLD_COUNT):
        is_held_out = fold == fold_index
        fake_frequencies, real_frequencies = (
            np.bincount(category[~is_held_out & class_mask], minlength=category_count)
            / max(1, (~is_held_out & class_mask).sum())
            for class_mask in (is_fake, ~is_fake)
        )
        score = (fake_frequencies - real_frequencies) / (fake_frequencies + real_frequencies + 1e-9)
        real_scores, fake_scores = (
            np.sort(score[category[is_held_out & ~is_fake]]),
            score[category[is_held_out & is_fake]],
        )
        concordant_count += sum(real_scores.searchsorted(fake_scores, side).sum() for side in ("left", "right")) / 2
        pair_count += len(real_scores) * len(fake_scores)
    return concordant_count / pair_count if pair_count else 0.5


def _summarize_values(values: np.ndarray) -> str:
    if values.dtype.kind == "f":
        return f"median {np.median(values):.0f} px"
    distinct, counts = np.unique(values, return_counts=True)
    return ", ".join(f"{counts[i] / len(values):.0%} {distinct[i]}" for i in np.argsort(-counts, kind="stable")[:2])
