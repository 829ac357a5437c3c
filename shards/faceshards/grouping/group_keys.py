"""Grouping of inputs by their IDs, names and image content."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from faceshards.grouping.duplicates import find_near_duplicates
from faceshards.grouping.groups import (
    ALBUM_LINK_PREFIX,
    GROUP_KEY_DTYPE,
    USER_LINK_PREFIX,
    find_pairs_by_key,
    label_components,
)
from faceshards.grouping.name_collisions import find_name_collisions
from faceshards.grouping.perceptual_hash import find_matching_owners
from faceshards.grouping.scenes import SceneMatcher, are_likely_frames
from faceshards.grouping.splits import encode_split_mask
from faceshards.hashing import hash_text
from faceshards.source import Source
from faceshards.store.extraction_results import ExtractionResults
from faceshards.store.manifest import REAL


@dataclass(frozen=True)
class SourceGrouping:
    group: np.ndarray  # per source
    ids: np.ndarray  # the official IDs, as GROUP_KEY_DTYPE
    duplicate_pairs: np.ndarray  # pairs of sources linked only by their content
    notes: list[str]


def find_groups(
    sources: Sequence[Source], extraction: ExtractionResults, domain: np.ndarray, image_folders: str | None
) -> SourceGrouping:
    source_count = len(sources)
    ids = _hash_group_keys(sources, lambda source: source.ids)
    explicit_pairs = np.r_[
        find_pairs_by_key(ids),
        find_pairs_by_key(_hash_group_keys(sources, lambda source: filter(_is_explicit_link, source.links))),
    ]
    is_ungrouped = np.array([_is_ungrouped_image(source) for source in sources]) & (extraction.face_counts > 0)
    name_pairs, notes = _find_name_pairs(sources, extraction, is_ungrouped, domain)
    duplicate_pairs = np.r_[
        find_pairs_by_key(extraction.content_hashes),
        find_near_duplicates(extraction.faces["signature"], extraction.source_indices),
        find_matching_owners(extraction.faces["look"], extraction.source_indices),
    ]
    scene_pairs = np.empty((0, 2), int)
    if (
        image_folders != "stills"
        and is_ungrouped.any()
        and (image_folders or are_likely_frames(is_ungrouped, duplicate_pairs, domain))
    ):
        matcher = SceneMatcher(sources, extraction, is_ungrouped)
        name_pairs = name_pairs[~matcher.are_different_scenes(name_pairs)]  # frame numbering may restart in each class
        scene_pairs = _filter_pairs_by_split(
            matcher.find_scene_pairs(label_components(source_count, explicit_pairs, name_pairs, duplicate_pairs)),
            sources,
        )
        notes.append(
            f"The {is_ungrouped.sum():,} images seem to be frames of videos that their names do not identify. "
            "Images with similar faces or colors were grouped, which can merge two videos or miss a frame; "
            "for exact groups, put each video's frames in a directory, or list them in a CSV with a video column."
        )
    group_by_name = label_components(source_count, explicit_pairs, name_pairs)
    duplicate_pairs = np.unique(
        np.sort(duplicate_pairs[group_by_name[duplicate_pairs[:, 0]] != group_by_name[duplicate_pairs[:, 1]]]), axis=0
    )
    return SourceGrouping(
        label_components(source_count, explicit_pairs, name_pairs, duplicate_pairs, scene_pairs),
        ids,
        duplicate_pairs,
        notes,
    )


def _find_name_pairs(
    sources: Sequence[Source], extraction: ExtractionResults, is_ungrouped: np.ndarray, domain: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    group_keys = _hash_group_keys(
        sources, lambda source: (link for link in source.links if not _is_explicit_link(link))
    )
    is_real = np.array([source.label == REAL for source in sources])
    is_collision = find_name_collisions(group_keys, extraction, is_ungrouped, is_real, domain)
    note = (
        f"{is_collision.sum():,} fakes were not paired with the real of the same name, "
        "because they are no more similar to it than to other reals."
    )
    return find_pairs_by_key(group_keys[~is_collision]), [note] if is_collision.any() else []


def _hash_group_keys(sources: Sequence[Source], get_keys: Callable[[Source], Iterable[str]]) -> np.ndarray:
    return np.fromiter(
        ((hash_text(key), index) for index, source in enumerate(sources) for key in get_keys(source)), GROUP_KEY_DTYPE
    )


def _is_explicit_link(link: str) -> bool:
    return link.startswith((USER_LINK_PREFIX, ALBUM_LINK_PREFIX))


def _is_ungrouped_image(source: Source) -> bool:
    """Return whether `source` is a single image with neither an official ID nor a user-specified group."""
    return (
        source.is_single_image
        and not source.ids
        and not any(link.startswith(USER_LINK_PREFIX) for link in source.links)
    )


def _filter_pairs_by_split(pairs: np.ndarray, sources: Sequence[Source]) -> np.ndarray:
    """Keep the `pairs` with a common allowed split: color similarity alone does not justify dropping an input."""
    split_masks = np.array([encode_split_mask(source.splits) for source in sources])
    return pairs[split_masks[pairs[:, 0]] & split_masks[pairs[:, 1]] != 0]
