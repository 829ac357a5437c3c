"""Recropping of external face crops to match a model's training framing."""

from collections.abc import Iterable, Iterator

import numpy as np

from faceshards.errors import UnreadableInputError
from faceshards.faces.align import Face
from faceshards.faces.crops import FaceCrop, crop_face
from faceshards.faces.framing import measure_framing, use_landmark_alignment
from faceshards.store.manifest import CropSpec

# One tool's crops stay within these bounds of their median: scale ratios, and an offset as a fraction of the size.
MIN_SCALE_RATIO, MAX_SCALE_RATIO, MAX_CENTER_OFFSET = 1 / 1.2, 1.3, 0.1


def reframe_faces(faces: Iterable[FaceCrop], crop: CropSpec, raise_if_empty: bool = True) -> Iterator[FaceCrop]:
    """Yield `faces` with the framing of `crop`, skipping those that are cropped too tightly.

    With `raise_if_empty`, raise `UnreadableInputError` if every face is skipped.
    """
    expected, yielded_count, skipped_count = crop.framing, 0, 0
    for face in faces:
        actual = measure_framing(face.landmarks[None], crop.size)
        if expected and actual:
            if actual.scale > MAX_SCALE_RATIO * expected.scale:
                skipped_count += 1
                continue
            if (
                actual.scale < MIN_SCALE_RATIO * expected.scale
                or np.hypot(actual.x - expected.x, actual.y - expected.y) > MAX_CENTER_OFFSET
            ):
                face = crop_face(
                    face.frame, Face(face.box, face.frame_landmarks, 1.0), use_landmark_alignment(crop, expected)
                )
        yielded_count += 1
        yield face
    if raise_if_empty and skipped_count and not yielded_count:
        raise UnreadableInputError(
            "the face is cropped more tightly than the model's training crops; pass the uncropped image"
        )
