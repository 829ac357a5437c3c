"""Tracking of all faces in a video."""

from collections.abc import Sequence

from faceshards.faces.align import Face
from faceshards.faces.detect import HIGH_CONFIDENCE, SEARCH_SIZES, FaceDetector, estimate_quarter_turns
from faceshards.faces.identity_matching import MAX_IDENTITIES, compute_descriptor
from faceshards.faces.track import SAME_FACE_IOU, FaceTracker, compute_iou
from faceshards.media.images import Frame


class MultiFaceTracker:
    """Tracks all faces. Detection stops at the scale of the large faces unless `include_small_faces` is set."""

    def __init__(self, detector: FaceDetector, search_sizes: Sequence[int], include_small_faces: bool) -> None:
        self._tracker, self._include_small_faces = FaceTracker(detector, search_sizes), include_small_faces

    def track_faces(self, frame: Frame) -> dict[int, Face]:
        tracker = self._tracker
        faces = dict([primary]) if (primary := tracker.track_face(frame)) else {}
        for person_id, identity in list(tracker.matcher.identities.items()):
            if person_id not in faces:
                self._add_face(frame, identity.face, person_id, faces)
        if tracker.frames_since_detection == 0:
            detections = [other.face for other in tracker.secondary_faces]
            if self._include_small_faces and primary:
                detections += tracker.detector.detect_faces(
                    frame.pixels, SEARCH_SIZES[2:3], estimate_quarter_turns(primary[1])
                )
            for face in detections[:MAX_IDENTITIES]:
                if face.confidence >= HIGH_CONFIDENCE:
                    self._add_face(frame, face, None, faces)
        return faces

    def _add_face(self, frame: Frame, initial_face: Face, expected_id: int | None, faces: dict[int, Face]) -> None:
        """Refine `initial_face`, and add the result to `faces` unless it overlaps a face that is already there."""
        face, matcher = self._tracker.refine_until_stable(frame.pixels, initial_face), self._tracker.matcher
        if face and all(compute_iou(face.box, other.box) < SAME_FACE_IOU for other in faces.values()):
            descriptor = compute_descriptor(frame.pixels, face)
            matched_id = matcher.match_identity(descriptor, expected_id, faces)
            faces[matcher.record_observation(matched_id, face, descriptor, frame.time)] = face
