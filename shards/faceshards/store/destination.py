"""The output directory of `shard`, and the rules for its existing files."""

from collections.abc import Iterable
from pathlib import Path

from faceshards.errors import UserError
from faceshards.filesystem.outputs import OutputDirectory, rename_with_prefix
from faceshards.shardset import ShardSet
from faceshards.store.legacy import list_shard_set_files
from faceshards.store.manifest import MANIFEST_FILENAME, WORK_DIRECTORY


def get_shard_directory(path: Path) -> OutputDirectory:
    return OutputDirectory(path, "shards", list_shard_set_files)


def check_destination(source: Path, directory: OutputDirectory, may_be_finished: bool) -> None:
    if source.resolve().is_relative_to(directory.path.resolve()):
        raise UserError(f"--out {directory.path} contains the source {source}; choose another directory")
    # `is_managed` is read twice: another part may create the marker and write files in between.
    if not directory.is_managed and directory.has_untracked_files() and not directory.is_managed:
        raise UserError(f"{directory.path} contains other files; choose a new or empty directory for --out")
    if not may_be_finished:
        check_not_finished(directory)


def check_not_finished(directory: OutputDirectory) -> None:
    if (directory.path / MANIFEST_FILENAME).exists():
        directory.check_writable(MANIFEST_FILENAME)
        raise UserError(
            f"{directory.path} already contains a finished shard set; choose another --out, or add --overwrite"
        )


def has_finished_build(directory: OutputDirectory, build_hash: str) -> bool:
    """Return whether `directory` contains a finished shard set built with `build_hash`."""
    try:
        return ShardSet(directory.path).manifest.job == build_hash
    except UserError:
        return False


def remove_previous_set(directory: OutputDirectory, names: Iterable[str]) -> None:
    """Remove the previous shard set, after checking that the files `names` can be written."""
    directory.recover_writes()
    directory.check_writable(MANIFEST_FILENAME, *names)
    directory.remove_files(MANIFEST_FILENAME)  # first, so that a partly removed set never appears finished
    if (directory.path / MANIFEST_FILENAME).exists():
        rename_with_prefix(directory.path / MANIFEST_FILENAME, "edited")
    directory.remove_files(*(name for name in directory.list_files() if not name.startswith(f"{WORK_DIRECTORY}/")))
