"""Recognizes by content the files that release 0.1.0 wrote, in output directories that have no marker."""

from collections.abc import Iterator
from pathlib import Path

import yaml

from faceshards.store.legacy import matches_header, read_json_with_keys

SECTIONS = ("seed", "deterministic", "data", "model", "batch", "optimizer", "method", "pretrain", "runtime", "tracking")
STAGES = ("pretrain", "train", "finetune")
METRICS_LOG_PATTERN = rb'\{"stage": "[^\n]*", "step": \d+, "time": '
MLFLOW_STATE_PATTERN = rb'\{\n  "token": "([0-9a-f]{32}"(,\n  "folder": |.{0,13}$)|[0-9a-f]*$)'  # even if truncated
RESULT_COLUMNS_PATTERN = rb"case,test,generators,level,groups,method,|\n$"
REPORT_PREFIX_PATTERNS = {
    "results.json": rb'\{\n "title": .*\n "split": .*\n "replicates": ',
    "results.csv": RESULT_COLUMNS_PATTERN,
    "differences.csv": RESULT_COLUMNS_PATTERN,
    "results.md": rb"# [^\n]*\n\n\w+ split[,.] ",
    "results.tex": rb"\w+ split[,.] ",
    "report.html": rb"<!doctype html>.*default-src 'none'; img-src data:; style-src 'unsafe-inline'",
}


def list_run_files(directory: Path) -> list[str]:
    """List the files of the run in `directory`.

    A config.yaml alone may be a user's copy, so a checkpoint, a model or tracking state must also be present.
    """
    if not _is_yaml_with_keys(directory / "config.yaml", *SECTIONS):
        return []
    names = list(_list_checkpoint_files(directory))
    for model in ("model", *(f"stages/{stage}" for stage in (*STAGES, "teacher"))):
        if read_json_with_keys(
            directory / model / "settings.json", "format_version", "backbone", "crop", "calibration"
        ):
            names += [f"{model}/{name}" for name in ("model.safetensors", "settings.json", "groups.npz")]
    if not names and not list_tracking_files(directory):
        return []
    prefix_patterns = {
        "metrics.jsonl": METRICS_LOG_PATTERN + rb"|$",
        "shards.json": rb'\["/|\[?\]?$',
        "config.yaml": rb"",
    }
    prefix_patterns |= {f"traces/{stage}.json": rb'\s*\{\s*"schemaVersion"' for stage in STAGES}
    prefix_patterns |= {"trained.json": rb'\{\n "seed": '}
    return [name for name in names if (directory / name).is_file()] + _filter_by_prefix(directory, prefix_patterns)


def list_tracking_files(directory: Path) -> list[str]:
    if not matches_header(directory / "mlflow.json", MLFLOW_STATE_PATTERN):
        return []
    return ["mlflow.json", *_filter_by_prefix(directory, {"evaluations.jsonl": METRICS_LOG_PATTERN + rb"|$"})]


def list_score_files(directory: Path) -> Iterator[str]:
    for npz_path in directory.glob("*-????????-*.npz"):
        if matches_header(npz_path, rb"PK\x03\x04.{26}faces\.npy"):
            yield npz_path.name
    for csv_path in directory.glob("*-????????-*.csv"):
        if matches_header(csv_path, rb"key,video,domain,label,score\r\n"):
            yield csv_path.name


def list_experiment_files(directory: Path) -> list[str]:
    is_protocol = _is_yaml_with_keys(
        directory / "protocol.yaml", "name", "shards", "test_samples", "adapted", "cases", "paper"
    )
    if not is_protocol or not (directory / ".experiment").is_file():
        return []
    return ["protocol.yaml", *_filter_by_prefix(directory, REPORT_PREFIX_PATTERNS)]


def _list_checkpoint_files(directory: Path) -> Iterator[str]:
    for path in directory.glob("checkpoints/[1-3]-*-?????????"):
        if read_json_with_keys(path / "checkpoint.json", "format_version", "stage", "step", "crc32"):
            yield from (f"checkpoints/{path.name}/{name}" for name in ("checkpoint.json", "state.safetensors"))


def _filter_by_prefix(directory: Path, prefix_patterns: dict[str, bytes]) -> list[str]:
    return [name for name, pattern in prefix_patterns.items() if matches_header(directory / name, pattern)]


def _is_yaml_with_keys(path: Path, *keys: str) -> bool:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(content, dict) and all(key in content for key in keys)
