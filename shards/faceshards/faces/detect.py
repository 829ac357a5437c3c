"""MTCNN face detection: a full-frame search, and a much cheaper refinement of a known box."""

from collections.abc import Sequence

import numpy as np
import torch

from faceshards.faces.align import Face, extract_square, resize_image
from faceshards.faces.framing import fit_upright_template
from faceshards.faces.mtcnn import VerifiedMtcnn

# Frames are resized so that their short edge has each of these sizes in turn, until a face is detected.
# MTCNN detects faces of at least 20 px, so the first size covers faces that span a fifth of the frame.
SEARCH_SIZES = (100, 240, 540, 1080)
MAX_SEARCH_PIXELS = 1080 * 2560
MIN_FACE_PIXELS = 20
HIGH_CONFIDENCE = 0.95
# MTCNN also detects rotated faces, but with much lower confidence than upright ones.
LIKELY_UPRIGHT_CONFIDENCE, CERTAIN_UPRIGHT_CONFIDENCE = 0.99, 0.999
ONET_INPUT_SIZE = 48


class FaceDetector:
    def __init__(self, device: str | torch.device | None = None) -> None:
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        with torch.random.fork_rng(devices=[]):  # weight initialization must not advance the caller's RNG
            self.mtcnn = VerifiedMtcnn(MIN_FACE_PIXELS, self.device)

    def detect_faces(
        self, pixels: np.ndarray, search_sizes: Sequence[int] = SEARCH_SIZES, turns: int = 0
    ) -> list[Face]:
        """Detect faces after `turns` counterclockwise quarter turns. Sort by high confidence first, then by size."""
        height, width = pixels.shape[:2]
        max_scale = min(1.0, (MAX_SEARCH_PIXELS / (height * width)) ** 0.5)
        faces: list[Face] = []
        for scale in sorted({min(max_scale, size / min(height, width)) for size in search_sizes}):
            faces = self._detect_at_scale(pixels, scale, turns) or faces
            if any(face.confidence >= HIGH_CONFIDENCE for face in faces):
                break
        return sorted(faces, key=lambda face: (face.confidence < HIGH_CONFIDENCE, -face.extent))

    def is_rotated(self, pixels: np.ndarray, face: Face, turns: int) -> bool:
        """Return whether `face`, detected at `turns`, has a higher confidence at another rotation."""
        if face.confidence >= CERTAIN_UPRIGHT_CONFIDENCE:
            return False
        confidences = [self.refine_face(pixels, face.center, face.extent, other).confidence for other in range(4)]
        return max(range(4), key=confidences.__getitem__) != turns

    def detect_rotated_faces(
        self, pixels: np.ndarray, faces: list[Face], search_sizes: Sequence[int], turns: int
    ) -> list[Face]:
        """Return the faces at another rotation if they are more confident than `faces`, detected at `turns`."""
        if np.ptp(pixels[::8, ::8]) <= 8:  # blank
            return faces
        best_faces = max(
            (self.detect_faces(pixels, search_sizes, other_turns) for other_turns in range(4) if other_turns != turns),
            key=_get_max_confidence,
        )
        # Three more searches add false positives, so require a clearly higher confidence.
        max_uncertainty = min(1 - LIKELY_UPRIGHT_CONFIDENCE, (1 - _get_max_confidence(faces)) / 4)
        return best_faces if 1 - _get_max_confidence(best_faces) < max_uncertainty else faces

    @torch.inference_mode()
    def refine_face(self, pixels: np.ndarray, center: np.ndarray, extent: float, turns: int = 0) -> Face:
        """Run MTCNN's O-Net on the square of `extent` pixels at `center`. The result may have a low confidence."""
        square = np.rot90(extract_square(pixels, center, extent, ONET_INPUT_SIZE)[0], turns)
        batch = torch.from_numpy((square[None].astype(np.float32, order="C") - 127.5) / 128).permute(0, 3, 1, 2)
        output = torch.cat(self.mtcnn.onet(batch.to(self.device)), dim=1)[0].cpu().numpy().astype(float)
        box = (output[:4] + np.array([-0.5, -0.5, 0.5, 0.5])) * extent
        return _map_to_frame(box, (output[4:14].reshape(2, 5).T - 0.5) * extent, output[15], center, turns)

    @torch.inference_mode()
    def _detect_at_scale(self, pixels: np.ndarray, scale: float, turns: int) -> list[Face]:
        width, height = round(pixels.shape[1] * scale), round(pixels.shape[0] * scale)
        if min(width, height) <= MIN_FACE_PIXELS:
            return []
        resized = np.ascontiguousarray(np.rot90(resize_image(pixels, width, height), turns))
        boxes, confidences, points = self.mtcnn.detect(resized, landmarks=True)
        if boxes is None:
            return []
        resized_center, center = np.array(resized.shape[1::-1]) / 2, np.array([width, height]) / 2 / scale
        boxes = (boxes.astype(float) - np.tile(resized_center, 2)) / scale
        points = (points.astype(float) - resized_center) / scale
        return [_map_to_frame(*detection, center, turns) for detection in zip(boxes, points, confidences, strict=True)]


def estimate_quarter_turns(face: Face) -> int:
    """Return the number of counterclockwise quarter turns of the frame that brings `face` closest to upright."""
    return round(float(np.angle(fit_upright_template(face.landmarks)[1])) / (np.pi / 2)) % 4


def _map_to_frame(box: np.ndarray, landmarks: np.ndarray, confidence: float, center: np.ndarray, turns: int) -> Face:
    """Return a `Face` in frame coordinates, from points relative to the `center` of an image rotated by `turns`."""
    corners = box.reshape(2, 2)
    if turns:
        inverse_rotation = np.linalg.matrix_power(np.array([[0, 1], [-1, 0]]), turns)
        corners, landmarks = np.sort(corners @ inverse_rotation, axis=0), landmarks @ inverse_rotation
    return Face((center + corners).ravel(), center + landmarks, float(confidence))


def _get_max_confidence(faces: list[Face]) -> float:
    return max((face.confidence for face in faces), default=0.0)
