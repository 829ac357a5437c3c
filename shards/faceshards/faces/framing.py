"""The position and scale of a face in a crop, measured from its landmarks."""

import numpy as np

from faceshards.store.manifest import LANDMARK_ALIGNMENT, CropSpec, Framing

# Eyes, nose and mouth corners of an upright face, as x + iy relative to their centroid.
UPRIGHT_TEMPLATE = np.array([-0.5 - 0.55j, 0.5 - 0.55j, 0j, -0.4 + 0.55j, 0.4 + 0.55j])
# The framing of a typical face in the square around its MTCNN box.
BOX_FRAMING = Framing(scale=0.337, x=0.5, y=0.577)
MAX_MEASURED_SAMPLES = 20_000


def fit_upright_template(landmarks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid of each set of five `landmarks` and the least-squares eye-to-eye vector, as x + iy."""
    points = landmarks @ np.array([1, 1j])
    return points.mean(axis=-1), points @ UPRIGHT_TEMPLATE.conj() / np.vdot(UPRIGHT_TEMPLATE, UPRIGHT_TEMPLATE).real


def measure_framing(landmarks: np.ndarray, size: int) -> Framing | None:
    """Return the median framing in crops of `size` pixels, or None if at most a tenth of them have landmarks."""
    landmarks = landmarks[:: len(landmarks) // MAX_MEASURED_SAMPLES + 1]
    valid_landmarks = landmarks[np.isfinite(landmarks).all(axis=(1, 2))]
    if len(valid_landmarks) <= len(landmarks) / 10:
        return None
    center, eye_vector = fit_upright_template((valid_landmarks + 0.5) / size)
    scale, x, y = np.median([abs(eye_vector), center.real, center.imag], axis=1).round(4).tolist()
    return Framing(scale=scale, x=x, y=y)


def measure_crop(requested: CropSpec, samples: np.ndarray, videos: np.ndarray) -> CropSpec:
    """Return `requested` updated with the measured framing of `samples`, for cropping other faces to match."""
    framing = measure_framing(samples["landmarks"], requested.size)
    # For a precropped input, the face size equals the image size.
    is_precropped = videos["face_size"] == np.maximum(videos["width"], videos["height"])
    if is_precropped[samples["video"]].mean() > 0.5:
        return use_landmark_alignment(requested, framing)
    return requested.model_copy(update={"framing": framing})


def use_landmark_alignment(crop: CropSpec, framing: Framing | None) -> CropSpec:
    margin = round(BOX_FRAMING.scale / framing.scale, 2) if framing else crop.margin
    return crop.model_copy(update={"alignment": LANDMARK_ALIGNMENT, "margin": margin, "framing": framing})
