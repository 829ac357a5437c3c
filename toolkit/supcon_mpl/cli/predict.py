"""Say how likely it is that the faces in images and videos are fake. A score is evidence, not proof."""

import argparse
import csv
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from supcon_mpl import api
from supcon_mpl.cli.ost_options import add_ost_arguments, parse_ost_options
from supcon_mpl.cli.shard import parse_frames
from supcon_mpl.common.errors import UserError
from supcon_mpl.common.tables import escape_formula

if TYPE_CHECKING:
    from supcon_mpl.inference.prediction import Prediction, Segment

COLUMNS = ("path", "verdict", "fake_probability", "error")
DETAIL_COLUMNS = {
    "files": ("faces", "segments", "threshold", "label"),
    "frames": ("face", "frame", "seconds", "face_probability", "left", "top", "right", "bottom"),
    "segments": ("face", "start", "end", "peak"),
}
VERDICTS = ("fake", "real", "undecided", "no face", "error")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="RUN", help="a run directory, or an exported model")
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, videos, directories of them, and shard sets")
    add("--threshold", type=float, metavar="P", help="the minimum score of a fake file (default: the model's, or 0.5)")
    add_sampling_argument = parser.add_mutually_exclusive_group().add_argument
    add_sampling_argument(
        "--every", type=float, default=1.0, metavar="SECONDS", help="the longest gap between frames (default: 1)"
    )
    add_sampling_argument(
        "--frames", type=parse_frames, default=argparse.SUPPRESS, metavar="N", help="a fixed number per video, or `all`"
    )
    add("--cropped", action="store_true", help="the inputs are face crops already")
    add("--pictures", type=Path, metavar="DIR", help="draw each file's boxes, heat map and timeline here")
    add("--sort", action="store_true", help="the most likely fake first, once all are scored")
    add_format_argument = parser.add_mutually_exclusive_group().add_argument
    add_format_argument("--json", action="store_true", help="a line of JSON for each file, with every face and frame")
    add_format_argument("--csv", dest="rows", action="store_const", const="files", help="a row for each file")
    add_format_argument(
        "--csv-frames", dest="rows", action="store_const", const="frames", help="a row for each face in each frame"
    )
    add_format_argument(
        "--csv-segments", dest="rows", action="store_const", const="segments", help="a row for each fake segment"
    )
    add_ost_arguments(parser)


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.common.console import print_warning

    options = {name: getattr(args, name) for name in ("frames", "every", "cropped", "threshold") if name in args}
    predictions = api.predict(args.model, *args.paths, ost=parse_ost_options(args), pictures=args.pictures, **options)
    counts: Counter[str] = Counter()
    threshold, unadapted = None, 0

    def count_predictions() -> Iterator["Prediction"]:
        nonlocal threshold, unadapted
        for prediction in predictions:
            if prediction.note:
                print_warning(f"{_escape_unprintable(prediction.path)}: {prediction.note}")
            counts[prediction.verdict] += 1
            threshold = threshold if prediction.threshold is None else prediction.threshold
            unadapted += sum(not observation.adapted for face in prediction.faces for observation in face.timeline)
            yield prediction

    _print_predictions(count_predictions(), args)
    if counts.total() > 1 or any(map(os.path.isdir, args.paths)):  # Path.is_dir raises on a long name
        print(_format_totals(counts, threshold), file=sys.stderr if args.json or args.rows else sys.stdout)
    if args.ost and unadapted:
        print_warning(f"{unadapted:,} faces had no usable landmarks, and were scored without adaptation")
    if counts["error"] == counts.total():
        raise UserError("none of the files could be read; give images or videos")


def _print_predictions(predictions: Iterable["Prediction"], args: argparse.Namespace) -> None:
    writer = csv.writer(sys.stdout)
    if args.rows:
        writer.writerow([*COLUMNS, *DETAIL_COLUMNS[args.rows]])
    elif not args.json:
        print(f"{'verdict':11}{'P(fake)':9}file")
    # Sorting retains only the formatted output, because timelines are large.
    outputs: Iterable[tuple[float | None, list]] = (
        (p.fake_probability, _format_prediction(p, args)) for p in predictions
    )
    if args.sort:
        outputs = sorted(outputs, key=lambda pair: 1 if pair[0] is None else -pair[0])
    for _, output in outputs:
        if args.rows:
            writer.writerows(output)
        else:
            print(*output, sep="\n")
        sys.stdout.flush()


def _format_prediction(prediction: "Prediction", args: argparse.Namespace) -> list:
    if args.json:
        return [prediction.model_dump_json(exclude_none=True)]
    return _build_csv_rows(prediction, args.rows) if args.rows else list(_format_text_lines(prediction))


def _format_totals(counts: Counter[str], threshold: float | None) -> str:
    summary = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in VERDICTS if counts[verdict])
    threshold_note = "" if threshold is None else f" (threshold {threshold:.4g})"
    return f"{counts.total():,} file(s): {summary}{threshold_note}"


def _build_csv_rows(prediction: "Prediction", kind: str) -> list[list[object]]:
    segments = prediction.segments or []
    details: list[list[object]]
    if kind == "files":
        summary = "; ".join(f"face {segment.face}: {_format_segment(segment)}" for segment in segments)
        details = [[len(prediction.faces), summary, prediction.threshold, prediction.label]]
    elif kind == "segments":
        details = [[segment.face, segment.start, segment.end, segment.peak] for segment in segments]
    else:
        details = [
            [number, observation.frame, observation.seconds, observation.fake_probability, *observation.box]
            for number, face in enumerate(prediction.faces, 1)
            for observation in face.timeline
        ]
    common_values = [escape_formula(getattr(prediction, column)) for column in COLUMNS]
    return [[*common_values, *row] for row in details or [[None] * len(DETAIL_COLUMNS[kind])]]


def _format_segment(segment: "Segment") -> str:
    return f"{segment.start:.1f} to {segment.end:.1f} s, peak {segment.peak:.3f}"


def _escape_unprintable(path: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in path)


def _format_text_lines(prediction: "Prediction") -> Iterator[str]:
    path = _escape_unprintable(prediction.path)
    if prediction.fake_probability is None:
        cause = f": {prediction.error}" if prediction.verdict == "error" else ""
        yield f"{prediction.verdict:11}{'-':9}{path}{cause}"
        return
    yield f"{prediction.verdict:11}{prediction.fake_probability:<9.3f}{path}"
    for number, face in enumerate(prediction.faces, 1):
        if len(prediction.faces) > 1:
            note = "" if face.prominent else " (small or brief, so not counted)"
            yield f"{'':11}{face.fake_probability:<9.3f}  face {number}, in {len(face.timeline)} frame(s){note}"
        for segment in face.segments or []:
            yield f"{'':20}    looks fake from {_format_segment(segment)}"
    if prediction.picture:
        yield f"{'':20}  {prediction.picture}"
