"""Decoding of image files to upright 8-bit RGB, and JPEG encoding of face crops."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from pillow_heif import register_heif_opener

from faceshards.errors import UnreadableInputError
from faceshards.media.hdr import HLG, PQ, apply_tone_mapping

MAX_PIXELS = 120_000_000
MAX_EDGE_PIXELS = 32_000  # OpenCV's warps use 16-bit pixel coordinates
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's default warns about images within this limit
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_image_size` rejects those
MAX_IMAGE_BYTES = 1 << 30
# An allowlist, so that a file's content cannot select a decoder that runs another program, as EPS does.
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM")
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class Frame(NamedTuple):
    number: int
    pixels: np.ndarray  # height x width x RGB, uint8
    codec: str
    jpeg_quality: int = 0  # 0 unless the source is a JPEG
    seconds: float | None = None  # from the start of a video

    @property
    def time(self) -> float:
        """The timestamp in seconds. Frames that were saved as images are assumed to be at 25 fps."""
        return self.number / 25 if self.seconds is None else self.seconds


def check_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_EDGE_PIXELS:
        raise UnreadableInputError(
            f"too large: {width} x {height} is over {MAX_PIXELS // 10**6} megapixels or {MAX_EDGE_PIXELS} px per edge"
        )


def decode_image(data: bytes, number: int = 0) -> Frame:
    with _translate_decode_errors(data):
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        check_image_size(*image.size)
        codec, quality = str(image.format).lower(), _estimate_jpeg_quality(image)
        ImageOps.exif_transpose(image, in_place=True)
        return Frame(number, _convert_to_srgb(image, data), codec, quality)


def convert_to_frame(image: Image.Image) -> Frame:
    """Convert an open `image` in the same way as `decode_image`, without modifying it."""
    with _translate_decode_errors(b""):
        check_image_size(*image.size)
        if image.mode == "F" or not image.width or not image.height:
            raise UnreadableInputError("the image is empty, or contains floats of an unknown range; convert it to RGB")
        return Frame(0, _convert_to_srgb(ImageOps.exif_transpose(image), b""), str(image.format).lower())


def read_image_size(data: bytes) -> tuple[int, int]:
    """Return (width, height) from the header, without decoding."""
    with _translate_decode_errors(data), Image.open(io.BytesIO(data), formats=IMAGE_FORMATS) as image:
        return image.size


@contextmanager
def _translate_decode_errors(data: bytes) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise UnreadableInputError("not an image in a known format" if data else "empty file") from error
    except UnreadableInputError:
        raise
    except Exception as error:  # Pillow's parsers raise many exception types on corrupt files
        raise UnreadableInputError(f"cannot decode the image: {error}") from error


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Encode a baseline 4:4:4 JPEG, which GPU and CPU decoders decode to the same pixels."""
    parameters = [cv2.IMWRITE_JPEG_QUALITY, quality]
    parameters += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), parameters)[1].tobytes()


def convert_to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the color values of transparent pixels must not become visible
        image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _convert_to_srgb(image: Image.Image, data: bytes) -> np.ndarray:
    """Convert Display P3 (phones) and HLG or PQ (cameras) to sRGB. Without conversion, skin is desaturated."""
    pixels = convert_to_rgb(image)
    transfer = _get_transfer_characteristics(image, data)
    if transfer in (HLG, PQ):
        return apply_tone_mapping(pixels.astype(np.uint16) * 257, transfer)
    if transform := _build_srgb_transform(image.info.get("icc_profile") or b""):
        return np.asarray(transform.apply(Image.fromarray(pixels)))
    return pixels


def _get_transfer_characteristics(image: Image.Image, data: bytes) -> int | None:
    if image.format == "AVIF":  # Pillow does not expose the colr box: the primaries, then the transfer
        return int.from_bytes(data[:4096].partition(b"colrnclx")[2][2:4])
    return image.info.get("nclx_profile", {}).get("transfer_characteristics")


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes) -> ImageCms.ImageCmsTransform | None:
    if not icc_profile:
        return None
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except (OSError, ImageCms.PyCMSError):  # corrupt, or not an RGB profile
        return None


def _estimate_jpeg_quality(image: Image.Image) -> int:
    """Return the libjpeg quality whose luminance table is nearest to that of `image`, or 0 if it has none."""
    tables = getattr(image, "quantization", None)
    return int(np.abs(_compute_quantization_sums() - sum(tables[min(tables)])).argmin()) + 1 if tables else 0


@cache
def _compute_quantization_sums() -> np.ndarray:
    blank = np.zeros((8, 8, 3), np.uint8)
    jpegs = [Image.open(io.BytesIO(encode_jpeg(blank, quality))) for quality in range(1, 101)]
    return np.array([sum(jpeg.quantization[0]) for jpeg in jpegs])  # type: ignore[attr-defined]
