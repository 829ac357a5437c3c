"""Features on disk, in atomically written, immutable files with checksums. Any of them may be deleted."""

import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors
from supcon_mpl.common.console import print_warning

FEATURES = "features"
READ_ERRORS = OSError, SafetensorError, ValueError, IndexError


def open_feature_files(path: Path) -> OutputDirectory:
    return OutputDirectory(path, FEATURES)


class FeatureStore:
    """Features by key and row. A key identifies everything that they depend on except the row in the shard set."""

    def __init__(self, directory: Path, read_only_directories: Sequence[Path] = ()) -> None:
        """Write to `directory`, and read from it and from `read_only_directories`."""
        self._files, self._directories = open_feature_files(directory), [directory, *read_only_directories]
        self._paths_by_row: dict[str, dict[int, list[Path]]] = {}

    def count_missing_rows(self, key: str, rows: np.ndarray) -> int:
        """List the files of `key` again, and return how many of `rows` are in none of them."""
        self._paths_by_row.pop(key, None)
        paths_by_row = self._index_files(key)
        return sum(row not in paths_by_row for row in rows.tolist())

    def get_free_bytes(self) -> int:
        directory = self._files.path.absolute()
        return shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free

    def read_features(self, key: str, rows: np.ndarray, width: int) -> np.ndarray:
        """Return the features of `rows` as [rows, width], with NaN for rows that are not stored or are corrupt."""
        features, paths_by_row = np.full((len(rows), width), np.nan, np.float32), self._index_files(key)
        corrupt_paths = []
        for path in sorted({path for row in rows.tolist() for path in paths_by_row.get(row, ())}):
            try:
                stored_rows, stored_features = _read_verified_arrays(path)
                indices = np.flatnonzero(np.isin(rows, stored_rows) & np.isnan(features[:, 0]))
                features[indices] = stored_features[np.searchsorted(stored_rows, rows[indices])]
            except READ_ERRORS:
                corrupt_paths.append(path)
        if corrupt_paths and np.isnan(features[:, 0]).any():
            print_warning(f"{corrupt_paths[0]} is corrupt, so its features are computed again")
        return features

    def write_features(self, key: str, rows: np.ndarray, features: np.ndarray) -> None:
        order, name = rows.argsort(), f"{key}/{uuid4().hex}.safetensors"
        arrays = {"rows": rows[order], "features": features[order]}
        with translate_write_errors(self._files.path):
            self._files.ensure_marker().write_bytes(name, save(arrays, {"crc32": _compute_checksum(**arrays)}))
        for row in rows.tolist():
            self._index_files(key).setdefault(row, []).append(self._files.path / name)

    def _index_files(self, key: str) -> dict[int, list[Path]]:
        if key not in self._paths_by_row:
            paths_by_row = self._paths_by_row[key] = {}
            for path in (path for directory in self._directories for path in (directory / key).glob("*.safetensors")):
                with suppress(*READ_ERRORS), safe_open(path, "numpy") as file:  # the caller recomputes these rows
                    for row in file.get_tensor("rows").tolist():
                        paths_by_row.setdefault(row, []).append(path)
        return self._paths_by_row[key]


def _compute_checksum(rows: np.ndarray, features: np.ndarray) -> str:
    return f"{zlib.crc32(features.data, zlib.crc32(rows.data)):08x}"


def _read_verified_arrays(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and features in `path`. Files of earlier releases have no checksum."""
    with safe_open(path, "numpy") as file:
        rows, features, metadata = file.get_tensor("rows"), file.get_tensor("features"), file.metadata()
    if metadata is not None and metadata.get("crc32") != _compute_checksum(rows, features):
        raise ValueError(f"the CRC-32 of {path} does not match its content")
    return rows, features
