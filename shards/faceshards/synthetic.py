"""A small corpus of synthetic faces and four forgery families, for the demo and for tests."""

from collections.abc import Callable
from pathlib import Path

import av
import cv2
import numpy as np

from faceshards.store.manifest import SYNTHETIC_MARKER

MARKER_TEXT = "These faces are drawn by a program. They say nothing of real deepfakes.\n"
FRAME_SIZE = 128
CANVAS_SIZE = 2 * FRAME_SIZE  # faces are rendered at this size, and downscaled after the camera transform
Y, X = np.mgrid[:CANVAS_SIZE, :CANVAS_SIZE].astype(np.float32) - CANVAS_SIZE / 2


def write_corpus(output_directory: Path, people: int = 60, frames: int = 8, seed: int = 0) -> None:
    """Write real/<person>.mp4 and, derived from it, fake/<family>/<person>_<family>.mp4 for each family."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / SYNTHETIC_MARKER).write_text(MARKER_TEXT)
    for person in range(people):
        rng = np.random.default_rng([seed, person])
        portrait = draw_portrait(rng)
        transforms = _generate_camera_motion(rng, frames)
        _write_video(output_directory / "real" / f"{person:04d}.mp4", portrait, transforms)
        for family, forge in FORGERY_FAMILIES.items():
            _write_video(
                output_directory / "fake" / family / f"{person:04d}_{family}.mp4", forge(portrait, rng), transforms
            )


def write_pool(output_directory: Path, family: str, people: int = 60, frames: int = 8, seed: int = 1) -> None:
    """Write unlabeled <person>.mp4 files of people who are not in the corpus. Even-numbered ones are forged."""
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / SYNTHETIC_MARKER).write_text(MARKER_TEXT)
    for person in range(people):
        rng = np.random.default_rng([seed, person])
        portrait = draw_portrait(rng)
        image = portrait if person % 2 else FORGERY_FAMILIES[family](portrait, rng)
        _write_video(output_directory / f"{person:04d}.mp4", image, _generate_camera_motion(rng, frames))


def _create_ellipse_mask(x: float, y: float, width: float, height: float, edge_width: float = 1.5) -> np.ndarray:
    """Return a soft-edged elliptical mask at (`x`, `y`), relative to the canvas center."""
    radius = np.hypot((X - float(x)) / float(width), (Y - float(y)) / float(height))
    return np.clip((1 - radius) * float(min(width, height) / edge_width) + 0.5, 0, 1)


def _blend_color(canvas: np.ndarray, color: object, mask: np.ndarray) -> np.ndarray:
    layer = np.ascontiguousarray(np.broadcast_to(np.asarray(color, np.float32), canvas.shape))
    return cv2.blendLinear(layer, canvas, mask, 1 - mask)


def _generate_smooth_noise(rng: np.random.Generator, grid_size: int, channel_count: int = 1) -> np.ndarray:
    noise = rng.standard_normal((grid_size, grid_size, channel_count), np.float32)
    return cv2.resize(noise, (CANVAS_SIZE, CANVAS_SIZE), interpolation=cv2.INTER_CUBIC).reshape(
        CANVAS_SIZE, CANVAS_SIZE, channel_count
    )


def draw_portrait(rng: np.random.Generator) -> np.ndarray:
    uniform = rng.uniform
    skin = np.array([235, 190, 165]) * uniform(0.6, 1.0) + uniform(-8, 8, 3)
    hair = np.array([110, 80, 55]) * uniform(0.15, 1.1)
    width, height = uniform(54, 62), uniform(74, 82)
    eye_x, eye_y, nose_y, mouth_y = uniform(23, 27), uniform(-17, -12), uniform(14, 19), uniform(39, 44)

    canvas = (
        uniform(70, 190, 3).astype(np.float32)
        + 18 * _generate_smooth_noise(rng, 5, 3)
        + 14 * _generate_smooth_noise(rng, 14)
    )
    canvas = _blend_color(canvas, uniform(30, 200, 3), _create_ellipse_mask(0, 150, 115, 60))
    canvas = _blend_color(canvas, hair, _create_ellipse_mask(0, -22, width + uniform(6, 16), height + uniform(-4, 8)))
    canvas = _blend_color(canvas, skin * 0.7, _create_ellipse_mask(0, 75, 30, 40))
    light = 1.05 - 0.3 * ((X / width) ** 2 + 0.5 * (Y / height) ** 2) + uniform(-0.12, 0.12) * X / width
    canvas = _blend_color(canvas, skin * light[..., None], _create_ellipse_mask(0, 0, width, height))
    canvas = _blend_color(
        canvas, hair, _create_ellipse_mask(uniform(-15, 15), -height, width * 0.85, uniform(20, 32), 4)
    )
    iris = uniform(20, 90, 3)
    for sign in (-1, 1):
        x = sign * eye_x
        canvas = _blend_color(canvas, skin * 0.6, 0.7 * _create_ellipse_mask(x, eye_y - 1, 17, 11, 9))
        canvas = _blend_color(canvas, (220, 215, 210), _create_ellipse_mask(x, eye_y, 11, 4.5))
        canvas = _blend_color(canvas, iris, _create_ellipse_mask(x, eye_y, 5.5, 5))
        canvas = _blend_color(canvas, hair * 0.4, _create_ellipse_mask(x, eye_y - 4, 12, 1.6))
        canvas = _blend_color(canvas, hair * 0.7, _create_ellipse_mask(x, eye_y - 15, 16, 3, 3))
        canvas = _blend_color(canvas, skin * 0.72, 0.6 * _create_ellipse_mask(sign * 11, nose_y - 7, 4, 15, 6))
        canvas = _blend_color(canvas, skin * 0.35, _create_ellipse_mask(sign * 7, nose_y + 4, 4.5, 2.5, 3))
    canvas = _blend_color(canvas, skin * 0.65, 0.6 * _create_ellipse_mask(0, nose_y + 6, 14, 4, 5))
    lip_width = uniform(19, 25)
    canvas = _blend_color(
        canvas, skin * (0.8, 0.52, 0.55), _create_ellipse_mask(0, mouth_y, lip_width, uniform(6, 8), 3)
    )
    canvas = _blend_color(canvas, skin * 0.25, _create_ellipse_mask(0, mouth_y - 1, lip_width, 1.6))
    return canvas + 6 * _generate_smooth_noise(rng, 64) + 4 * _generate_smooth_noise(rng, 12)


def _forge_swap(portrait: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Paste another person's inner face, with a visible seam."""
    mask = _create_ellipse_mask(0, 10, 46, 54, 2)
    donor = draw_portrait(rng)
    donor += np.average(portrait - donor, axis=(0, 1), weights=mask) + rng.choice([-18, 18])
    return (
        _blend_color(portrait, donor, mask)
        - 55 * (_create_ellipse_mask(0, 10, 48, 56, 2) - _create_ellipse_mask(0, 10, 44, 52, 2))[..., None]
    )


def _forge_blur(portrait: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur the inner face, like the low-resolution output of an autoencoder."""
    return _blend_color(
        portrait, cv2.GaussianBlur(portrait, (0, 0), rng.uniform(3, 3.8)), _create_ellipse_mask(0, 8, 52, 62, 8)
    )


def _forge_grid(portrait: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add the checkerboard artifact of upsampling layers."""
    frequency = rng.uniform(0.36, 0.46)
    return (
        portrait
        + (28 * np.sin(frequency * X) * np.sin(frequency * Y) * _create_ellipse_mask(0, 5, 52, 66, 10))[..., None]
    )


def _forge_lipsync(portrait: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Pixelate and add noise to a rectangle around the mouth."""
    forged = portrait.copy()
    patch = forged[CANVAS_SIZE // 2 + 22 : CANVAS_SIZE // 2 + 70, CANVAS_SIZE // 2 - 40 : CANVAS_SIZE // 2 + 40]
    blocks = cv2.resize(patch, (10, 6), interpolation=cv2.INTER_AREA) + rng.normal(0, 18, (6, 10, 1))
    patch[:] = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return forged


FORGERY_FAMILIES: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "swap": _forge_swap,
    "blur": _forge_blur,
    "grid": _forge_grid,
    "lipsync": _forge_lipsync,
}


def _generate_camera_motion(rng: np.random.Generator, frame_count: int) -> list[np.ndarray]:
    """Return one affine matrix per frame, for an oscillating camera."""
    oscillation = np.sin(rng.uniform(0, 2 * np.pi, 4) + np.arange(frame_count)[:, None] * rng.uniform(0.3, 0.8, 4))
    transforms = []
    for angle, zoom, shift_x, shift_y in oscillation:
        matrix = cv2.getRotationMatrix2D((CANVAS_SIZE / 2, CANVAS_SIZE / 2), 7 * angle, 1 + 0.06 * zoom)
        matrix[:, 2] += 9 * shift_x, 6 * shift_y
        transforms.append(matrix)
    return transforms


def _write_video(path: Path, portrait: np.ndarray, transforms: list[np.ndarray]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = portrait.clip(0, 255).astype(np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, {"crf": "16", "preset": "veryfast", "threads": "1"})
        stream.codec_context.width = stream.codec_context.height = FRAME_SIZE
        for transform in transforms:
            warped = cv2.warpAffine(pixels, transform, (CANVAS_SIZE, CANVAS_SIZE), borderMode=cv2.BORDER_REFLECT)
            resized: np.ndarray = cv2.resize(warped, (FRAME_SIZE, FRAME_SIZE), interpolation=cv2.INTER_AREA)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(resized, format="rgb24")))
        container.mux(stream.encode())
