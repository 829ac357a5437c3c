"""The masks and likely originals of each fake, which identify the altered face among several."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from faceshards.layouts.tree import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, SourceTree, get_stem
from faceshards.source import Source
from faceshards.store.manifest import FAKE, REAL

MASK_DIRECTORIES = ("masks", "mask")
MAX_MASK_SEARCH_DEPTH = 3  # ancestors of a fake that are searched for masks: <method>/c23/videos/<fake>
MAX_ORIGINALS = 6

MasksByName = dict[str, Source]


def attach_masks_and_originals(tree: SourceTree, sources: Sequence[Source]) -> list[Source]:
    """Set `mask` and `originals` on each fake, and return `sources` without those that are masks."""
    if tree.options.cropped:
        return list(sources)
    fakes = [source for source in sources if source.label == FAKE and not source.cropped]
    _attach_originals(fakes, [source for source in sources if source.label == REAL])
    find_masks = cache(lambda directory: _find_masks(tree, directory))
    find_nearby_masks = cache(
        lambda directory: [masks for parent in _list_mask_parents(Path(directory)) if (masks := find_masks(parent))]
    )
    for fake in fakes:
        directory, _, name = _get_input_path(fake).rpartition("/")
        candidates = (masks.get(_get_mask_key(name)) for masks in find_nearby_masks(directory))
        fake.mask = next((mask for mask in candidates if mask and mask.is_single_image == fake.is_single_image), None)
    mask_paths = {_get_input_path(fake.mask) for fake in fakes if fake.mask}
    inputs = [source for source in sources if _get_input_path(source) not in mask_paths]
    if mask_paths:
        tree.add_note(
            f"Masks are not stored, and only identify which face of a fake was altered: {len(mask_paths):,} were found."
        )
    return inputs


def _list_mask_parents(directory: Path) -> list[Path]:
    """Return the possible parents of the mask directory for the fakes in `directory`, nearest first."""
    parents = [directory, *directory.parents][:MAX_MASK_SEARCH_DEPTH]
    return [] if any(parent.name.lower() in MASK_DIRECTORIES for parent in parents) else parents


def _attach_originals(fakes: Sequence[Source], reals: Sequence[Source]) -> None:
    reals_by_key: dict[str, list[Source]] = defaultdict(list)
    for real in reals:
        for key in (*real.ids, *real.links):
            reals_by_key[key].append(real)
    for fake in fakes:
        linked_reals = {
            real.name: real for key in (*fake.ids, *fake.links) for real in reals_by_key.get(key, [])[:MAX_ORIGINALS]
        }
        originals = tuple(real for real in linked_reals.values() if real.is_single_image == fake.is_single_image)
        fake.originals = originals[:MAX_ORIGINALS]


def _find_masks(tree: SourceTree, parent: Path) -> MasksByName:
    masks: MasksByName = {}
    for mask_root in (parent / name for name in MASK_DIRECTORIES if (parent / name).is_dir()):
        for directory in tree.walk_subtree(mask_root):
            if len(directory.images) > 1:
                masks[_get_mask_key(directory.path.name)] = directory.create_frames_source(directory.images, FAKE)
            if directory.path == mask_root or directory.videos:
                masks |= {
                    _get_mask_key(file): directory.create_source(file, FAKE)
                    for file in directory.videos or directory.images
                }
    return masks


def _get_input_path(source: Source) -> str:
    """Return the path of the media file, or of the frame directory."""
    path = source.video or source.images[0].path
    return path if source.video or source.is_single_image else path.rpartition("/")[0]


def _get_mask_key(file: str) -> str:
    name = file.lower()
    return (get_stem(name) if name.endswith(VIDEO_EXTENSIONS + IMAGE_EXTENSIONS) else name).removesuffix("_mask")
