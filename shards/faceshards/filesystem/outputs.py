"""Output directories in which a command replaces and removes only the files that it recorded writing.

The marker is `.supcon-mpl/KIND/`. It contains one record per file, written before the file, so a killed process
leaves no untracked files. No two files share a record, so processes on several machines need no lock.
"""

import hashlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Self

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, ValidationError

from faceshards.errors import UserError
from faceshards.filesystem.remote import URL_PREFIXES

MARKER_DIRECTORY = ".supcon-mpl"
CLAIM_FILENAME = "claimed.txt"
CLAIM_TEXT = b"supcon-mpl lists here the files that it wrote, and replaces or removes no others.\n"
TEMPORARY_NAME_PATTERN = re.compile(r"\.draft-[0-9a-f]{32}(\.\w+)?")
DIGEST_CHUNK_BYTES = 1 << 18

RelativeName = str | PurePosixPath
"""The path of a file or subdirectory, relative to the output directory."""
LegacyFileLister = Callable[[Path], Iterable[str]]
"""Lists the files that this tool wrote in a directory without a marker, recognized by their content."""


class FileRecord(BaseModel):
    name: str
    digests: list[str] | None = None
    """Valid digests: two during a replacement. None for a temporary path, or a file that grows in place."""
    destination: str | None = None
    """The target of a temporary directory, set once its content is complete."""


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write to {path} ({error.strerror or error}); fix the cause and rerun, or choose another --out"
        ) from error


class OutputDirectory:
    def __init__(self, path: Path, kind: str, list_legacy_files: LegacyFileLister = lambda path: ()) -> None:
        """Perform no I/O. Each `kind` of output has separate records, so commands never replace each other's files."""
        if any(f"{part}//".lower() in URL_PREFIXES for part in path.parts):  # Path turns s3://x into s3:/x
            raise UserError(f"the output {path} is a URL; write to a local directory, then copy that to the server")
        self.path, self._list_legacy_files = path, list_legacy_files
        self._record_directory = path / MARKER_DIRECTORY / kind

    @property
    def is_managed(self) -> bool:
        return self._has_marker() or any(self._list_unmarked_files())

    def has_untracked_files(self) -> bool:
        """Return whether the directory contains anything that this kind of command did not write."""
        if not self.path.is_dir():
            return os.path.lexists(self.path)
        unmarked_files = set(self._list_unmarked_files())
        return any(name not in unmarked_files and not self._is_recorded(name) for name in _walk_files(self.path))

    def check_writable(self, *names: RelativeName) -> None:
        """Raise `UserError` if writing one of `names` would replace an untracked file. Call it before long work."""
        unmarked_files = set(self._list_unmarked_files())
        for name in names:
            if str(name) not in unmarked_files:
                self._check_no_conflict(str(name))

    def ensure_marker(self) -> Self:
        """Create the directory and its marker if missing. The methods below require them."""
        if not self._has_marker():
            names = list(self._list_unmarked_files())
            self._record_directory.mkdir(parents=True, exist_ok=True)
            for name in names:
                with suppress(FileNotFoundError):  # another process created the marker and removed the file
                    is_append_only = name.endswith((".jsonl", ".faces"))
                    self._save_record(
                        FileRecord(name=name, digests=None if is_append_only else [_compute_digest(self.path / name)])
                    )
            _write_atomically(self._record_directory / CLAIM_FILENAME, CLAIM_TEXT)
        return self

    def create_lock(self) -> BaseFileLock:
        return FileLock(self._record_directory / "lock")

    def is_unmodified(self, name: RelativeName) -> bool:
        """Return whether the file `name` exists and matches its record."""
        path, record = self.path / name, self._get_record(str(name))
        if record is None or path.is_symlink() or not path.is_file():
            return False
        return record.digests is None or _compute_digest(path) in record.digests

    def list_files(self, prefix: RelativeName = "") -> list[str]:
        """Return the recorded files at or below `prefix`, including modified ones."""
        names = (record.name for record in self._list_records() if not _is_temporary(record.name))
        return sorted(name for name in names if PurePosixPath(name).is_relative_to(prefix))

    def reserve_file(self, name: RelativeName) -> Path:
        """Record a file that the caller writes in place, such as a log, and return its path."""
        self._check_no_conflict(str(name))
        if self._get_record(str(name)) != FileRecord(name=str(name)):
            self._save_record(FileRecord(name=str(name)))
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        return self.path / name

    @contextmanager
    def stage_file(self, name: RelativeName) -> Iterator[Path]:
        """Yield a temporary path with the same suffix, which atomically replaces `name` once it is synced to disk."""
        self._check_no_conflict(str(name))
        with self._track_temporary(PurePosixPath(name).parent, PurePosixPath(name).suffix) as temporary_name:
            yield self.path / temporary_name
            _fsync_path(self.path / temporary_name)
            self._commit_file(self.path / temporary_name, str(name))
            _fsync_path((self.path / name).parent)

    def write_bytes(self, name: RelativeName, data: bytes) -> None:
        with self.stage_file(name) as temporary_path:
            temporary_path.write_bytes(data)

    def write_text(self, name: RelativeName, text: str) -> None:
        self.write_bytes(name, text.encode(errors="backslashreplace"))

    @contextmanager
    def stage_directory(self, name: RelativeName) -> Iterator[Path]:
        """Yield an empty temporary directory, whose files replace those under `name` once all are synced to disk.

        Old and new files never coexist, and `recover_writes` completes an interrupted replacement.
        """
        target = PurePosixPath(name)
        with self._track_temporary(target if (self.path / target).is_dir() else target.parent) as temporary_name:
            (self.path / temporary_name).mkdir()
            yield self.path / temporary_name
            for file in _walk_files(self.path / temporary_name):
                self._check_no_conflict(str(target / file))
                _fsync_path(self.path / temporary_name / file)
            self._save_record(FileRecord(name=temporary_name, destination=str(target)))
            self._commit_directory(temporary_name, target)

    def remove_files(self, *names: RelativeName) -> None:
        """Remove unmodified recorded files at or below `names`, and the subdirectories that become empty."""
        for name in names:
            is_file = self._get_record(str(name)) is not None
            for file in [str(name)] if is_file else self.list_files(name):
                if self.is_unmodified(file):
                    (self.path / file).unlink(missing_ok=True)
                if not os.path.lexists(self.path / file):
                    self._remove_record(file)
                    self._remove_empty_parents(file)

    def recover_writes(self) -> None:
        """Commit or remove the temporary paths of a killed process. No other process may be writing here."""
        for record in self._list_records():
            if _is_temporary(record.name):
                if record.destination is not None and (self.path / record.name).is_dir():
                    self._commit_directory(record.name, PurePosixPath(record.destination))
                self._remove_temporary(record.name)

    @contextmanager
    def _track_temporary(self, parent: PurePosixPath, suffix: str = "") -> Iterator[str]:
        """Yield a recorded temporary name in the destination's `parent`, which may link to another filesystem."""
        name = str(parent / f".draft-{uuid.uuid4().hex}{suffix}")
        self._save_record(FileRecord(name=name))
        try:
            (self.path / parent).mkdir(parents=True, exist_ok=True)
            yield name
        except BaseException:
            record = self._get_record(name)
            # Once `destination` is set, the old files may be gone, and `recover_writes` needs the new ones.
            if record is None or record.destination is None:
                self._remove_temporary(name)
            raise
        self._remove_temporary(name)

    def _remove_temporary(self, temporary_name: str) -> None:
        path = self.path / temporary_name
        if path.is_dir():
            shutil.rmtree(path)
        elif path.exists():
            path.unlink()
        self._remove_record(temporary_name)

    def _commit_directory(self, temporary_name: str, target: PurePosixPath) -> None:
        files = {
            str(target / file): self.path / temporary_name / file for file in _walk_files(self.path / temporary_name)
        }
        if os.path.lexists(self.path / target):
            for name in filter(self.is_unmodified, files):
                (self.path / name).unlink()
            for name, file in files.items():
                self._commit_file(file, name)
            _fsync_path(self.path / target)
        else:
            for name, file in files.items():
                self._save_record(FileRecord(name=name, digests=[_compute_digest(file)]))
            _fsync_path(self.path / temporary_name)
            (self.path / temporary_name).rename(self.path / target)
            _fsync_path((self.path / target).parent)

    def _commit_file(self, file: Path, name: str) -> None:
        self._check_no_conflict(name)
        path, digests = self.path / name, [_compute_digest(file)]
        if self.is_unmodified(name):
            digests.append(_compute_digest(path))
        elif os.path.lexists(path):
            rename_with_prefix(path, "edited")
        self._save_record(FileRecord(name=name, digests=digests))
        path.parent.mkdir(parents=True, exist_ok=True)
        file.replace(path)

    def _check_no_conflict(self, name: str) -> None:
        parents = (self.path / parent for parent in PurePosixPath(name).parents)
        conflicts = [parent for parent in parents if os.path.lexists(parent) and not parent.is_dir()]
        if os.path.lexists(self.path / name) and self._get_record(name) is None:
            conflicts.append(self.path / name)
        if conflicts:
            raise UserError(
                f"this command would overwrite {conflicts[0]}, which it did not write; "
                "move it, or choose a new directory for --out"
            )

    def _remove_empty_parents(self, name: str) -> None:
        with suppress(OSError):  # stop at the first non-empty directory
            for parent in PurePosixPath(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _has_marker(self) -> bool:
        claim_path = self._record_directory / CLAIM_FILENAME
        return claim_path.is_file() and claim_path.read_bytes() == CLAIM_TEXT

    def _list_unmarked_files(self) -> Iterable[str]:
        return self._list_legacy_files(self.path) if self.path.is_dir() and not self._has_marker() else ()

    def _is_recorded(self, name: str) -> bool:
        temporary_parents = [str(parent) for parent in PurePosixPath(name).parents if _is_temporary(str(parent))]
        return any(self._get_record(candidate) for candidate in (name, *temporary_parents))

    def _get_record_path(self, name: str) -> Path:
        return self._record_directory / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"

    def _get_record(self, name: str) -> FileRecord | None:
        return self._read_record(self._get_record_path(name))

    def _list_records(self) -> list[FileRecord]:
        return [record for path in self._record_directory.glob("*.json") if (record := self._read_record(path))]

    def _read_record(self, path: Path) -> FileRecord | None:
        try:
            record = FileRecord.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValidationError):
            return None
        # Records are untrusted input: reject paths that leave the directory.
        names = [PurePosixPath(record.name), PurePosixPath(record.destination or "")]
        escapes_directory = any(name.is_absolute() or ".." in name.parts for name in names)
        return None if escapes_directory or path != self._get_record_path(record.name) else record

    def _save_record(self, record: FileRecord) -> None:
        _write_atomically(self._get_record_path(record.name), record.model_dump_json().encode())

    def _remove_record(self, name: str) -> None:
        self._get_record_path(name).unlink(missing_ok=True)


def rename_with_prefix(path: Path, prefix: str) -> Path:
    """Rename `path` to an unused sibling name that starts with `prefix`, such as `damaged-NAME`."""
    prefixes = itertools.chain([prefix], (f"{prefix}-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(f"{numbered_prefix}-{path.name}") for numbered_prefix in prefixes)
    return path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))


def _is_temporary(name: str) -> bool:
    return TEMPORARY_NAME_PATTERN.fullmatch(PurePosixPath(name).name) is not None


def _walk_files(directory: Path) -> Iterator[str]:
    for root, subdirectories, files in os.walk(directory):
        subdirectories[:] = sorted(name for name in subdirectories if name != MARKER_DIRECTORY)
        links = [name for name in subdirectories if Path(root, name).is_symlink()]
        yield from (Path(root, name).relative_to(directory).as_posix() for name in sorted(files + links))


def _compute_digest(path: Path) -> str:
    """Hash the size and both ends of `path`. Unlike an mtime, this survives copying; it takes constant time."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(DIGEST_CHUNK_BYTES)
        file.seek(max(len(start), size - DIGEST_CHUNK_BYTES))
        return f"{size}-{hashlib.sha256(start + file.read()).hexdigest()[:16]}"


def _write_atomically(path: Path, data: bytes) -> None:
    temporary_path = path.with_name(f".draft-{uuid.uuid4().hex}")
    temporary_path.write_bytes(data)
    _fsync_path(temporary_path)
    temporary_path.replace(path)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
