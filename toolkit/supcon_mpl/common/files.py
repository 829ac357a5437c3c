"""Names and checksums of files. `faceshards.filesystem.outputs` writes files."""

import re
import zlib
from pathlib import Path


def slugify_name(text: str) -> str:
    """Convert arbitrary `text` to a valid file or metric name."""
    return re.sub(r"[^\w.-]+", "_", text).strip(".")[:80] or "_"


def compute_crc32(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            value = zlib.crc32(block, value)
    return value
