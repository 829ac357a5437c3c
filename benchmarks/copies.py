"""A large shard set that needs little disk space: symbolic links to a small set's tars."""

from pathlib import Path

import numpy as np

from faceshards.shardset import ShardSet
from faceshards.store.manifest import MANIFEST_FILENAME, SKIPPED_FILENAME


def write_copies(shards: ShardSet, output_directory: Path, sample_count: int) -> None:
    """Replicate `shards` up to at least `sample_count` samples. Each copy gets distinct video and group ids."""
    copy_count, source = -(-sample_count // len(shards.samples)), Path(shards.location)
    arrays = {name: np.load(source / f"{name}.npy") for name in ("samples", "videos", "identities")}
    counts = {"tar": len(shards.manifest.tars), "video": len(shards.videos), "group": shards.samples["group"].max() + 1}
    output_directory.mkdir()
    for name in ("names.npy", SKIPPED_FILENAME):
        (output_directory / name).symlink_to(source / name)
    for name, array in arrays.items():
        tiled = np.tile(array, copy_count)
        for field in counts.keys() & array.dtype.names:
            tiled[field] += np.arange(copy_count).repeat(len(array)) * counts[field]
        np.save(output_directory / name, tiled)
    tars = []
    for copy in range(copy_count):
        for tar in shards.manifest.tars:
            tars.append(tar.model_copy(update={"name": f"{copy}-{tar.name}"}))
            for suffix in (".tar", ".idx"):
                (output_directory / tars[-1].name).with_suffix(suffix).symlink_to(
                    (source / tar.name).with_suffix(suffix)
                )
    (output_directory / MANIFEST_FILENAME).write_text(
        shards.manifest.model_copy(update={"tars": tars}).model_dump_json()
    )
