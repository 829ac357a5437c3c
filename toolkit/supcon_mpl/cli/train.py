"""Train a detector from a recipe. The same command resumes a run that was stopped."""

import argparse
from pathlib import Path

from supcon_mpl import api


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a bundled recipe, such as supcon-mpl, or a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as data.labeled=SHARDS")
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run directory")


def format_epilog() -> str:
    from supcon_mpl.cli.settings_reference import format_help

    return format_help()


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.config.yaml_files import parse_overrides

    api.train(args.recipe, args.out, parse_overrides(args.overrides))
