"""The identities by which shard sets and models recognize groups: exact hashes, perceptual hashes and signatures."""

import numpy as np

from faceshards.grouping.duplicates import find_near_duplicates
from faceshards.grouping.perceptual_hash import has_match
from faceshards.store.extraction_results import ExtractionResults
from faceshards.store.manifest import IDENTITY_DTYPE

MAX_PERCEPTUAL_HASHES_PER_INPUT = 32


def list_identities(group: np.ndarray, ids: np.ndarray, extraction: ExtractionResults) -> np.ndarray:
    """Return the `IDENTITY_DTYPE` rows of all groups.

    `group` has one element per source, and `ids` contains the official IDs as `GROUP_KEY_DTYPE` rows.
    """
    hashes = np.r_[ids, extraction.content_hashes]
    hashes["owner"] = group[hashes["owner"]]
    hashes = np.unique(hashes)
    # Every `--frames` value includes the first and the last frame.
    signature_faces = _sample_evenly(
        np.flatnonzero(extraction.faces["signature"].any(axis=(1, 2))), extraction.source_indices, 2
    )
    hashed_faces = _sample_evenly(
        np.flatnonzero(extraction.faces["look"].any(axis=1)), extraction.source_indices, MAX_PERCEPTUAL_HASHES_PER_INPUT
    )
    perceptual_hashes = extraction.faces["look"][hashed_faces]

    identities = np.zeros(len(hashes) + len(signature_faces) + len(hashed_faces), IDENTITY_DTYPE)
    identities["group"] = np.r_[
        hashes["owner"],
        group[extraction.source_indices[signature_faces]],
        group[extraction.source_indices[hashed_faces]],
    ]
    key_rows, signature_rows, perceptual_rows = np.split(identities, [len(hashes), len(hashes) + len(signature_faces)])
    key_rows["identity"] = hashes["key"]
    signature_rows["signature"] = extraction.faces["signature"][signature_faces]
    perceptual_rows["identity"] = np.bitwise_xor.reduce(perceptual_hashes, axis=1) | 1
    perceptual_rows["signature"] = perceptual_hashes.reshape(-1, 2, 4)
    return identities


def find_shared_groups(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the indices of the groups in `queries` that also occur in `references`."""
    exact_matches = np.unique(
        queries["group"][np.isin(queries["identity"], references["identity"]) & (queries["identity"] != 0)]
    )
    queries = queries[~np.isin(queries["group"], exact_matches)]

    perceptual_rows = queries[is_perceptual_hash(queries)]
    is_matched = has_match(
        perceptual_rows["signature"].reshape(-1, 8),
        references["signature"][is_perceptual_hash(references)].reshape(-1, 8),
    )

    signature_rows, reference_signatures = (
        queries[queries["identity"] == 0],
        references["signature"][references["identity"] == 0],
    )
    owners = np.r_[signature_rows["group"], np.full(len(reference_signatures), -1)]
    pairs = find_near_duplicates(np.concatenate([signature_rows["signature"], reference_signatures]), owners)
    return np.r_[exact_matches, perceptual_rows["group"][is_matched], pairs[pairs[:, 0] == -1, 1]]


def is_perceptual_hash(identities: np.ndarray) -> np.ndarray:
    return (identities["identity"] != 0) & identities["signature"].any(axis=(1, 2))


def _sample_evenly(face_indices: np.ndarray, owners: np.ndarray, max_count: int) -> np.ndarray:
    """Select up to `max_count` of `face_indices` per owner, evenly spaced from its first to its last."""
    _, starts, counts = np.unique(owners[face_indices], return_index=True, return_counts=True)
    position, last_position = (
        np.arange(len(face_indices)) - starts.repeat(counts),
        np.maximum(1, counts - 1).repeat(counts),
    )
    return face_indices[
        position * (max_count - 1) // last_position != (position - 1) * (max_count - 1) // last_position
    ]
