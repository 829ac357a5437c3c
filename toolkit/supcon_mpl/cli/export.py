"""Write a model for others to use: safetensors with a model card, ONNX, and two MLflow models."""

import argparse
import shlex
from pathlib import Path

from supcon_mpl import api
from supcon_mpl.cli.ost_options import add_ost_arguments, parse_ost_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="RUN", help="a run directory; evaluate it first, for the model card"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add = parser.add_argument_group("the threshold").add_argument
    add("--false-alarms", type=float, metavar="SHARE", help="the maximum false positive rate on the --real videos")
    add(
        "--real",
        nargs="+",
        action="extend",
        default=[],
        metavar="SHARDS",
        help="unseen real videos, or a directory of them",
    )
    add_ost_arguments(parser, "include 64 TRAINING FACES, so that --ost works without the shards")


def run_command(args: argparse.Namespace) -> None:
    from supcon_mpl.inference.export import MLFLOW_CROPS_DIRECTORY, MLFLOW_MEDIA_DIRECTORY, MODEL_CARD_FILE
    from supcon_mpl.models.store import DEFAULT_THRESHOLD, load_settings

    output_directory = api.export(args.model, args.out, parse_ost_options(args), args.false_alarms, args.real)
    threshold = load_settings(output_directory).threshold
    default_description = f"{DEFAULT_THRESHOLD}, with no bound on the false positive rate; --false-alarms fits one"
    print(f"Threshold:  {threshold.describe() if threshold else default_description}")
    print(f"Model card: {output_directory / MODEL_CARD_FILE}")
    print(f"Predict:    supcon-mpl predict {shlex.quote(str(output_directory))} PATH")
    print("Serve images and videos, with the output of `predict`:")
    print(f"  {_format_serve_command(output_directory / MLFLOW_MEDIA_DIRECTORY)}")
    print("Serve aligned face crops only, with ONNX Runtime alone:")
    print(f"  {_format_serve_command(output_directory / MLFLOW_CROPS_DIRECTORY)}")


def _format_serve_command(model_directory: Path) -> str:
    return f"mlflow models serve -m {shlex.quote(str(model_directory))} --env-manager local"
