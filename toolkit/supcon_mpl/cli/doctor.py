"""Check this machine, or under a launcher every rank: GPU, network, DeepSpeed, DALI, shards, MLflow."""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="SHARDS|key=value", help="shard sets to read, and settings to try"
    )


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.cli.diagnostics import run_checks
    from supcon_mpl.common.console import stdout_console
    from supcon_mpl.config.yaml_files import parse_overrides
    from supcon_mpl.distributed.context import init_distributed
    from supcon_mpl.training.configuration import build_config

    settings = [argument for argument in args.overrides if "=" in argument and "/" not in argument.partition("=")[0]]
    config = build_config({"runtime.timeout": 60} | parse_overrides(settings))
    all_passed = True
    for result in run_checks(config, [argument for argument in args.overrides if argument not in settings]):
        distributed, all_passed = init_distributed(), all_passed and result.passed
        rank_note = (
            "" if len(result.ranks) == distributed.world_size else f" (ranks {', '.join(map(str, result.ranks))})"
        )
        if distributed.is_main:
            line = f"{'ok  ' if result.passed else 'FAIL'}  {result.check:10}{result.detail}{rank_note}"
            stdout_console.print(line, style=None if result.passed else "red")
    if not all_passed:
        sys.exit(2)
