"""The videos that each run misclassified, and optionally their faces."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from PIL import Image

from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError, describe_error
from supcon_mpl.common.tables import TextTable, format_csv, format_with_interval
from supcon_mpl.evaluation.decisions import (
    DECISION_COLUMNS,
    FALSE_ALARM,
    MISS,
    RATE_NAMES,
    VideoDecision,
    classify_videos,
    compute_threshold_metrics,
)
from supcon_mpl.evaluation.predictions import ROW_BITS, get_set_prefix
from supcon_mpl.reports.comparison import Comparison, ComparisonRow, RunResult
from supcon_mpl.reports.result_tables import drop_constant_case_column

ERROR_COLUMNS = ("case", "method", "replicate", "test", *DECISION_COLUMNS, "threshold")
THUMBNAIL_PIXELS = 160


@dataclass(frozen=True)
class ErrorGallery:
    """The source of the report's face thumbnails."""

    count: int
    """The number of false positives, and of false negatives, to show for each method."""
    sets: Sequence[ShardSet]

    def encode_thumbnail(self, face: int) -> str:
        row = face % (1 << ROW_BITS)
        shards = next((shards for shards in self.sets if get_set_prefix(shards) == face - row), None)
        if shards is None:
            raise UserError("the gallery's faces come from the test shards, which have moved; add --shards SHARDS")
        jpeg = io.BytesIO()
        try:
            with Image.open(io.BytesIO(shards.read_jpeg(row))) as image:
                image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
                image.save(jpeg, "JPEG", quality=90)
        except OSError as error:
            raise UserError(
                f"a face in {shards.location} is corrupt ({describe_error(error)}); copy the set again"
            ) from error
        return base64.b64encode(jpeg.getvalue()).decode()


class GalleryRow(NamedTuple):
    title: str
    faces: list[tuple[VideoDecision, str]]


def _list_errors(comparison: Comparison, run: RunResult) -> list[tuple[str, VideoDecision]]:
    """Return the misclassified videos, largest error first, each with the first test that contains it."""
    errors: dict[int, tuple[str, VideoDecision]] = {}
    for test in run.tests:
        predictions = comparison.get_predictions(run, ComparisonRow(run.case, test))
        decisions = classify_videos(predictions, comparison.get_threshold(run))
        for decision in takewhile(lambda decision: decision.error, decisions):
            errors.setdefault(decision.video, (test, decision))
    return sorted(errors.values(), key=lambda error: -abs(error[1].score - error[1].label))


def build_decision_table(comparison: Comparison) -> TextTable:
    rows = []
    for run in comparison.get_first_replicate():
        threshold = comparison.get_threshold(run)
        for test in run.tests:
            predictions = comparison.get_predictions(run, ComparisonRow(run.case, test))
            metrics = compute_threshold_metrics(predictions.get_scores("video"), threshold)
            rates = [format_with_interval(metrics[name], metrics[f"{name}_interval"], ".1%") for name in RATE_NAMES]
            rows.append([run.case, run.method, test, f"{threshold:.6g}", *rates])
    header = ["trained on", "method", "tested on", "threshold", "false positive rate", "true positive rate"]
    table = TextTable(f"Videos at each model's threshold{comparison.first_replicate_suffix}", header, rows)
    return drop_constant_case_column(comparison, table)


def format_errors_csv(comparison: Comparison) -> str:
    records = [
        {"case": run.case, "method": run.method, "replicate": run.replicate, "test": test}
        | decision.to_row()
        | {"threshold": comparison.get_threshold(run)}
        for run in comparison.run_results
        for test, decision in _list_errors(comparison, run)
    ]
    return format_csv(records, ERROR_COLUMNS)


def build_gallery_rows(comparison: Comparison, case: str, gallery: ErrorGallery) -> Iterator[GalleryRow]:
    """Yield the false positives and the false negatives of each method's first run in `case`."""
    for run in comparison.get_first_replicate():
        if run.case != case or not run.tests:
            continue
        errors = [decision for _, decision in _list_errors(comparison, run)]
        for error_type, name in ((FALSE_ALARM, "false positives"), (MISS, "false negatives")):
            matching = [decision for decision in errors if decision.error == error_type]
            title = f"{run.method}, {name} at {comparison.get_threshold(run):.6g}: {len(matching):,}"
            yield GalleryRow(
                title,
                [(decision, gallery.encode_thumbnail(decision.worst_face)) for decision in matching[: gallery.count]],
            )
