"""Read access to a finished shard set in a directory or at a URL."""

import io
import json
import shlex
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from faceshards.errors import UserError, describe_error
from faceshards.faces.framing import measure_crop
from faceshards.filesystem.remote import RemoteDirectory, is_url
from faceshards.store.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILENAME,
    SKIPPED_FILENAME,
    SPLITS,
    UNLABELED,
    WORK_DIRECTORY,
    CropSpec,
    Manifest,
    SkippedInput,
    format_sample_key,
)

__all__ = ["SPLITS", "UNLABELED", "ShardSet"]


class ShardSet:
    """A shard set. `samples` has one row per sample in storage order, with dtype `manifest.SAMPLE_DTYPE`."""

    def __init__(self, location: str | Path) -> None:
        self.remote = RemoteDirectory(str(location).rstrip("/"), MANIFEST_FILENAME) if is_url(location) else None
        self.location = str(location).rstrip("/") if self.remote else str(Path(location).expanduser().resolve())
        if not self.remote:
            _require_manifest(Path(self.location))
        self.manifest = self._read_manifest()
        if not self.remote:
            self._require_tars()
        self.samples = self._load_array("samples")

    def get_tar_location(self, tar_index: int) -> str:
        return f"{self.location}/{self.manifest.tars[tar_index].name}"

    def keys(self, rows: np.ndarray) -> list[str]:
        return list(map(format_sample_key, self.samples["video"][rows].tolist(), self.samples["frame"][rows].tolist()))

    def get_video_names(self, videos: np.ndarray) -> list[str]:
        spans = self.videos[["name_start", "name_end"]][videos].tolist()
        return [self._names[start:end].decode() for start, end in spans]

    def identities(self, rows: np.ndarray) -> np.ndarray:
        """Return the keys that identify the groups of `rows` across shard sets, as `manifest.IDENTITY_DTYPE`."""
        identities = self._identities
        return identities[np.isin(identities["group"], self.samples["group"][rows])]

    def shares_group(self, identities: np.ndarray) -> np.ndarray:
        """Return a mask of the samples whose group matches one of `identities`, exactly or by video content."""
        from faceshards.grouping.identities import find_shared_groups  # OpenCV is slow to import

        if not len(identities):
            return np.zeros(len(self.samples), bool)
        return np.isin(self.samples["group"], find_shared_groups(self._identities, identities))

    def read_jpeg(self, row: int) -> bytes:
        """Read the JPEG of the sample at `row`. Not intended for bulk reads."""
        tar_index, offset, size = self.samples[["tar", "offset", "size"]][row].tolist()
        return self._read_bytes(self.manifest.tars[tar_index].name, offset, size)

    @cached_property
    def crop(self) -> CropSpec:
        """The crop specification. Its framing is measured here if the manifest does not record it."""
        recorded = CropSpec(**self.manifest.model_dump(include=set(CropSpec.model_fields)))
        return recorded if recorded.framing else measure_crop(recorded, self.samples, self.videos)

    @cached_property
    def videos(self) -> np.ndarray:
        """One row per source video or image, with dtype `manifest.VIDEO_DTYPE`."""
        return self._load_array("videos")

    @cached_property
    def skipped(self) -> list[SkippedInput]:
        return TypeAdapter(list[SkippedInput]).validate_json(self._read_bytes(SKIPPED_FILENAME))

    @cached_property
    def _names(self) -> bytes:
        return self._load_array("names").tobytes()

    @cached_property
    def _identities(self) -> np.ndarray:
        return self._load_array("identities")

    def _read_manifest(self) -> Manifest:
        try:
            fields = json.loads(self._read_bytes(MANIFEST_FILENAME))
            if fields["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{self.location} has shard format {fields['format_version']} and this release reads up "
                    f"to {FORMAT_VERSION}; upgrade supcon-mpl"
                )
            return Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise self._create_corruption_error(
                MANIFEST_FILENAME, f"is not a manifest that `supcon-mpl shard` wrote ({describe_error(error)})"
            ) from error

    def _require_tars(self) -> None:
        for tar in self.manifest.tars:
            path = Path(self.location, tar.name)
            if not path.is_file():
                raise self._create_corruption_error(tar.name, "is missing")
            if (length := path.stat().st_size) != tar.bytes:
                raise self._create_corruption_error(tar.name, f"has {length:,} bytes instead of {tar.bytes:,}")

    def _load_array(self, name: str) -> np.ndarray:
        filename = f"{name}.npy"
        try:
            if self.remote:
                return np.load(io.BytesIO(self._read_bytes(filename)), allow_pickle=False)
            return np.asarray(np.load(Path(self.location, filename), mmap_mode="r", allow_pickle=False))
        except (OSError, ValueError, EOFError) as error:
            raise self._create_corruption_error(filename, f"is missing or damaged ({describe_error(error)})") from error

    def _read_bytes(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        if self.remote:
            return self.remote.read_file(name) if size is None else self.remote.read_range(name, offset, size)
        try:
            with Path(self.location, name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise self._create_corruption_error(name, f"cannot be read ({error.strerror})") from error

    def _create_corruption_error(self, name: str, problem: str) -> UserError:
        return UserError(f"{self.location}/{name} {problem}; copy the set again, or rerun `supcon-mpl shard`")


def _require_manifest(directory: Path) -> None:
    if (directory / MANIFEST_FILENAME).is_file():
        return
    command = f"supcon-mpl shard {shlex.quote(str(directory))} --out SHARDS"
    if not directory.exists():
        raise UserError(f"there are no shards at {directory}; create them with `supcon-mpl shard SOURCE --out SHARDS`")
    if any((directory / WORK_DIRECTORY).glob("*.faces")):
        raise UserError(f"{directory} is unfinished; rerun the same `supcon-mpl shard` command to resume")
    if directory.suffix == ".tar" or any(directory.glob("*.tar")):
        raise UserError(
            f"{directory} contains external WebDataset shards; import them with `{command}`, "
            "adding --cropped if they are face crops"
        )
    raise UserError(f"{directory} is not a shard set (it has no {MANIFEST_FILENAME}); create one with `{command}`")
