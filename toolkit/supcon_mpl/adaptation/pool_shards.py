"""Shard a directory of videos for `adapt`, or reuse the shards of an earlier run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from faceshards.build import ProgressCallback, build, identify_build
from faceshards.filesystem.outputs import translate_write_errors
from faceshards.filesystem.remote import is_url
from faceshards.options import ShardOptions
from faceshards.shardset import ShardSet
from faceshards.store.manifest import MANIFEST_FILENAME
from supcon_mpl.common.errors import UserError
from supcon_mpl.probing.feature_store import FEATURES
from supcon_mpl.tracking.uploader import MlflowRunInfo
from supcon_mpl.training.run_directory import RunDirectory

POOL_DIRECTORY, REAL_DIRECTORY = "pool", "real"


def find_earlier_runs(candidates: Sequence[Path], parent_directories: Sequence[Path]) -> list[Path]:
    """Return the `candidates` that have features, and the user's own such runs in `parent_directories`."""
    runs = list(candidates)
    for directory in parent_directories:
        with suppress(OSError):
            runs += sorted(path.parent for path in directory.glob(f"*/{FEATURES}") if path.stat().st_uid == os.getuid())
    return list(dict.fromkeys(run.resolve() for run in runs if os.path.isdir(run / FEATURES)))  # noqa: PTH112


def prepare_shards(
    location: str,
    name: str,
    output_directory: Path,
    earlier_runs: Sequence[Path],
    options: ShardOptions,
    progress: ProgressCallback | None,
) -> str:
    """Return the location of the shards of `location`. A directory of videos is sharded to `output_directory/name`."""
    source, destination = Path(location).expanduser(), output_directory / name
    if is_url(location) or (source / MANIFEST_FILENAME).is_file():
        return location if not source.exists() else str(source.resolve())
    if not source.is_dir():
        raise UserError(f"{location} is not a directory; pass a directory of videos or images, or shards")
    if output_directory.resolve().is_relative_to(source.resolve()):
        raise UserError(
            f"--out {output_directory} is inside {location}, so its files would become input; pass another --out"
        )
    build_hash = identify_build(source, options)
    if _is_build(destination, build_hash):
        return str(destination.resolve())
    _check_no_other_shards(destination, location)
    for run in earlier_runs:
        if _is_build(run / name, build_hash):
            return str((run / name).resolve())
    run_directory = RunDirectory(output_directory, MlflowRunInfo())
    with translate_write_errors(output_directory):
        if not run_directory.files.is_managed and run_directory.files.has_untracked_files():
            raise UserError(
                f"{output_directory} contains files that supcon-mpl did not write; pass a new directory as --out"
            )
        run_directory.acquire_lock()
    try:
        _check_no_other_shards(destination, location)  # a concurrent command may have finished since the first check
        return build(source, destination, options, progress).location
    finally:
        run_directory.release_lock()


def _is_build(directory: Path, build_hash: str) -> bool:
    with suppress(UserError, OSError):
        return ShardSet(directory).manifest.job == build_hash
    return False


def _check_no_other_shards(destination: Path, location: str) -> None:
    if (destination / MANIFEST_FILENAME).is_file():
        raise UserError(
            f"{destination.parent} contains a different pool, or an earlier version of {location}; "
            "pass a new directory as --out"
        )
