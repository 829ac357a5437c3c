"""Compare runs: their results, their speed, and the settings that differ."""

import argparse
import json
from pathlib import Path

from supcon_mpl import api
from supcon_mpl.cli.evaluate import add_scoring_arguments
from supcon_mpl.common.errors import UserError

DEFAULT_GALLERY_SIZE, MAX_GALLERY_SIZE = 8, 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="or a CSV or ONNX file; the first is the baseline"
    )
    add_scoring_arguments(parser)
    shards_help = "for CSV and ONNX files and the gallery (default: those that the runs were evaluated on)"
    parser.add_argument("--shards", action="append", default=[], metavar="SHARDS", help=shards_help)
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write the HTML report and the tables here")
    add_gallery_argument(parser)
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")


def add_gallery_argument(parser: argparse.ArgumentParser) -> None:
    gallery_help = (
        "show the faces of each run's N worst false positives and false negatives in the report "
        f"(default N: {DEFAULT_GALLERY_SIZE})"
    )
    parser.add_argument(
        "--gallery",
        type=_parse_gallery_size,
        nargs="?",
        const=DEFAULT_GALLERY_SIZE,
        default=0,
        metavar="N",
        help=gallery_help,
    )


def _parse_gallery_size(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_GALLERY_SIZE):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a number of faces; give 1 to {MAX_GALLERY_SIZE}, or put --gallery last"
        )
    return int(text)


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.common.console import print_titled_table, stderr_console, stdout_console
    from supcon_mpl.reports.report import REPORT_FILE
    from supcon_mpl.reports.result_tables import format_caption, list_caveats

    if args.gallery and not args.out:
        raise UserError("the gallery is part of the report; add --out DIR")
    result = api.compare(*args.runs, split=args.split, shards=args.shards, pixels=args.pixels)
    if args.json:
        print(json.dumps(result.as_json(), indent=1))
    else:
        for table in result.build_tables():
            print_titled_table(table)
        if result.comparison.predictions:
            stdout_console.print(f"{format_caption(result.comparison)} * marks a paired interval that excludes 0.")
            stdout_console.print("\n".join(list_caveats(result.comparison)))
    if not result.comparison.predictions:
        stderr_console.print(
            f"For results, `supcon-mpl evaluate` each run on the {args.split} split of the same shards."
        )
    if args.out:
        result.write(args.out, args.gallery)
        stderr_console.print(f"Report: {args.out / REPORT_FILE}, with the tables and figures in the same directory")
