"""Frame sampling from videos, decoding only the required packets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition, Stream

from faceshards.errors import UnreadableInputError
from faceshards.media.decode_warnings import DecodeWarning
from faceshards.media.display import FrameRenderer
from faceshards.media.images import Frame, check_image_size

# Playlists and concat scripts are excluded: they make FFmpeg open other files or URLs.
ALLOWED_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,ogg,h264,hevc,m4v,gif,apng,webp_anim"
# In these, each packet is one frame with an exact timestamp, and non-reference frames can be skipped.
INDEXED_CONTAINERS = ("mov", "matroska")
SKIPPABLE_CODECS = ("h264", "mpeg4")
COVER_ART_DISPOSITIONS = Disposition.attached_pic | Disposition.timed_thumbnails
MIN_STREAM_FRAME_FRACTION = 0.4  # of the longest stream's frames; a shorter stream is cover art or thumbnails
FILE_TRAILERS = {"gif": b"\0;", "apng": b"IEND"}

PACKET_DTYPE = np.dtype([("stream", "i4"), ("pts", "i8"), ("keyframe", "?"), ("displayed", "?")])

FrameSelection = int | Sequence[int] | Callable[[np.ndarray], np.ndarray] | None
"""A frame count, frame numbers, a function from all timestamps in seconds to frame numbers, or None for all."""


def select_evenly_spaced(total: int, count: int | None) -> np.ndarray:
    """Return up to `count` evenly spaced indices below `total`, or all of them if `count` is None."""
    return np.linspace(0, total - 1, min(total, count or total)).round().astype(int)


def read_video(
    path: str | Path, selection: FrameSelection, thread_count: int = 1, warnings: set[DecodeWarning] | None = None
) -> Iterator[Frame]:
    """Yield the frames in `selection`, converted for display. Warnings are added to `warnings`."""
    warnings = set() if warnings is None else warnings
    with _open_container(path) as container:
        index, packets = _probe_video_stream(container, warnings)
        numbers = _select_frame_numbers(selection, _get_frame_times(container.streams[index], packets))
    with _open_container(path) as container:
        stream = container.streams[index]
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.thread_count = thread_count
        stream.codec_context.thread_type = "AUTO"
        codec = stream.codec_context.codec.canonical_name
        is_skippable = (
            container.format.name.startswith(INDEXED_CONTAINERS)
            and codec in SKIPPABLE_CODECS
            and len(np.unique(packets["pts"])) == len(packets)
        )
        demuxed = _demux_packets(container, [stream], warnings)
        if is_skippable:
            frames = _decode_required_packets(stream, demuxed, packets, numbers, warnings)
        else:
            frames = _decode_all_packets(stream, demuxed, numbers, warnings)
        renderer = FrameRenderer(float(stream.sample_aspect_ratio or 1))
        for number, frame in frames:
            yield Frame(number, renderer.render_frame(frame), codec, seconds=_get_frame_seconds(stream, frame, number))


def can_open_video(path: str | Path, min_frame_count: int = 2) -> bool:
    try:
        with _open_container(path) as container:
            return len(_probe_video_stream(container, set())[1]) >= min_frame_count
    except (UnreadableInputError, OSError):
        return False


def measure_video(path: str | Path) -> tuple[int, int, int, float]:
    """Return the width, height, frame count and duration in seconds, without decoding."""
    with _open_container(path) as container:
        index, packets = _probe_video_stream(container, set())
        stream = container.streams[index]
        assert isinstance(stream, av.VideoStream)
        seconds = float(_get_frame_times(stream, packets).max(initial=0))
        return stream.codec_context.width, stream.codec_context.height, len(packets), seconds


def _select_frame_numbers(selection: FrameSelection, times: np.ndarray) -> np.ndarray:
    if callable(selection):
        return selection(times)
    return (
        np.intersect1d(selection, np.arange(len(times)))
        if isinstance(selection, Sequence)
        else select_evenly_spaced(len(times), selection)
    )


def _get_frame_times(stream: Stream, packets: np.ndarray) -> np.ndarray:
    """Return each displayed frame's time in seconds from the first, from the frame rate if timestamps are unusable."""
    assert isinstance(stream, av.VideoStream)
    timestamps = np.sort(packets["pts"][packets["displayed"]])
    if stream.time_base and (np.diff(timestamps) > 0).all():
        return (timestamps - timestamps[:1]) * float(stream.time_base)
    return np.arange(len(timestamps)) / float(stream.guessed_rate or 25)


def _get_frame_seconds(stream: av.VideoStream, frame: av.VideoFrame, number: int) -> float:
    if frame.pts is None or not stream.time_base:  # a raw stream has only a frame rate
        return float(number / (stream.guessed_rate or 25))
    return float((frame.pts - (stream.start_time or 0)) * stream.time_base)


@contextmanager
def _open_container(path: str | Path) -> Iterator[InputContainer]:
    try:
        with av.open(
            str(Path(path).absolute()), container_options={"format_whitelist": ALLOWED_CONTAINERS}
        ) as container:
            yield container
    except av.FFmpegError as error:
        raise UnreadableInputError(f"cannot decode the video: {error.strerror}") from error


def _probe_video_stream(container: InputContainer, warnings: set[DecodeWarning]) -> tuple[int, np.ndarray]:
    """Return the index and the packet table of the main video stream, ignoring cover art and thumbnails."""
    streams = [
        candidate
        for candidate in container.streams.video
        if candidate.codec_context and not candidate.disposition & COVER_ART_DISPOSITIONS
    ]
    if not streams:
        raise UnreadableInputError("no video stream that can be decoded")
    demuxed = _demux_packets(container, streams, warnings)
    packets = np.fromiter(
        ((packet.stream_index, packet.pts or 0, packet.is_keyframe, not packet.is_discard) for packet in demuxed),
        PACKET_DTYPE,
    )
    packet_counts = np.bincount(packets["stream"], minlength=len(container.streams))
    long_streams = [
        candidate
        for candidate in streams
        if packet_counts[candidate.index] >= MIN_STREAM_FRAME_FRACTION * packet_counts.max()
    ]
    stream = max(long_streams, key=lambda candidate: candidate.codec_context.width * candidate.codec_context.height)
    check_image_size(stream.codec_context.width, stream.codec_context.height)
    packets = packets[packets["stream"] == stream.index]
    if _is_truncated(container, stream, packets):
        warnings.add(DecodeWarning.DAMAGED)
    return stream.index, packets


def _is_truncated(container: InputContainer, stream: av.VideoStream, packets: np.ndarray) -> bool:
    """Return whether the file lacks its trailer, or is clearly shorter than its header declares."""
    if trailer := FILE_TRAILERS.get(container.format.name):
        with Path(container.name).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 16))
            return trailer not in file.read()
    if not len(packets) or not stream.time_base:
        return False
    times = np.sort(packets["pts"]) * float(stream.time_base)
    actual_seconds = times[-1] - times[0] + 2 * np.diff(times).max(initial=0)  # allow for the last frame's duration
    if stream.frames and stream.duration:  # check both, since an edit list may display only some frames
        return len(packets) < stream.frames and actual_seconds < float(stream.duration * stream.time_base)
    min_seconds = 0.9 * (container.duration or 0) / av.time_base - 0.5
    if actual_seconds >= min_seconds:
        return False
    with _open_container(container.name) as reopened:  # the audio may be longer than the video
        demuxed = _demux_packets(reopened, reopened.streams, set())
        return all(packet.pts * packet.time_base < min_seconds for packet in demuxed if packet.pts and packet.time_base)


def _demux_packets(
    container: InputContainer, streams: Iterable[Stream], warnings: set[DecodeWarning]
) -> Iterator[av.Packet]:
    try:
        for packet in container.demux(list(streams)):
            if packet.is_corrupt:
                warnings.add(DecodeWarning.DAMAGED)
            if packet.size:
                yield packet
    except av.FFmpegError:
        warnings.add(DecodeWarning.DAMAGED)


def _decode_packet(
    stream: av.VideoStream, packet: av.Packet | None, warnings: set[DecodeWarning]
) -> list[av.VideoFrame]:
    try:
        frames = stream.codec_context.decode(packet)
    except av.FFmpegError:
        warnings.add(DecodeWarning.DAMAGED)
        return []
    if any(frame.is_corrupt for frame in frames):
        warnings.add(DecodeWarning.DAMAGED)
    return frames


def _decode_all_packets(
    stream: av.VideoStream, demuxed: Iterator[av.Packet], numbers: np.ndarray, warnings: set[DecodeWarning]
) -> Iterator[tuple[int, av.VideoFrame]]:
    requested_numbers = set(numbers.tolist())
    frames = (frame for packet in chain(demuxed, [None]) for frame in _decode_packet(stream, packet, warnings))
    numbered = islice(enumerate(frames), max(requested_numbers, default=-1) + 1)
    return ((number, frame) for number, frame in numbered if number in requested_numbers)


def _decode_required_packets(
    stream: av.VideoStream,
    demuxed: Iterator[av.Packet],
    packets: np.ndarray,
    numbers: np.ndarray,
    warnings: set[DecodeWarning],
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield the same frames as `_decode_all_packets`, decoding only the packets from each one's keyframe."""
    times = np.sort(packets["pts"][packets["displayed"]])[numbers.astype(int)]
    number_by_pts = dict(zip(times.tolist(), numbers.tolist(), strict=True))
    is_required = _get_required_packet_mask(packets, times)
    decoder = stream.codec_context
    for index, packet in enumerate(islice(demuxed, len(is_required))):
        if not is_required[index]:
            continue
        decoder.skip_frame = "DEFAULT" if packet.pts in number_by_pts else "NONREF"
        frames = _decode_packet(stream, packet, warnings)
        if index + 1 == len(is_required) or not is_required[index + 1]:
            frames += _decode_packet(stream, None, warnings)
            decoder.flush_buffers()
        yield from ((number_by_pts.pop(frame.pts), frame) for frame in frames if frame.pts in number_by_pts)


def _get_required_packet_mask(packets: np.ndarray, times: np.ndarray) -> np.ndarray:
    keyframe_indices = np.flatnonzero(packets["keyframe"])
    ends = np.flatnonzero(np.isin(packets["pts"], times))
    # Search by timestamp: in an open GOP, a frame stored after a keyframe can depend on the previous keyframe.
    keyframe_counts = np.searchsorted(packets["pts"][keyframe_indices], packets["pts"][ends], side="right")
    starts = np.r_[0, keyframe_indices][keyframe_counts]
    is_required = np.zeros(len(packets), bool)
    for start, end in zip(starts, ends, strict=True):
        is_required[start : end + 1] = True
    return is_required
