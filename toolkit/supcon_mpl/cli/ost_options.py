"""The test-time adaptation options of `evaluate`, `predict` and `export`."""

import argparse
from typing import TYPE_CHECKING

from supcon_mpl.common.errors import UserError

if TYPE_CHECKING:
    from supcon_mpl.config.schema import OstOptions


def add_ost_arguments(
    parser: argparse.ArgumentParser, ost_help: str = "adapt to each face first, at several times the cost"
) -> None:
    add = parser.add_argument_group("test-time adaptation").add_argument
    add("--ost", action="store_true", help=ost_help)
    add("--ost-choice", choices=["random", "nearest", "average"], help="how to choose the template (default: random)")
    add("--ost-steps", metavar="N", help="gradient steps per face (default: 1)")
    add("--ost-lr", metavar="X", help="the learning rate (default: 0.0005)")
    add(
        "--ost-limit",
        metavar="X",
        help="the maximum fraction of the loss that a step may remove; 0 for no limit (default: 0.25)",
    )
    add("--templates", action="append", metavar="SHARDS", help="(default: those that the run was trained on)")


def parse_ost_options(args: argparse.Namespace) -> "OstOptions | None":
    from pydantic import ValidationError

    from supcon_mpl.config.schema import OstOptions

    values = {"choice": args.ost_choice, "steps": args.ost_steps, "lr": args.ost_lr, "limit": args.ost_limit}
    values |= {"templates": args.templates}
    values = {name: value for name, value in values.items() if value is not None}
    if values and not args.ost:
        raise UserError("--templates and the --ost-* options are for test-time adaptation; add --ost")
    try:
        return OstOptions(**values) if args.ost else None
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"bad value for --ost-{problem['loc'][0]}: {problem['msg'].lower()}") from error
