"""The clips of a public dataset, stored as videos or as frame directories (DeepfakeBench, DF40)."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from faceshards.layouts.keywords import CLASS_KEYWORDS
from faceshards.layouts.tree import ScannedDirectory, SourceTree, get_stem
from faceshards.media.images import IMAGE_FORMATS
from faceshards.source import Source, escape_filename
from faceshards.store.manifest import LABEL_NAMES, SPLITS

MEDIA_DIRECTORIES = ("videos", "frames", "images")
ANNOTATION_DIRECTORIES = {"masks", "mask", "landmarks"}


class DatasetClip(NamedTuple):
    name: str  # lower case, without an extension
    source: Source

    def assign_label(self, label: int, domain: str, ids: Iterable[str], splits: tuple[str, ...] = SPLITS) -> Source:
        self.source.label, self.source.domain = label, escape_filename(domain) if label else LABEL_NAMES[label]
        self.source.ids, self.source.splits = tuple(ids), splits
        return self.source


def find_dataset_directories(
    tree: SourceTree, names: Collection[str]
) -> Iterator[tuple[ScannedDirectory, Path, tuple[str, ...]]]:
    """Yield `(directory, dataset_root, dataset_parts)` for media directories at or below one named in `names`.

    `dataset_parts` is the path relative to `dataset_root`. The named directory may be an ancestor of `tree.root`, so
    that a subset of a dataset is also recognized.
    """
    for directory in tree.directories:
        parts = directory.path.parts
        index = next((index for index in reversed(range(len(parts))) if parts[index].lower() in names), None)
        # real/ and fake/ directories below the match were created by the user, so this layout ignores them.
        if (
            index
            and (directory.videos or directory.images)
            and not any(part.lower() in CLASS_KEYWORDS for part in parts[index:])
        ):
            yield directory, Path(*parts[:index]), parts[index:]


def pop_clips(tree: SourceTree, directory: ScannedDirectory) -> Iterator[DatasetClip]:
    """Remove the media from `directory` and yield its clips, except masks and frames whose video also exists."""
    videos, images = directory.pop_videos(), directory.pop_images()
    if ANNOTATION_DIRECTORIES.intersection(part.lower() for part in directory.path.parts[-3:]):
        return
    for file in videos:
        yield DatasetClip(get_stem(file).lower(), directory.create_source(file, 0))
    if not images:
        return
    parent = (
        directory.path.parent.parent
        if directory.path.parent.name.lower() in MEDIA_DIRECTORIES
        else directory.path.parent
    )
    video = f"{directory.path.name}.mp4"
    if any(path.is_relative_to(tree.root) and path.exists() for path in (parent / video, parent / "videos" / video)):
        tree.add_note("Where both a video and its frame directory exist, the video was used.")
    else:
        cropped = _is_square(directory.path / images[0])
        if cropped:
            tree.add_note("Square frames were treated as face crops, and only resized.")
        yield DatasetClip(directory.path.name.lower(), directory.create_frames_source(images, 0, cropped=cropped))


def _is_square(path: Path) -> bool:
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            return image.width == image.height
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
