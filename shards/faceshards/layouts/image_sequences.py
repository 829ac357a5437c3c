"""Media without an official layout: distinguishing video frames from unrelated images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from faceshards.grouping.groups import ALBUM_LINK_PREFIX
from faceshards.layouts.runs import ImageSequence, are_video_frames, is_one_scene, split_by_name
from faceshards.layouts.tree import ScannedDirectory, SourceTree
from faceshards.source import Source
from faceshards.store.manifest import LABEL_NAMES

FRAME_NUMBER = re.compile(r"[\W_]*(frame|img|f)?[\W_]*\d+$", re.IGNORECASE)
MIN_ALBUM_COUNT, MAX_ALBUM_IMAGES = 10, 200


def infer_sources(
    tree: SourceTree, directories: Sequence[ScannedDirectory], depth: int, label: int
) -> Iterator[tuple[Source, tuple[str, ...]]]:
    """Yield each input below a directory at `depth`, with the path components between the two."""
    siblings: dict[tuple[str, ...], list[ImageSequence]] = defaultdict(list)
    has_many_directories = sum(bool(directory.images) for directory in directories) >= MIN_ALBUM_COUNT
    for directory in directories:
        for file in directory.pop_videos():
            yield directory.create_source(file, label), directory.parts[depth:]
        for sequence in _pop_sequences(tree, directory, has_many_directories):
            siblings[directory.parts if sequence.name else directory.parts[:-1]].append(sequence)
    for sequences in siblings.values():
        yield from _classify_sequences(tree, sequences, depth, label)


def _pop_sequences(tree: SourceTree, directory: ScannedDirectory, has_many_directories: bool) -> list[ImageSequence]:
    """Remove the images from `directory` as one sequence, or as several for names like a_001, a_002, b_001."""
    files = directory.pop_images()
    if not files:
        return []
    single_sequence = [ImageSequence(directory, "", files)]
    if has_many_directories and len(files) <= MAX_ALBUM_IMAGES:
        return single_sequence
    return split_by_name(directory, files, compare_images=tree.options.image_folders != "stills") or single_sequence


def _classify_sequences(
    tree: SourceTree, sequences: list[ImageSequence], depth: int, label: int
) -> Iterator[tuple[Source, tuple[str, ...]]]:
    first, image_mode = sequences[0], tree.options.image_folders
    parent_name = (
        "/".join(first.directory.parts if first.name else first.directory.parts[:-1]) or "the source directory"
    )
    is_class_directory = not first.name and len(first.directory.parts) == depth  # directly in the class directory
    if is_class_directory:  # separating several videos needs every image, so `SceneMatcher` does it after extraction
        are_frames = image_mode == "frames" and is_one_scene(first)
    elif image_mode:
        are_frames = image_mode == "frames"
    else:
        are_frames = are_video_frames(sequences)
    # Many short sequences indicate people or scenes rather than generators, so each must remain one group.
    are_albums = (
        not image_mode
        and len(sequences) >= MIN_ALBUM_COUNT
        and median(len(sequence.files) for sequence in sequences) <= MAX_ALBUM_IMAGES
    )
    if not is_class_directory and not image_mode:
        image_count = sum(len(sequence.files) for sequence in sequences)
        description = (
            "frames of videos" if are_frames else "stills, grouped by directory or name" if are_albums else "stills"
        )
        tree.add_note(
            f"The {image_count:,} images under {parent_name} were treated as {description}; "
            "--image-folders overrides that."
        )
    for sequence in sequences:
        directory = sequence.directory
        intermediate_parts = (
            directory.parts[depth:] if sequence.name or not (are_frames or are_albums) else directory.parts[depth:-1]
        )
        album_links = (ALBUM_LINK_PREFIX + directory.get_relative_name(sequence.video or sequence.name),)
        if are_frames:
            links = album_links if sequence.video else ()
            name = directory.get_relative_name(sequence.name)
            yield Source(name, label, LABEL_NAMES[label], None, sequence.list_frames(), links=links), intermediate_parts
        else:
            yield from (
                (directory.create_source(file, label, links=album_links if are_albums else ()), intermediate_parts)
                for file in sequence.files
            )
