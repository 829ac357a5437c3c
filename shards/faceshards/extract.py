"""Face extraction for one source."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from faceshards.errors import UnreadableInputError, get_skip_reason
from faceshards.faces.crops import FaceCrop
from faceshards.faces.detect import FaceDetector
from faceshards.faces.subject import select_subject_faces
from faceshards.grouping.duplicates import compute_signature
from faceshards.grouping.perceptual_hash import compute_perceptual_hash
from faceshards.hashing import hash_bytes, hash_file
from faceshards.media.images import MAX_IMAGE_BYTES, Frame, decode_image
from faceshards.media.video import read_video, select_evenly_spaced
from faceshards.options import ShardOptions
from faceshards.source import Source, escape_filename
from faceshards.store.extraction_log import FACE_DTYPE, ExtractionLogEntry
from faceshards.store.manifest import CropSpec


def extract_faces(
    source: Source, source_fingerprint: int, options: ShardOptions, detector: FaceDetector, thread_count: int = 1
) -> tuple[ExtractionLogEntry, bytes]:
    entry = ExtractionLogEntry(stamp=source_fingerprint)
    image_hashes: dict[int, int] = {}
    frames = _read_frames(source, options.frames, thread_count, entry, image_hashes)
    crop = CropSpec(size=options.size, margin=options.margin)
    try:
        subject_faces = select_subject_faces(
            source, frames, detector, crop, options.cropped or source.cropped, _serialize_face, entry.notices
        )
        if not subject_faces:
            raise UnreadableInputError("no face found" if entry.codec else "no frame can be decoded")
    except (UnreadableInputError, OSError) as error:
        return ExtractionLogEntry(stamp=source_fingerprint, problems=[("", get_skip_reason(error))]), b""
    rows, jpegs, extents = zip(*subject_faces, strict=True)
    faces = np.array(list(rows), FACE_DTYPE)
    # Hashes of blank frames, or of title frames between faces, would group unrelated videos.
    faces["look"][~faces["signature"].any(axis=(1, 2))] = 0
    if faces["look"].any():
        faces["signature"][~faces["look"].any(axis=1)] = 0
    hashed_frames = faces["frame"][faces["signature"].any(axis=(1, 2))].tolist()
    frame_hashes = [image_hashes[frame] for frame in hashed_frames if frame in image_hashes]
    entry.contents = (entry.contents if hashed_frames else []) + frame_hashes
    entry.count, entry.face_size = len(rows), float(np.median(extents))
    return entry, b"".join([faces.tobytes(), *jpegs])


def _serialize_face(face: FaceCrop) -> tuple[tuple, bytes, float]:
    """Return the `FACE_DTYPE` row of `face`, its JPEG, and its extent in frame pixels."""
    # Compute the signature from the stored bytes, which also verifies that each JPEG decodes.
    decoded = cv2.imdecode(np.frombuffer(face.jpeg, np.uint8), cv2.IMREAD_COLOR)
    assert decoded is not None
    signature = compute_signature(cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB), face.frame.pixels)
    perceptual_hash = compute_perceptual_hash(face.frame.pixels, face.frame_landmarks)
    row = len(face.jpeg), face.frame.number, face.landmarks, signature, perceptual_hash
    return row, face.jpeg, max(face.box[2:] - face.box[:2])


def _read_frames(
    source: Source, frame_count: int | None, thread_count: int, entry: ExtractionLogEntry, image_hashes: dict[int, int]
) -> Iterator[Frame]:
    """Yield the frames of `source`, recording their metadata in `entry` and each image's hash in `image_hashes`."""
    if source.video:
        entry.contents.append(hash_file(source.video))
        frames = read_video(source.video, frame_count, thread_count, entry.notices)
    else:
        frames = _read_images(source, frame_count, entry, image_hashes)
    for frame in frames:
        entry.height, entry.width = frame.pixels.shape[:2]
        entry.codec, entry.jpeg_quality = frame.codec, frame.jpeg_quality
        yield frame


def _read_images(
    source: Source, frame_count: int | None, entry: ExtractionLogEntry, image_hashes: dict[int, int]
) -> Iterator[Frame]:
    for index in select_evenly_spaced(len(source.images), frame_count):
        image = source.images[index]
        try:
            data = image.read_bytes(MAX_IMAGE_BYTES)
            frame = decode_image(data, image.frame)
        except (UnreadableInputError, OSError) as error:
            if source.is_single_image:
                raise
            member = f"frame {image.frame}" if image.offset else _get_printable_name(image.path)
            entry.problems.append((member, get_skip_reason(error)))
            continue
        image_hashes[frame.number] = hash_bytes(data)
        yield frame


def _get_printable_name(path: str) -> str:
    return escape_filename(Path(path).name)
