"""Random access to frames, for the few inputs that need a second pass."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from faceshards.errors import UnreadableInputError
from faceshards.media.images import MAX_IMAGE_BYTES, Frame, decode_image
from faceshards.media.video import read_video
from faceshards.source import Source


def read_frames_at(source: Source, numbers: Sequence[int]) -> Iterator[Frame]:
    """Yield the frames of `source` with the given `numbers` in order, skipping missing and unreadable ones."""
    if source.video:
        with suppress(UnreadableInputError, OSError):
            yield from read_video(source.video, numbers)
    requested_numbers = set(numbers)
    for image in source.images:
        if image.frame in requested_numbers:
            with suppress(UnreadableInputError, OSError):
                yield decode_image(image.read_bytes(MAX_IMAGE_BYTES), image.frame)
