"""Turn videos and images into shards of aligned faces, split without leaks."""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path

from faceshards.options import DEFAULT_SHARD_OPTIONS, ShardOptions
from supcon_mpl import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", type=Path, help="a dataset's directory, a directory with real/ and fake/, or a CSV file")
    add("--out", type=Path, required=True, metavar="SHARDS", help="a new or empty directory")
    add("--layout", metavar="NAME", help="read the source as this layout (default: detect it)")
    add("--size", type=int, metavar="N", help="crop size in pixels (default: %(default)s)")
    add(
        "--margin",
        type=float,
        metavar="X",
        help="crop size divided by the face's extent (default: %(default)s)",
    )
    add("--frames", type=parse_frames, metavar="N", help="frames per video, or `all` (default: %(default)s)")
    add("--cropped", action="store_true", help="the inputs are face crops already")
    add("--split", choices=["train", "val", "test"], help="put every input in this split")
    add("--compression", choices=["raw", "c23", "c40"], help="take only this FaceForensics++ compression")
    add("--image-folders", choices=["frames", "stills"], help="what image directories contain (default: detect it)")
    add("--as-published", action="store_true", help="keep the given splits even where they leak")
    add("--seed", type=int, metavar="N", help="for the splits and the shuffle (default: %(default)s)")
    add("--workers", type=int, metavar="N", help="cores to use (default: all)")
    add(
        "--part",
        type=parse_part,
        metavar="K/N",
        help="process the Kth of N parts (default: by a launcher's rank, else all)",
    )
    add("--overwrite", action="store_true", help="replace a finished set")
    parser.set_defaults(**vars(DEFAULT_SHARD_OPTIONS) | {"part": None})


def parse_frames(text: str) -> int | None:
    try:
        return None if text.lower() == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid frames value: {text!r}; give an integer or `all`") from None


def parse_part(text: str) -> tuple[int, int]:
    try:
        number, count = text.split("/")
        return int(number), int(count)
    except ValueError:
        raise argparse.ArgumentTypeError(f"invalid part value: {text!r}; give K/N, such as 1/4") from None


def run_command(args: argparse.Namespace) -> None:
    from faceshards.build import PartsPending
    from faceshards.grouping.audit import audit_shard_set
    from faceshards.ranks import get_rank_options
    from supcon_mpl.cli.inspect import print_audit
    from supcon_mpl.common.console import show_stage_progress, stderr_console

    values = {field.name: getattr(args, field.name) for field in fields(ShardOptions) if field.name != "part"}
    options = get_rank_options(ShardOptions(**values))
    if args.part:
        options = replace(options, part=args.part)
    try:
        with show_stage_progress(args.part is not None or options.part[0] == 1) as progress:
            shards = api.shard(args.source, args.out, options, progress)
    except PartsPending as pending:
        stderr_console.print(f"Part {options.part[0]} of {options.part[1]} is done: {pending}.")
    except KeyboardInterrupt:
        stderr_console.print("Stopped. The same command resumes from here.")
        sys.exit(130)
    else:
        print_audit(audit_shard_set(shards), full=False)
