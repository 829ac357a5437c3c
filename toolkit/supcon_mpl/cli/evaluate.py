"""Score a trained detector on groups that it has never seen."""

import argparse
import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from supcon_mpl import api
from supcon_mpl.cli.ost_options import add_ost_arguments, parse_ost_options
from supcon_mpl.common.tables import format_with_interval

RATE_TITLES = {"false_alarms": "false positive rate", "caught": "true positive rate"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_help = "a run directory or RUN/stages/NAME; or another detector, as a CSV file of scores or an ONNX file"
    parser.add_argument("model", type=Path, metavar="RUN", help=model_help)
    parser.add_argument("shards", nargs="+", metavar="SHARDS", help="directories that `shard` wrote, or their URLs")
    add_scoring_arguments(parser)
    parser.add_argument("--robustness", action="store_true", help="also score compressed, blurred and downscaled faces")
    parser.add_argument("--json", action="store_true", help="write only JSON to standard output")
    add_ost_arguments(parser)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=["train", "val", "test", "all"], default="test", help="(default: test)")
    parser.add_argument(
        "--pixels", metavar="KIND", help="an ONNX file's input range: 0-255, 0-1, centred, imagenet or clip"
    )


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.distributed.context import init_distributed

    results = []
    for result in api.evaluate_each(
        args.model, args.shards, args.split, parse_ost_options(args), args.robustness, args.pixels
    ):
        results.append(result)
        if init_distributed().is_main and not args.json:
            if len(args.shards) > 1:
                print(f"\n{result['shards']}", flush=True)
            print_result(result)
    if init_distributed().is_main and args.json:
        print(json.dumps(results if len(results) > 1 else results[0], indent=1))


def print_result(result: Mapping[str, Any]) -> None:
    from supcon_mpl.common.console import print_table, stdout_console
    from supcon_mpl.evaluation.exposure import EXPOSURE_NAMES, NOT_LABELED, UNCERTAIN_EXPOSURE_NOTE
    from supcon_mpl.evaluation.metrics import METRICS, describe_unavailable_metrics
    from supcon_mpl.evaluation.shortcuts import SHORTCUT_WARNING

    qualifiers = {
        f"seed {result['seed']}": result["seed"] is not None,
        "synthetic data": result["synthetic"],
        "splits as published": result["as_published"],
    }
    suffix = "".join(f"; {qualifier}" for qualifier, applies in qualifiers.items() if applies)
    split = "All splits" if result["split"] == "all" else f"{result['split'].capitalize()} split"
    stdout_console.print(
        f"{split}: {result['frame']['count']:,} frames of {result['video']['count']:,} "
        f"videos in {result['video']['groups']:,} groups{suffix}"
    )
    print_table(
        ["", "by frame (95%)", "by video (95%)"],
        [(title, *_format_metric(result, name)) for name, title in METRICS.items()],
    )
    generators = [(name, metrics["met"], metrics) for name, metrics in result["domains"].items()]
    exposures = [exposure for _, exposure, _ in generators]
    generators += [
        (f"all {exposures.count(exposure)}", exposure, metrics)
        for exposure, metrics in result["met"].items()
        if 1 < exposures.count(exposure) < len(exposures)
    ]
    if generators:
        rows = [
            (name, EXPOSURE_NAMES.get(exposure, "not stated"), *_format_metric(metrics, "auc"))
            for name, exposure, metrics in generators
        ]
        print_table(["generator", "exposure in training", "frame AUC", "video AUC"], rows)
    if NOT_LABELED in exposures:
        stdout_console.print(UNCERTAIN_EXPOSURE_NOTE)
    _print_decision(result["decision"])
    if degraded := [(name, *_format_metric(metrics, "auc")) for name, metrics in result["robustness"].items()]:
        print_table(["degradation", "frame AUC", "video AUC"], degraded)
    if result["video"]["auc"] is None:
        stdout_console.print("AUC needs both real and fake faces, and this split has one class.")
    displayed_metrics = [result, *(metrics for _, _, metrics in generators)]
    if unavailable_note := describe_unavailable_metrics(
        metrics[level] for metrics in displayed_metrics for level in ("frame", "video")
    ):
        stdout_console.print(unavailable_note)
    if result["shortcuts"]:
        stdout_console.print("\n- ".join([SHORTCUT_WARNING, *result["shortcuts"]]))
    if (excluded := result["left_out"])["groups"]:
        stdout_console.print(
            f"Excluded {excluded['groups']:,} groups ({excluded['samples']:,} frames) that the model has seen."
        )
    for note in result["notes"]:
        stdout_console.print(note)
    if result["ost"]:
        stdout_console.print(
            f"With OST; {result['ost']['not_adapted']:,} faces had no usable landmarks and were not adapted to."
        )
    if result["scores"]:
        stdout_console.print(f"Scores: {result['scores']}")
    if result["videos"]:
        stdout_console.print(f"By video, the worst errors first: {result['videos']}")


def _print_decision(decision: Mapping[str, Any]) -> None:
    from supcon_mpl.common.console import print_table, stdout_console

    origin = "the default; `export --false-alarms` fits one"
    if fitted := decision["fitted"]:
        origin = f"fitted for at most {100 * fitted['false_alarms']:g}% false positives by video"
    stdout_console.print(f"At the threshold {decision['threshold']:.6g} ({origin}):")
    has_frames = decision["frame"] and decision["frame"]["confusion"] != decision["video"]["confusion"]
    levels = ["video", "frame"] if has_frames else ["video"]
    rows = []
    for level, (label, rate) in product(levels, (("real", "false_alarms"), ("fake", "caught"))):
        level_metrics = decision[level]
        if level_metrics[rate] is not None:
            counts = [f"{level_metrics['confusion'][f'{label}_called_{verdict}']:,}" for verdict in ("real", "fake")]
            formatted_rate = format_with_interval(level_metrics[rate], level_metrics[f"{rate}_interval"], ".1%")
            rows.append((f"{label} {level}s", *counts, f"{RATE_TITLES[rate]}: {formatted_rate}"))
    print_table(["", "predicted real", "predicted fake", "rate (95%)"], rows)
    if has_frames:
        stdout_console.print(
            "A video's score here is the mean over its frames; `predict` also flags one with a clearly fake segment."
        )
    if len(true_positive_rates := decision["caught_by_domain"]) > 1:
        rates = ", ".join(f"{name} {value:.1%}" for name, value in true_positive_rates.items())
        stdout_console.print(f"True positive rate by video: {rates}")


def _format_metric(metrics: Mapping[str, Any], metric: str) -> list[str]:
    return [
        format_with_interval(metrics[level][metric], metrics[level][f"{metric}_interval"])
        for level in ("frame", "video")
    ]
