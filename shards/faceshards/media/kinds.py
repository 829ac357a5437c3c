"""Classification of files as videos or images. An animated image counts as a video."""

import io
from pathlib import Path

from PIL import Image

from faceshards.media.images import IMAGE_FORMATS
from faceshards.media.video import can_open_video

VIDEO_EXTENSIONS = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv"),
    *(".3gp", ".3g2", ".mts", ".m2ts", ".ts", ".ogv", ".vob", ".asf", ".f4v", ".heics", ".avifs"),
)
ANIMATABLE_EXTENSIONS = (".gif", ".webp", ".png", ".apng", ".avif")
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".heic", ".heif", ".hif"),
    *ANIMATABLE_EXTENSIONS,
)
ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # additional images in a JPEG, TIFF or HEIC are not frames
PNG_PROBE_COUNT = 3


def is_video(path: str | Path) -> bool:
    """Classify `path` by its extension if that is unambiguous, otherwise by its content."""
    name = str(path).lower()
    if name.endswith(VIDEO_EXTENSIONS):
        return True
    is_ambiguous = name.endswith(ANIMATABLE_EXTENSIONS) or not name.endswith(IMAGE_EXTENSIONS)
    return is_ambiguous and _has_multiple_frames(Path(path))


def is_static_image(data: bytes) -> bool:
    """Return whether `data` is an image that is not animated."""
    try:
        return not _is_animated(io.BytesIO(data))
    except Image.DecompressionBombError:  # decoding will report that it is too large
        return True
    except Exception:  # Pillow raises many exception types on a video or a truncated animation
        return False


def find_animations(directory: Path, images: list[str]) -> set[str]:
    """Return the animated files among `images`.

    If the first `PNG_PROBE_COUNT` PNGs are static, the other PNGs, often millions, are not opened.
    """
    pngs = [file for file in images if file.lower().endswith(".png")]
    if not any(is_video(directory / file) for file in pngs[:PNG_PROBE_COUNT]):
        images = [file for file in images if not file.lower().endswith(".png")]
    return {
        file
        for file in images
        if file.lower().endswith(ANIMATABLE_EXTENSIONS) and _has_multiple_frames(directory / file)
    }


def _has_multiple_frames(path: Path) -> bool:
    try:
        if not path.is_file():  # opening a pipe would block forever
            return False
        return _is_animated(path)
    except Exception:  # Pillow raises many exception types on a truncated animation, or a video named .gif
        return can_open_video(path)


def _is_animated(file: Path | io.BytesIO) -> bool:
    with Image.open(file, formats=IMAGE_FORMATS) as image:
        return image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False)
