"""One input: a video, a single image, or the frames of a video saved as images."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faceshards.store.manifest import SPLITS

TRAIN_OR_VAL = ("train", "val")


class ImageRef(NamedTuple):
    """An image file, or a byte range within a tar."""

    path: str
    frame: int = 0
    offset: int = 0
    size: int = -1

    def read_bytes(self, max_bytes: int) -> bytes:
        with Path(self.path).open("rb") as file:
            size = file.seek(0, 2) if self.size < 0 else self.size
            file.seek(self.offset)
            return file.read(min(size, max_bytes))


@dataclass(slots=True)
class Source:
    name: str  # unique, and relative to the source directory
    label: int
    domain: str
    video: str | None = None
    images: tuple[ImageRef, ...] = ()
    # Inputs that share an id or a link form one group. Ids are official and valid across shard sets;
    # links are derived from filenames and valid only within this set.
    ids: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    splits: tuple[str, ...] = SPLITS  # the splits that it may be assigned to
    cropped: bool = False
    # If a fake shows several people, these identify the altered one.
    mask: "Source | None" = None
    originals: tuple["Source", ...] = ()

    @property
    def is_single_image(self) -> bool:
        return len(self.images) == 1

    @property
    def files(self) -> list[str]:
        """The paths of all files that determine which faces are extracted."""
        paths = [self.video] if self.video else [image.path for image in self.images]
        references = [self.mask, *self.originals] if self.mask else self.originals
        return paths + [reference.video or reference.images[0].path for reference in references]


def escape_filename(name: str) -> str:
    """Return `name` as valid UTF-8, with undecodable bytes escaped."""
    return name.encode(errors="backslashreplace").decode()
