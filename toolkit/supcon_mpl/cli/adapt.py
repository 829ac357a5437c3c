"""Adapt a trained detector to a new generator, from unlabeled videos."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from supcon_mpl import api

if TYPE_CHECKING:
    from supcon_mpl.adaptation.results import Adaptation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="RUN", help="a run, its model/, or an export")
    add("pool", metavar="POOL", help="a directory of videos or images, or shards; it needs no labels")
    add("overrides", nargs="*", metavar="key=value", help="such as model.tune=lora")
    add("--out", type=Path, required=True, metavar="NEW", help="the new run directory")
    add("--labels", type=Path, action="append", default=[], metavar="CSV", help="to-label.csv, filled in")
    add("--real", action="append", default=[], metavar="SOURCE", help="trusted real videos from the pool's source")
    add("--labeled", action="append", default=[], metavar="SHARDS", help="RUN's labeled sets, if it asks for them")
    add(
        "--frames",
        type=int,
        default=api.DEFAULT_POOL_FRAMES,
        metavar="N",
        help="frames per video (default: %(default)s)",
    )
    add("--cropped", action="store_true", help="the pool's files are face crops already")


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.common.console import show_stage_progress
    from supcon_mpl.config.yaml_files import parse_overrides
    from supcon_mpl.distributed.context import init_distributed

    settings = parse_overrides(args.overrides)
    with show_stage_progress() as progress:
        result = api.adapt(
            args.model, args.pool, args.out, args.labels, args.labeled, settings, args.frames, args.cropped, progress,
            args.real,
        )  # fmt: skip
    if init_distributed().is_main:
        _print_result(result, args)


def _print_result(result: Adaptation, args: argparse.Namespace) -> None:
    from supcon_mpl.common.console import print_table, print_warning, stdout_console

    rows = [(f"{name}, AUC", *(f"{auc:.3f}" for auc in aucs)) for name, aucs in result.auc.items()]
    if result.false_alarms:
        rows.append(("real, false positive rate", *(f"{rate:.1%}" for rate in result.false_alarms)))
    if rows:
        print_table(["modeled from stored statistics", "before", "after"], rows)
    stdout_console.print(result.findings.describe())
    stdout_console.print(
        f"{result.now_fake + result.now_real:,} of {result.videos:,} verdicts changed: {result.now_fake:,} to fake and "
        f"{result.now_real:,} to real. {result.called_fake:,} videos are now predicted fake, at a threshold of 0.5."
    )
    synthetic_note = " (synthetic data)" if result.synthetic else ""
    stdout_console.print(f"Model: {result.run / 'model'}{synthetic_note}")
    if result.threshold_dropped:
        print_warning(
            f"the fitted threshold of {args.model} does not hold for the new scores and was dropped; "
            f"fit one with `supcon-mpl export {result.run} --false-alarms SHARE --real SHARDS --out DIR`"
        )
    if result.sheet:
        stdout_console.print(f"Contact sheet: {result.sheet}")
    if result.to_label:
        options = [argument for path in (*args.labels, result.to_label) for argument in ("--labels", path)]
        options += [argument for shards in args.labeled for argument in ("--labeled", shards)]
        options += [argument for source in args.real for argument in ("--real", source)]
        options += ["--frames", args.frames, *["--cropped"] * args.cropped] if args.real else []
        next_run = f"{str(result.run).removesuffix(f'-round-{len(args.labels)}')}-round-{len(args.labels) + 1}"
        next_arguments = [args.model, result.pool, *args.overrides, *options, "--out", next_run]
        page = result.to_label.with_suffix(".html")
        stdout_console.print(f"Next: look at {page}, write real or fake in the label column of {result.to_label}, then")
        stdout_console.print(f"      supcon-mpl adapt {shlex.join(map(str, next_arguments))}")
