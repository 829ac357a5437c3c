"""JPEG bytes from local or remote tars. Each JPEG takes one read, at the offset in the shard index."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from zlib import crc32

import numpy as np

from faceshards.filesystem.remote import MAX_CONNECTIONS, RemoteDirectory
from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError

REQUESTED_FILE_LIMIT = 1 << 16


class JpegSource:
    """Thread-safe access to the JPEGs of one shard set."""

    def __init__(self, shards: ShardSet) -> None:
        self._shards = shards
        self._tars = _RemoteTars(shards, shards.remote) if shards.remote else _LocalTars(shards)

    def read_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return uint8 [rows, maximum JPEG length]. Decoders never read the zero padding."""
        records = self._shards.samples[rows]
        jpegs = self._tars.read_ranges(*(records[field].tolist() for field in ("tar", "size", "offset")))
        # Most corrupt JPEGs still decode. On the others, DALI crashes or fails without naming the sample.
        is_corrupt = np.fromiter(map(crc32, jpegs), np.uint32) != records["crc32"]
        if is_corrupt.any():
            tar = self._shards.get_tar_location(records["tar"][is_corrupt][0])
            raise UserError(f"the shard {tar} is damaged (CRC-32 mismatch); copy it again, or run `shard` again")
        return np.array(jpegs).view(np.uint8).reshape(len(rows), -1)


def _create_read_error(location: str, cause: str) -> UserError:
    return UserError(f"{location} cannot be read ({cause}); fix the cause, then run the command again")


class _FileDescriptor(int):
    """A file descriptor that closes when its last reference is released."""

    def __del__(self) -> None:
        os.close(self)


class _LocalTars:
    """Local tars, read with pread. With mmap, a truncated file or a stalled file server would kill the process."""

    def __init__(self, shards: ShardSet) -> None:
        self._location = shards.location
        self._get_descriptor = lru_cache(_raise_file_limit() // 8)(
            lambda tar: _FileDescriptor(os.open(shards.get_tar_location(tar), os.O_RDONLY))
        )

    def read_ranges(self, tars: list[int], sizes: list[int], offsets: list[int]) -> list[bytes]:
        try:
            return list(map(os.pread, map(self._get_descriptor, tars), sizes, offsets))
        except OSError as error:
            raise _create_read_error(error.filename or self._location, str(error.strerror)) from error


def _raise_file_limit() -> int:
    """Raise the soft limit on open files, and return it. A batch spans many tars, and network opens are slow."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(hard_limit, REQUESTED_FILE_LIMIT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return soft_limit


class _RemoteTars:
    """One range request per JPEG, on several connections."""

    def __init__(self, shards: ShardSet, directory: RemoteDirectory) -> None:
        self._directory, self._tar_names = directory, [tar.name for tar in shards.manifest.tars]
        self._executor = ThreadPoolExecutor(MAX_CONNECTIONS)

    def read_ranges(self, tars: list[int], sizes: list[int], offsets: list[int]) -> list[bytes]:
        names = [self._tar_names[tar] for tar in tars]
        return list(self._executor.map(self._directory.read_range, names, offsets, sizes))
