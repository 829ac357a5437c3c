"""Near-duplicate detection of face images, robust to resizing and recompression."""

import cv2
import numpy as np

from faceshards.store.manifest import SIGNATURE_DTYPE

UINT64_COUNT = SIGNATURE_DTYPE.shape[1]  # per hash; a signature has one for the crop and one for the frame
# Hamming distances. Crops of unrelated faces differ in 120 +- 10 bits. Two crops of one image can differ
# in 75 when the detected box shifts, and are then matched by their frame hashes.
MAX_CROP_DISTANCE_BITS, MAX_FRAME_DISTANCE_BITS, MAX_SHIFTED_CROP_DISTANCE_BITS = 28, 16, 80
MIN_PIXEL_STD = 3  # a crop with a lower standard deviation is blank
MAX_BLANK_SIGNATURE_BITS = 16  # release 0.1.0 also hashed blank crops, which set very few bits
ROUND_COUNT = 40
NEIGHBOR_COUNT = 4


def compute_signature(crop: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Return the signs of the lowest 16 x 16 DCT coefficients of two RGB images; all zero if `crop` is blank."""
    hashes: list[np.ndarray] = []
    for pixels in (crop, frame):
        image_size = 32 * min(8, -(-max(pixels.shape) // 32))  # INTER_AREA is fast for integer factors
        gray = cv2.cvtColor(cv2.resize(pixels, (image_size, image_size)), cv2.COLOR_RGB2GRAY)
        thumbnail = cv2.resize(gray, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)
        if not hashes and thumbnail.std() < MIN_PIXEL_STD:
            return np.zeros((2, UINT64_COUNT), "<u8")
        hashes.append(np.packbits(cv2.dct(thumbnail)[:16, :16] > 0).view("<u8"))
    return np.array(hashes)


def find_near_duplicates(signatures: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Return the pairs of different `owners` with near-identical `signatures`, as sorted unique rows.

    Each round sorts by a random subset of bits and compares only neighbors, which takes O(n log n) time. Similar
    signatures are neighbors in at least one round with high probability.
    """
    is_informative = np.bitwise_count(signatures[:, 0]).sum(axis=1) > MAX_BLANK_SIGNATURE_BITS
    signatures, owners = signatures[is_informative], owners[is_informative]
    rng = np.random.default_rng(0)
    pairs = np.empty((0, 2), owners.dtype)
    key_bit_count = int(np.log2(len(owners) + 1)) + 4
    for round_index in range(ROUND_COUNT):
        hash_columns = np.ascontiguousarray(signatures[:, int(round_index % 4 == 0)].T)  # frames need fewer rounds
        key = np.zeros(len(owners), np.uint64)
        for bit in rng.choice(64 * UINT64_COUNT, key_bit_count, replace=False).tolist():
            key = key << 1 | hash_columns[bit // 64] >> bit % 64 & 1
        order = np.argsort(key, kind="stable")
        key, sorted_owners = key[order], owners[order]
        pair_batches = [pairs]
        for offset in range(1, NEIGHBOR_COUNT + 1):
            indices = np.flatnonzero(
                (key[offset:] == key[:-offset]) & (sorted_owners[offset:] != sorted_owners[:-offset])
            )
            crop_distance, frame_distance = (
                np.bitwise_count(signatures[order[indices]] ^ signatures[order[indices + offset]]).sum(axis=2).T
            )
            indices = indices[
                (crop_distance <= MAX_CROP_DISTANCE_BITS)
                | (frame_distance <= MAX_FRAME_DISTANCE_BITS) & (crop_distance <= MAX_SHIFTED_CROP_DISTANCE_BITS)
            ]
            pair_batches.append(np.sort(np.c_[sorted_owners[indices], sorted_owners[indices + offset]], axis=1))
        pairs = np.unique(np.concatenate(pair_batches), axis=0)
    return pairs
