"""Conversion of differently framed shard sets to one framing, by cropping the wider ones to a window."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from faceshards.faces.framing import use_landmark_alignment
from faceshards.shardset import ShardSet
from faceshards.store.manifest import BOX_ALIGNMENT, CropSpec, Framing
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.selection.samples import FULL_WINDOW, Samples, Window

# Fractions of the crop size. Two sets with different people and the same cropping differ by about half of these.
NEGLIGIBLE_OFFSET_FRACTION = 0.03
MAX_MISSING_FRACTION = 0.06
MAX_SHIFT_FRACTION = 0.15
"""For scoring only. Augmentation shifts a face about as far, and two tools' tight crops can differ by as much."""


def compute_common_crop(sets: Collection[ShardSet]) -> CropSpec:
    """Return the widest framing that the crops of all `sets` contain."""
    crops = [shards.crop for shards in sets]
    if all(crop.alignment == BOX_ALIGNMENT for crop in crops):
        return min(crops, key=lambda crop: crop.margin)
    framings = [crop.framing for crop in crops if crop.framing]
    if not framings:
        return crops[0]
    if locations_without_framing := [shards.location for shards in sets if not shards.crop.framing]:
        raise _create_no_landmarks_error(locations_without_framing[0])
    tightest = crops[int(np.argmax([framing.scale for framing in framings]))]
    if all(_fit_window(crop, tightest) for crop in crops):
        return tightest
    # The extent from the face center that all crops cover in each direction, in interocular distances.
    extents = np.min(
        [np.array([framing.x, framing.y, 1 - framing.x, 1 - framing.y]) / framing.scale for framing in framings], axis=0
    )
    window_size = (extents[:2] + extents[2:]).min()
    x, y = 0.5 + (extents[:2] - extents[2:]) / (2 * window_size)
    return use_landmark_alignment(tightest, Framing(scale=1 / window_size, x=x, y=y))


def apply_framing(samples: Samples, crop: CropSpec, max_missing_fraction: float = MAX_MISSING_FRACTION) -> Samples:
    return replace(
        samples,
        windows=np.array([compute_window(shards, crop, max_missing_fraction) for shards in samples.sets], float),
    )


def compute_window(shards: ShardSet, crop: CropSpec, max_missing_fraction: float = MAX_MISSING_FRACTION) -> Window:
    """Return the window of the crops in `shards` that frames the faces as `crop` does."""
    stored_crop = shards.crop
    if not are_box_aligned(stored_crop, crop):
        if not crop.framing and (crop.alignment == BOX_ALIGNMENT or not stored_crop.framing):
            return FULL_WINDOW  # not comparable: a model of release 0.1.0, or neither has landmarks
        if not crop.framing or not stored_crop.framing:
            raise _create_no_landmarks_error("the model's training set" if stored_crop.framing else shards.location)
    if window := _fit_window(stored_crop, crop, max_missing_fraction):
        return window
    raise UserError(
        f"the faces in {shards.location} are cropped more tightly than the model's training faces; "
        f"shard its videos with --margin {crop.margin:g} or more, or train with data.framed_like={shards.location}"
    )


def are_box_aligned(first: CropSpec, second: CropSpec) -> bool:
    """Return whether both are squares around the detector's box, so that their margins determine the framing."""
    return first.alignment == second.alignment == BOX_ALIGNMENT


def is_framing_shifted(shards: ShardSet, crop: CropSpec) -> bool:
    """Return whether `shards` can be scored in the framing of `crop` only with its faces slightly shifted."""
    return bool(shards.crop.framing and crop.framing) and _fit_window(shards.crop, crop) is None


def _fit_window(
    stored_crop: CropSpec, target_crop: CropSpec, max_missing_fraction: float = MAX_MISSING_FRACTION
) -> Window | None:
    if are_box_aligned(stored_crop, target_crop):
        window_size = target_crop.margin / stored_crop.margin
        corner, tolerance = np.full(2, (1 - window_size) / 2), 0.0
    else:
        assert stored_crop.framing and target_crop.framing
        window_size, tolerance = stored_crop.framing.scale / target_crop.framing.scale, NEGLIGIBLE_OFFSET_FRACTION
        corner = np.array(
            [
                stored_crop.framing.x - window_size * target_crop.framing.x,
                stored_crop.framing.y - window_size * target_crop.framing.y,
            ]
        )
    borders = np.r_[corner, 1 - corner - window_size]
    if borders.min() < -max_missing_fraction or window_size > 1 + 2 * MAX_MISSING_FRACTION:
        return None
    if abs(borders).max() <= tolerance or window_size >= 1:
        return FULL_WINDOW
    left, top = corner.clip(0, 1 - window_size).tolist()
    return left, top, left + window_size, top + window_size


def _create_no_landmarks_error(set_name: str) -> UserError:
    return UserError(
        f"almost no face in {set_name} has landmarks, so its framing cannot be matched with another set's; "
        "shard it again from uncropped images, without --cropped"
    )
