"""Detection of images whose names are equal only because the numbering restarts in each class."""

import numpy as np

from faceshards.grouping.neighbors import compute_hamming_distance
from faceshards.grouping.perceptual_hash import ANTISYMMETRIC
from faceshards.store.extraction_results import ExtractionResults

MIN_PAIR_COUNT = 30  # with fewer pairs, names are trusted without a test
MIN_Z_SCORE = 2


def find_name_collisions(
    group_keys: np.ndarray,
    extraction: ExtractionResults,
    is_ungrouped: np.ndarray,
    is_real: np.ndarray,
    domain: np.ndarray,
) -> np.ndarray:
    """Return a mask of the name-derived `group_keys` that are coincidental.

    A key is coincidental if the fakes of its domain are no more similar to the reals of the same name than to other
    reals. `is_ungrouped`, `is_real` and `domain` have one element per source.
    """
    face_indices = extraction.face_counts.cumsum() - 1  # the face of each single-image source
    is_testable = (is_ungrouped & extraction.faces["look"][face_indices].any(axis=1))[group_keys["owner"]]
    reals = np.sort(group_keys[is_testable & is_real[group_keys["owner"]]], order="key")
    fakes = np.flatnonzero(is_testable & ~is_real[group_keys["owner"]] & np.isin(group_keys["key"], reals["key"]))
    same_name_reals = reals["owner"][np.searchsorted(reals["key"], group_keys["key"][fakes])]
    is_collision = np.zeros(len(group_keys), bool)
    domains = domain[group_keys["owner"][fakes]]
    for members in (np.flatnonzero(domains == domain_index) for domain_index in np.unique(domains)):
        if len(members) < MIN_PAIR_COUNT:
            continue
        fake_faces, real_faces = (
            extraction.faces[face_indices[group_keys["owner"][fakes[members]]]],
            extraction.faces[face_indices[same_name_reals[members]]],
        )
        paired_distance, shuffled_distance = (
            _compute_distance(fake_faces, real_faces),
            _compute_distance(fake_faces, np.roll(real_faces, len(members) // 2)),
        )
        if (paired_distance < shuffled_distance).mean() <= 0.5 + MIN_Z_SCORE * 0.5 / np.sqrt(len(members)):
            is_collision[fakes[members]] = paired_distance >= shuffled_distance.min()  # keep outlier pairs
    return is_collision


def _compute_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sum the Hamming distances of the faces and of their backgrounds, which a face swap leaves unchanged."""
    sign_columns = slice(ANTISYMMETRIC.stop)
    face_distance = compute_hamming_distance(first["look"][:, sign_columns], second["look"][:, sign_columns])
    return face_distance + compute_hamming_distance(first["signature"], second["signature"]).sum(axis=1)
