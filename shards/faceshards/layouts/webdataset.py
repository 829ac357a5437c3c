"""WebDataset tars from other tools. Only images, .cls and .json are read, so nothing is unpickled."""

import json
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from faceshards.errors import UserError
from faceshards.grouping.groups import USER_LINK_PREFIX
from faceshards.layouts.image_sequences import FRAME_NUMBER, MAX_ALBUM_IMAGES, MIN_ALBUM_COUNT
from faceshards.layouts.keywords import CLASS_KEYWORDS, SPLIT_KEYWORDS, allow_missing_splits, parse_label, parse_split
from faceshards.layouts.pairing import NAME_TOKEN, link_by_name
from faceshards.layouts.tree import IMAGE_EXTENSIONS, SourceTree
from faceshards.source import ImageRef, Source, escape_filename
from faceshards.store.manifest import FAKE, LABEL_NAMES, SPLITS, UNLABELED

MAX_METADATA_BYTES = 1 << 20


class TarSample(NamedTuple):
    name: str
    key: str
    image: ImageRef
    label: int
    domain: str
    splits: tuple[str, ...]
    video: str
    group: str


def scan_tree(tree: SourceTree) -> Iterator[Source]:
    samples = [
        sample
        for directory in tree.directories
        for file in directory.other_files
        if file.lower().endswith(".tar")
        for sample in _read_samples(tree, directory.path / file, directory.get_relative_name(file))
    ]
    has_video_keys = _has_video_keys(tree, samples)
    videos: dict[tuple[object, ...], list[TarSample]] = defaultdict(list)
    for sample in samples:
        video = sample.video or (FRAME_NUMBER.sub("", sample.key) if has_video_keys else "")
        videos[video or sample.name, sample.label, sample.domain, sample.splits, bool(video)].append(sample)
    sources = [_create_source(str(key[0]), bool(key[-1]), members) for key, members in videos.items()]
    allow_missing_splits(tree, [source for source in sources if source.label != UNLABELED])
    if not all(sample.group for sample in samples):
        link_by_name(tree, sources)
    yield from sources


def _create_source(name: str, is_video: bool, members: list[TarSample]) -> Source:
    first = members[0]
    images = sorted(
        (sample.image for sample in sorted(members, key=lambda sample: sample.key)), key=lambda image: image.frame
    )
    if len({image.frame for image in images}) < len(images):
        images = [image._replace(frame=number) for number, image in enumerate(images)]
    links = sorted({USER_LINK_PREFIX + sample.group for sample in members if sample.group})
    name = "/".join([*first.splits[: len(first.splits) == 1], first.domain, name]) if is_video else name
    return Source(name, first.label, first.domain, None, tuple(images), (), tuple(links), first.splits)


def _has_video_keys(tree: SourceTree, samples: list[TarSample]) -> bool:
    """Return whether the keys encode video and frame, as in clip7_0001, clip7_0002, clip8_0001."""
    counts_by_prefix = Counter(FRAME_NUMBER.sub("", sample.key) for sample in samples if not sample.video)
    if tree.options.image_folders or not counts_by_prefix:
        return tree.options.image_folders == "frames"
    has_video_keys = (
        len(counts_by_prefix) >= MIN_ALBUM_COUNT and 2 <= median(counts_by_prefix.values()) <= MAX_ALBUM_IMAGES
    )
    description = "frames of the video that their key begins with" if has_video_keys else "unrelated images"
    tree.add_note(f"Samples whose JSON names no video were treated as {description}; --image-folders overrides that.")
    return has_video_keys


def _read_samples(tree: SourceTree, path: Path, name: str) -> Iterator[TarSample]:
    members: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        with tarfile.open(path, "r:") as tar:
            for member in tar:
                directory, slash, file = member.name.removeprefix("./").rpartition("/")
                base, _, extension = file.partition(".")
                if not member.isreg() or not base:
                    continue
                fields = members[escape_filename(directory + slash + base)]
                if file.lower().endswith(IMAGE_EXTENSIONS) and "mask" not in extension.lower():
                    fields.setdefault("image", ImageRef(str(path), 0, member.offset_data, member.size))
                elif extension.lower() in ("cls", "json") and (content := tar.extractfile(member)):
                    fields[extension.lower()] = content.read(MAX_METADATA_BYTES)
    except (tarfile.TarError, OSError) as error:
        tree.record_skip(name, f"the tar is damaged or compressed, and was read only up to this error: {error}")
        members.pop(next(reversed(members), ""), None)
    for key, fields in members.items():
        if "image" not in fields:
            tree.record_skip(f"{name}/{key}", "the sample has no image")
            continue
        try:
            yield _parse_sample(tree, name, key, fields)
        except (ValueError, AttributeError, TypeError, RecursionError):
            tree.record_skip(f"{name}/{key}", "the sample's .json or .cls cannot be read")


def _parse_sample(tree: SourceTree, tar: str, key: str, fields: dict[str, Any]) -> TarSample:
    name = f"{tar}/{key}"
    metadata = {field.lower(): value for field, value in json.loads(fields.get("json", "{}")).items()}
    text_fields = {field: escape_filename(str(value)) for field, value in metadata.items() if value is not None}
    # Without metadata, the class and the split may come from the tar's name or the key's directory.
    tokens = NAME_TOKEN.findall(f"{tar} {key.rpartition('/')[0]}".lower())
    path_labels = {CLASS_KEYWORDS[token] for token in tokens if token in CLASS_KEYWORDS}
    label_text = text_fields.get("label") or fields.get("cls", b"").decode().strip()
    label = (
        parse_label(label_text, name) if label_text else next(iter(path_labels)) if len(path_labels) == 1 else UNLABELED
    )
    if label_text.isdecimal():
        tree.add_note("Numeric labels were read as 0 for real and 1 for fake.")
        if path_labels == {1 - label}:
            raise UserError(
                f"{name} has the label {label_text}, which here means {LABEL_NAMES[label]}; relabel the tars"
            )
    split = text_fields.get("split") or next((token for token in tokens if token in SPLIT_KEYWORDS), "")
    splits = parse_split(split, name) if label != UNLABELED else SPLITS[:1]
    domain = (text_fields.get("domain") if label == FAKE else "") or LABEL_NAMES[label]
    frame = text_fields.get("frame", "")
    image = fields["image"]._replace(frame=int(frame) if frame.isdecimal() and len(frame) < 10 else 0)
    return TarSample(
        name, key, image, label, domain, splits, text_fields.get("video", ""), text_fields.get("group", "")
    )
