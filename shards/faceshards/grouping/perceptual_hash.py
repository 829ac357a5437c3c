"""A 64-byte perceptual hash of a face, robust to cropping, resizing and horizontal flips.

The hash is computed on a small landmark-aligned patch that fits even in a tight crop. Of its eight uint64 values,
three are the signs of the lowest DCT coefficients that a flip preserves, three are those that a flip negates, and two
are color quantiles. It is stored in the field `look`.
"""

import cv2
import numpy as np

from faceshards.faces.align import compute_crop_matrix
from faceshards.faces.framing import fit_upright_template
from faceshards.grouping import neighbors

PATCH_SIZE = 32
OVERSAMPLING = 3
# The width of the patch, and the height of its center above that of the landmarks, in interocular distances.
PATCH_WIDTH, PATCH_OFFSET = 2.3, 0.2
SYMMETRIC, ANTISYMMETRIC, COLORS = slice(0, 3), slice(3, 6), slice(6, 8)
SIGN_BIT_COUNT = 192  # in each of SYMMETRIC and ANTISYMMETRIC
QUANTILE_INDICES = (np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * PATCH_SIZE**2).astype(int)
COLOR_WEIGHTS = np.repeat([1, 3, 3, 0], [5, 5, 5, 1])  # Y, Cr, Cb, and a padding byte
MEDIAN_CR_INDEX = 7  # byte index within COLORS
# Two copies of a frame differ in about 15 of the 384 bits, and the most similar of 1,000 people in 80.
# Other frames of a video can differ as much, and are then matched by their colors.
MAX_FRAME_DISTANCE_BITS, MAX_SCENE_DISTANCE_BITS, MAX_COLOR_DISTANCE = 57, 88, 52
MIN_CHROMA_LEVELS = 4  # distance from gray; the colors of a grayscale image are not discriminative


def _select_lowest_frequencies(parity: int) -> np.ndarray:
    rows, columns = np.divmod(np.arange(1, PATCH_SIZE**2), PATCH_SIZE)
    order = np.argsort(rows**2 + columns**2, kind="stable")
    return 1 + order[columns[order] % 2 == parity][:SIGN_BIT_COUNT]


FREQUENCIES = np.r_[_select_lowest_frequencies(0), _select_lowest_frequencies(1)]


def compute_perceptual_hash(pixels: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return eight uint64 values, all zero if `landmarks` contains NaN."""
    if np.isnan(landmarks).any():
        return np.zeros(8, "<u8")
    center, unit = fit_upright_template(landmarks)
    patch_center, image_size = center - PATCH_OFFSET * 1j * unit, PATCH_SIZE * OVERSAMPLING
    matrix = compute_crop_matrix(
        np.array([patch_center.real, patch_center.imag]),
        PATCH_WIDTH * float(abs(unit)),
        image_size,
        float(np.angle(unit)),
    )
    patch = cv2.warpAffine(pixels, matrix, (image_size, image_size), None, cv2.INTER_LINEAR, cv2.BORDER_REPLICATE)
    thumbnail = cv2.cvtColor(
        cv2.resize(patch, (PATCH_SIZE, PATCH_SIZE), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2YCrCb
    )
    signs = np.packbits(cv2.dct(thumbnail[..., 0].astype(np.float32)).ravel()[FREQUENCIES] > 0)
    colors = np.sort(thumbnail.reshape(-1, 3).T, kind="stable")[:, QUANTILE_INDICES]
    return np.frombuffer(signs.tobytes() + colors.tobytes() + b"\0", "<u8")


def is_same_video(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, for each pair of hashes, whether both show the same person in the same scene."""
    antisymmetric_distance = neighbors.compute_hamming_distance(first[:, ANTISYMMETRIC], second[:, ANTISYMMETRIC])
    distance = neighbors.compute_hamming_distance(first[:, SYMMETRIC], second[:, SYMMETRIC]) + np.minimum(
        antisymmetric_distance, SIGN_BIT_COUNT - antisymmetric_distance
    )
    is_match, candidates = distance <= MAX_FRAME_DISTANCE_BITS, np.flatnonzero(distance <= MAX_SCENE_DISTANCE_BITS)
    first_colors, second_colors = (hashes[candidates, COLORS].view(np.uint8).astype(int) for hashes in (first, second))
    has_color = abs(first_colors[:, MEDIAN_CR_INDEX] - 128) >= MIN_CHROMA_LEVELS
    is_match[candidates] |= has_color & (abs(first_colors - second_colors) @ COLOR_WEIGHTS <= MAX_COLOR_DISTANCE)
    return is_match


def find_matching_owners(hashes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return enough pairs of different `owners` to connect all that show one video, as sorted unique rows."""
    is_valid = hashes.any(axis=1)
    hashes, owners = hashes[is_valid], owners[is_valid]
    pair_batches = [np.empty(0, np.int64)]
    for first, second in neighbors.find_candidates_within(hashes[:, SYMMETRIC], owners):
        is_match = is_same_video(hashes.take(first, axis=0), hashes.take(second, axis=0))
        low, high = np.sort([owners[first[is_match]], owners[second[is_match]]], axis=0).astype(np.int64)
        pair_batches.append(low << 32 | high)
        if sum(map(len, pair_batches[1:])) > len(hashes):  # most rounds find the same pairs again
            pair_batches = [np.unique(np.concatenate(pair_batches))]
    return np.column_stack(np.divmod(np.unique(np.concatenate(pair_batches)), 1 << 32))


def has_match(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return, for each hash in `queries`, whether a hash in `references` shows the same video."""
    is_matched = np.zeros(len(queries), bool)
    for first, second in neighbors.find_candidates_between(queries[:, SYMMETRIC], references[:, SYMMETRIC]):
        is_matched[first] |= is_same_video(queries.take(first, axis=0), references.take(second, axis=0))
    return is_matched
