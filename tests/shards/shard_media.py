"""Small media files for the tests."""

import functools

import av
import cv2
import numpy as np
from PIL import Image

from faceshards.synthetic import draw_portrait


@functools.cache
def make_portrait(seed, image_size=128):
    pixels = draw_portrait(np.random.default_rng([99, seed])).clip(0, 255).astype(np.uint8)
    return cv2.resize(pixels, (image_size, image_size), interpolation=cv2.INTER_AREA)


def make_texture(seed, width=64, height=64):
    """Return an image without a face, which is unique to `seed`."""
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8), (width, height))


def save_image(path, pixels, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **settings)
    return path


def save_video(path, frames, codec="libx264", options=None, times=None, prepare=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options or {})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def write_texture_images(root, count=8, **settings):
    """Write `count` images each to real/ and fake/, to be sharded as crops."""
    for number in range(count):
        save_image(root / "real" / f"{number}.png", make_texture(number), **settings)
        save_image(root / "fake" / f"{number}_fake.png", make_texture(1000 + number), **settings)
    return root


def get_splits_by_name(shards):
    names = shards.get_video_names(shards.samples["video"])
    return dict(zip(names, shards.samples["split"].tolist(), strict=True))


def make_face_frames(seed, count, image_size=128):
    """Return `count` slightly shifted frames of one person."""
    return [np.roll(make_portrait(seed, image_size), number % 3, axis=1) for number in range(count)]


def corrupt_packet(path, packet_index):
    """Give packet `packet_index` of an H.264 MP4 an invalid length."""
    with av.open(str(path)) as container:
        offset = [packet.pos for packet in container.demux(video=0) if packet.size][packet_index]
    data = bytearray(path.read_bytes())
    data[offset : offset + 4] = b"\x7f\xff\xff\xff"
    path.write_bytes(data)
    return path


def compute_mean_difference(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()
