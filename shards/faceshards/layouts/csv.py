"""A user's CSV file: a row per input, with `path` and any of `label`, `domain`, `video`, `group` and `split`."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from faceshards.errors import UserError
from faceshards.grouping.groups import USER_LINK_PREFIX
from faceshards.layouts.image_sequences import infer_sources
from faceshards.layouts.keywords import CLASS_KEYWORDS, allow_missing_splits, parse_label, parse_split
from faceshards.layouts.labelfiles import read_table
from faceshards.layouts.pairing import link_by_name
from faceshards.layouts.runs import ImageSequence, split_by_name
from faceshards.layouts.tree import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, ScannedDirectory, SourceTree
from faceshards.source import Source
from faceshards.store.manifest import FAKE, LABEL_NAMES, REAL, UNLABELED

TABLE_EXTENSIONS = (".csv", ".tsv", ".txt")
# The first matching column of each tuple is used. Text labels precede numeric ones: some datasets use 1 for real.
PATH_COLUMNS = ("path", "filepath", "file", "filename", "imagepath", "image", "videopath", "video")
VIDEO_COLUMNS = ("video", "videoid", "videoname", "videopath", "clip", "clipid")  # unless that column is the path
LABEL_COLUMNS = ("labelstr", "labelname", "label", "class", "isfake")
DOMAIN_COLUMNS = ("domain", "method", "generator")
GROUP_COLUMNS = ("group", "groupid")
SPLIT_COLUMNS = ("split", "set", "subset")


class RowMetadata(NamedTuple):
    label: int
    domain: str
    video: str
    group: str
    splits: tuple[str, ...]


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    tables = [
        file
        for file in tree.directories[0].other_files
        if file.lower().endswith(TABLE_EXTENSIONS if tree.source_file else ".csv")
    ]
    if len(tables) != 1:
        return
    table = tree.root / tables[0]
    try:
        rows = [(f"{table}, line {line}", row) for line, row in read_table(table, PATH_COLUMNS)]
        if not rows:
            raise UserError(f"{table} has no rows below its header; add one row per input")
        sources = list(create_sources_from_rows(tree, table.name, rows))
    except UserError as error:
        raise error if tree.source_file else UserError(f"{error} (--layout unlabeled ignores the file)") from None
    if not tree.source_file:
        tree.add_note(f"Only the inputs that {tables[0]} lists were used.")
    yield from sources


def create_sources_from_rows(
    tree: SourceTree, table_name: str, located_rows: Iterable[tuple[str, dict[str, str]]]
) -> Iterator[Source]:
    """Yield the sources that `located_rows` describe.

    Each item is `(location, row)`: the position of the row in `table_name`, for messages, and its values by column.
    """
    rows = _parse_rows(tree, table_name, located_rows)
    buckets: dict[RowMetadata, dict[Path, ScannedDirectory]] = defaultdict(dict)
    sources = []
    for path, metadata in sorted(rows.items()):
        if path.is_dir():
            directory = tree.scan_directory(path)
            if directory.images:
                sources.append(
                    _apply_metadata(directory.create_frames_source(directory.images, metadata.label), metadata)
                )
            else:
                tree.record_skip(
                    directory.get_relative_name(), "a listed directory must contain the frames of one video"
                )
            continue
        directory = buckets[metadata].setdefault(
            path.parent, ScannedDirectory(path.parent, tree.get_relative_parts(path.parent))
        )
        if not path.is_file():
            tree.record_skip(
                directory.get_relative_name(path.name),
                f"listed in {table_name} but not found; paths are relative to its directory",
            )
        elif path.name.lower().endswith(VIDEO_EXTENSIONS + IMAGE_EXTENSIONS):
            (directory.videos if path.name.lower().endswith(VIDEO_EXTENSIONS) else directory.images).append(path.name)
        else:
            tree.record_skip(directory.get_relative_name(path.name), "not a supported video or image type")
    used_names: set[str] = set()
    for metadata, directories in buckets.items():
        sources += (
            _apply_metadata(source, metadata)
            for source in _create_sources(tree, list(directories.values()), metadata, used_names)
        )
    for directory in tree.directories:  # discard the files that no row lists
        directory.pop_videos(), directory.pop_images()
    allow_missing_splits(tree, [source for source in sources if source.label != UNLABELED])
    if not all(metadata.group for metadata in rows.values()):
        link_by_name(tree, sources)
    yield from sources


def _create_sources(
    tree: SourceTree, directories: list[ScannedDirectory], metadata: RowMetadata, used_names: set[str]
) -> list[Source]:
    """Create the sources of rows with equal `metadata`, adding the names of frame-based videos to `used_names`."""
    image_mode = tree.options.image_folders
    is_video = (bool(metadata.video) and image_mode != "stills") or (bool(metadata.group) and image_mode == "frames")
    if is_video and sum(len(directory.images) for directory in directories) > 1:
        videos = [
            directory.create_source(file, metadata.label) for directory in directories for file in directory.videos
        ]
        return videos + list(_create_frame_sources(directories, metadata, used_names))
    if metadata.video or metadata.group:
        return [
            directory.create_source(file, metadata.label)
            for directory in directories
            for file in directory.videos + directory.images
        ]
    depth = len(Path(os.path.commonpath([Path(*directory.parts) for directory in directories])).parts)
    return [source for source, _ in infer_sources(tree, directories, depth, metadata.label)]


def _create_frame_sources(
    directories: list[ScannedDirectory], metadata: RowMetadata, used_names: set[str]
) -> Iterator[Source]:
    """Yield one source for the frames of `metadata.video`, or one per image sequence of `metadata.group`."""
    if metadata.video:
        images = [
            image
            for directory in directories
            for image in directory.create_frames_source(directory.images, metadata.label).images
        ]
        if len({image.frame for image in images}) < len(images):
            images = [image._replace(frame=number) for number, image in enumerate(images)]
        videos = [(metadata.video, tuple(sorted(images, key=lambda image: image.frame)))]
    else:
        sequences = [
            sequence
            for directory in directories
            if directory.images
            for sequence in split_by_name(directory, directory.images, True)
            or [ImageSequence(directory, "", directory.images)]
        ]
        videos = [
            (sequence.directory.get_relative_name(sequence.name or metadata.group), sequence.list_frames())
            for sequence in sequences
        ]
    for video, frames in videos:
        name = f"{metadata.domain}/{video}"
        if name in used_names:
            name = f"{len(used_names)}/{name}"
        used_names.add(name)
        yield Source(name, metadata.label, metadata.domain, images=frames)


def _apply_metadata(source: Source, metadata: RowMetadata) -> Source:
    source.domain, source.splits = metadata.domain, metadata.splits
    source.links += (USER_LINK_PREFIX + metadata.group,) if metadata.group else ()
    source.links += (f"{USER_LINK_PREFIX}of the video\0{metadata.video}",) if metadata.video else ()
    return source


def _parse_rows(
    tree: SourceTree, table_name: str, located_rows: Iterable[tuple[str, dict[str, str]]]
) -> dict[Path, RowMetadata]:
    rows: dict[Path, RowMetadata] = {}
    domains: dict[str, str] = {}
    for location, row in located_rows:
        name, label_text, domain, group, split = (
            next((row[column] for column in columns if column in row), "")
            for columns in (PATH_COLUMNS, LABEL_COLUMNS, DOMAIN_COLUMNS, GROUP_COLUMNS, SPLIT_COLUMNS)
        )
        path_column = next(column for column in PATH_COLUMNS if column in row)
        video = next((row[column] for column in VIDEO_COLUMNS if column in row and column != path_column), "")
        if not name:
            raise UserError(f"{location}, has no path; fill it in or remove the row")
        if row.keys().isdisjoint(LABEL_COLUMNS):
            tree.add_note(f"{table_name} has no column named label, so this is an unlabeled pool.")
        path = _resolve_path(tree.root, name)
        label = parse_label(label_text, location) if label_text else UNLABELED
        if label != UNLABELED and label_text.lower() not in CLASS_KEYWORDS:
            tree.add_note("Numeric labels were read as 0 for real and 1 for fake.")
            path_labels = {CLASS_KEYWORDS.get(part.lower()) for part in tree.get_relative_parts(path.parent)}
            if path_labels & {REAL, FAKE} == {1 - label}:
                raise UserError(
                    f"{location}, gives {name} the label {label_text}, which here means {LABEL_NAMES[label]}; "
                    "write the labels as real and fake"
                )
        domain = domains.setdefault(domain.casefold(), domain) if label == FAKE else ""
        if domain.casefold() == "real":
            raise UserError(f"{location}, has a fake in the domain real; check its label, or rename the domain")
        splits = ("train",) if label == UNLABELED and not split else parse_split(split, location)
        metadata = RowMetadata(label, domain or LABEL_NAMES[label], video, group.casefold(), splits)
        if rows.setdefault(path, metadata) != metadata:
            raise UserError(f"{location}, lists {name} again with different values; remove one of the rows")
    return rows


def _resolve_path(directory: Path, name: str) -> Path:
    """Resolve `name` against `directory`, accepting Windows backslashes and macOS Unicode normalization."""
    spellings = [name, normalize("NFC", name), normalize("NFD", name)]
    paths = [Path(os.path.normpath(directory / text.replace("\\", "/"))) for text in dict.fromkeys(spellings)]
    return next(filter(os.path.exists, paths), paths[0])
