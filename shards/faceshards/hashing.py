"""64-bit hashes that are stable across machines and releases."""

import hashlib
from pathlib import Path


def hash_bytes(data: bytes) -> int:
    return _truncate_digest(hashlib.sha256(data).digest())


def hash_text(text: str) -> int:
    return hash_bytes(text.encode(errors="backslashreplace"))


def hash_file(path: str) -> int:
    with Path(path).open("rb") as file:
        return _truncate_digest(hashlib.file_digest(file, "sha256").digest())


def _truncate_digest(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")
