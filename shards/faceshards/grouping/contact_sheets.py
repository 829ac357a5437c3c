"""Contact sheets: a grid of faces for each domain and class."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from faceshards.filesystem.outputs import OutputDirectory
from faceshards.shardset import ShardSet
from faceshards.store.destination import get_shard_directory
from faceshards.store.manifest import LABEL_NAMES

COLUMN_COUNT, ROW_COUNT, TILE_PIXELS, HEADER_PIXELS, CAPTION_PIXELS = 10, 5, 112, 24, 40
CONTACT_SHEET_DIRECTORY = "sheets"


def write_contact_sheets(shards: ShardSet, directory: Path) -> list[Path]:
    """Write one contact sheet per domain and class to `directory`, and return their paths.

    Contact sheets stored inside a shard set belong to it, and are deleted when it is overwritten.
    """
    default_directory = Path(shards.location, CONTACT_SHEET_DIRECTORY)
    is_in_shard_set = not shards.remote and directory.parent.resolve() / directory.name == default_directory
    output = (
        get_shard_directory(directory.parent)
        if is_in_shard_set
        else OutputDirectory(directory, CONTACT_SHEET_DIRECTORY)
    )
    output.ensure_marker()
    samples, paths = shards.samples, []
    for domain_index, domain in enumerate(shards.manifest.domains):
        for label, label_name in LABEL_NAMES.items():
            rows = np.flatnonzero((samples["domain"] == domain_index) & (samples["label"] == label))
            if len(rows):
                name = (
                    label_name
                    if domain == label_name
                    else f"{label_name}-{domain_index}-{re.sub(r'[^A-Za-z0-9]+', '_', domain)[:60]}"
                )
                title = f"{label_name if domain == label_name else f'{label_name}: {domain}'}, {len(rows):,} samples"
                paths.append(directory / f"{name}.png")
                with output.stage_file(paths[-1].relative_to(output.path).as_posix()) as temporary_path:
                    render_contact_sheet(shards, _select_distinct_videos(shards, rows), title).save(temporary_path)
    return paths


def _select_distinct_videos(shards: ShardSet, rows: np.ndarray) -> np.ndarray:
    """Select at most one of `rows` per video. Storage order is shuffled, so the first is an unbiased sample."""
    rows = rows[np.unique(shards.samples["video"][rows], return_index=True)[1]]
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), COLUMN_COUNT * ROW_COUNT)).astype(int)]


def render_contact_sheet(shards: ShardSet, rows: np.ndarray, title: str, captions: Sequence[str] = ()) -> Image.Image:
    """Return a grid of the faces at `rows`, with `captions`, of up to three lines each, below them."""
    row_pixels = TILE_PIXELS + (CAPTION_PIXELS if captions else 0)
    if shards.manifest.synthetic:
        title += " (synthetic)"
    canvas = Image.new(
        "RGB", (COLUMN_COUNT * TILE_PIXELS, HEADER_PIXELS + -(-len(rows) // COLUMN_COUNT) * row_pixels), "white"
    )
    ImageDraw.Draw(canvas).text((4, 3), title, "black", font_size=15)
    for index, row in enumerate(rows):
        face = Image.open(io.BytesIO(shards.read_jpeg(row)), formats=["JPEG"]).resize(
            (TILE_PIXELS - 2, TILE_PIXELS - 2)
        )
        left, top = index % COLUMN_COUNT * TILE_PIXELS + 1, HEADER_PIXELS + index // COLUMN_COUNT * row_pixels + 1
        canvas.paste(face, (left, top))
        if captions:
            ImageDraw.Draw(canvas).text((left, top + TILE_PIXELS), captions[index], "black", font_size=10, spacing=1)
    return canvas
