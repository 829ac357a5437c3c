"""Content-based recognition of the files of a shard set from release 0.1.0, which wrote no marker."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORK_DIRECTORY = "unfinished"
ARRAY_FILENAMES = ("samples.npy", "videos.npy", "names.npy", "identities.npy")
HEADER_PATTERNS = {
    r"(train|val|test)-\d{5}\.tar": rb"\d{7}_\d{6}\.jpg\0",
    r"(train|val|test)-\d{5}\.idx": rb"v1\.2 \d+\njpg \d+ \d+ \d{7}_\d{6}\.jpg ",
    r"samples\.npy": rb"\x93NUMPY.{4}\{'descr': \[\('tar', '<i4'\), \('offset', '<i8'\)",
    r"videos\.npy": rb"\x93NUMPY.{4}\{'descr': \[\('name_start', '<i8'\)",
    r"names\.npy": rb"\x93NUMPY.{4}\{'descr': '\|u1'",
    r"identities\.npy": rb"\x93NUMPY.{4}\{'descr': \[\('identity', '<u8'\)",
    r"skipped\.json": rb'\[\]$|\[\s*\{\s*"path": ',
}
"""Filename pattern to header pattern, for a run that was killed before it wrote the manifest."""


def read_json_with_keys(path: Path, *keys: str) -> dict[str, Any] | None:
    """Return the JSON object in `path` if it has all `keys`, otherwise None."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and all(key in content for key in keys) else None


def matches_header(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(1024), re.DOTALL) is not None


def list_shard_set_files(directory: Path) -> list[str]:
    """Return the relative paths of the files of a finished or unfinished shard set in `directory`."""
    names = [*_list_manifest_files(directory, directory), *_list_extraction_logs(directory)]
    if any(name.endswith(".jsonl") for name in names):
        names += [path.name for path in directory.iterdir() if _has_shard_file_header(path)]
        names += _list_manifest_files(directory, directory / WORK_DIRECTORY)
    return sorted({name for name in names if (directory / name).is_file()})


def _has_shard_file_header(path: Path) -> bool:
    return any(
        re.fullmatch(name, path.name) and matches_header(path, header) for name, header in HEADER_PATTERNS.items()
    )


def _list_manifest_files(directory: Path, manifest_directory: Path) -> Iterator[str]:
    manifest = read_json_with_keys(
        manifest_directory / "manifest.json", "format_version", "fingerprint", "alignment", "tars", "domains"
    )
    if manifest is None:
        return
    yield (manifest_directory / "manifest.json").relative_to(directory).as_posix()
    yield from ("skipped.json", *ARRAY_FILENAMES)
    for tar in manifest["tars"]:
        stem = Path(tar["name"]).stem
        yield from (f"{stem}.tar", f"{stem}.idx")
    for domain_index, domain in enumerate(manifest["domains"]):
        for label in ("real", "fake", "unlabeled"):
            name = label if domain == label else f"{label}-{domain_index}-{re.sub(r'[^A-Za-z0-9]+', '_', domain)[:60]}"
            if matches_header(directory / f"sheets/{name}.png", rb"\x89PNG.{8}IHDR\0\0\x04\x60"):  # 1,120 px wide
                yield f"sheets/{name}.png"


def _list_extraction_logs(directory: Path) -> Iterator[str]:
    log_paths = [
        path
        for path in (directory / WORK_DIRECTORY).glob("*.jsonl")
        if re.fullmatch(r"[0-9a-f]{32}", path.stem)
        and path.with_suffix(".faces").is_file()
        and matches_header(path, rb'\{"stamp":\d+,"count":|$')
    ]
    for path in log_paths:
        yield from (f"{WORK_DIRECTORY}/{path.name}", f"{WORK_DIRECTORY}/{path.stem}.faces")
    if log_paths and matches_header(directory / WORK_DIRECTORY / "lock", rb"$"):
        yield f"{WORK_DIRECTORY}/lock"
