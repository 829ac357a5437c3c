"""Decoding of files from phones, video editors and truncated downloads."""

import io
import json
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from faceshards.build import ShardOptions, build
from faceshards.layouts import scan_source
from faceshards.media.images import decode_image
from faceshards.media.video import read_video
from shards.shard_media import (
    compute_mean_difference,
    corrupt_packet,
    make_face_frames,
    make_portrait,
    make_texture,
    save_image,
    save_video,
)

CROPPED_OPTIONS = ShardOptions(size=32, cropped=True, workers=1)
CONFIDENT_FACE_SEED = 1  # a synthetic face with the same detector confidence as real ones
SKIN = np.full((64, 64, 3), (200, 140, 110), np.uint8)


def get_frames_by_name(shards):
    names = np.array(shards.get_video_names(shards.samples["video"]))
    return {name: sorted(shards.samples["frame"][names == name].tolist()) for name in set(names)}


def write_video_with_cover(path, attached):
    with av.open(str(path), "w") as container:
        cover = container.add_stream("mjpeg", 25, width=256, height=256, pix_fmt="yuvj420p")
        video = container.add_stream("libx264", 25, width=64, height=64)
        if attached:
            cover.disposition = av.stream.Disposition.attached_pic
        for stream, images in ((cover, [make_texture(1, 256, 256)]), (video, [make_texture(0)] * 5)):
            for pixels in images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
            container.mux(stream.encode())
    if attached:  # imitate tag editors that write their box before the tracks
        data = path.read_bytes()
        tracks, tags = data.rindex(b"trak") - 4, data.rindex(b"udta") - 4
        path.write_bytes(data[:tracks] + data[tags:] + data[tracks:tags])
    return path


@pytest.mark.parametrize(("name", "attached"), [("a.mp4", True), ("a.mkv", False)])
def test_cover_art_stream_is_ignored(tmp_path, name, attached):
    path = write_video_with_cover(tmp_path / name, attached)
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.name == "mjpeg"
    frames = list(read_video(path, None))
    assert len(frames) == 5
    assert all(compute_mean_difference(frame.pixels, make_texture(0)) < 12 for frame in frames)


def write_animation(path, images):
    path.parent.mkdir(exist_ok=True)
    first, *rest = map(Image.fromarray, images)
    first.save(path, save_all=True, append_images=rest, duration=100, speed=10)
    return path


def test_animated_images_are_videos_and_static_ones_are_images(tmp_path):
    real, extensions = tmp_path / "in/real", ("gif", "webp", "png", "avif")
    real.parent.mkdir()
    for number, extension in enumerate(extensions):
        write_animation(real / f"animated.{extension}", [make_texture(10 * number + frame) for frame in range(3)])
        save_image(real / f"static_{extension}.{extension}", make_texture(100 + number))
    save_video(real / "a.mp4", [make_texture(200)] * 3).rename(real / "misnamed.gif")
    animated_names = {f"real/animated.{extension}" for extension in extensions} | {"real/misnamed.gif"}
    assert {source.name for source in scan_source(real.parent).sources if not source.is_single_image} == animated_names
    frames = get_frames_by_name(build(real.parent, tmp_path / "out", CROPPED_OPTIONS))
    assert frames == {name: [0, 1, 2] for name in animated_names} | {
        f"real/static_{extension}.{extension}": [0] for extension in extensions
    }
    decoded_frames = list(read_video(real / "animated.gif", None))
    assert [frame.seconds for frame in decoded_frames] == pytest.approx([0, 0.1, 0.2])
    assert compute_mean_difference(decoded_frames[2].pixels, make_texture(2)) < 12


def test_transparent_animation_pixels_are_masked(tmp_path):
    path = write_animation(
        tmp_path / "a.png", [np.dstack([make_texture(n), np.zeros((64, 64), np.uint8)]) for n in range(2)]
    )
    assert [np.ptp(frame.pixels) for frame in read_video(path, None)] == [0, 0]


def test_corrupt_videos_yield_decodable_frames_and_are_counted(tmp_path):
    real, images = tmp_path / "in/real", [make_texture(number) for number in range(60)]
    corrupt_packet(save_video(real / "bad.mp4", images[:10], options={"g": "1"}), 7)
    save_video(real / "intact.mkv", images[:10])
    for path in (save_video(real / "truncated.mkv", images), write_animation(real / "truncated.gif", images[:10])):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    shards = build(real.parent, tmp_path / "out", CROPPED_OPTIONS)
    frames = get_frames_by_name(shards)
    assert frames["real/bad.mp4"] == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert len(frames["real/truncated.mkv"]) >= 20
    assert len(frames["real/truncated.gif"]) >= 4
    assert [note for note in shards.manifest.notes if "Damaged" in note and ": 3, such as real/bad.mp4" in note]
    assert json.loads((tmp_path / "out/skipped.json").read_text()) == []


@pytest.mark.parametrize(("swap", "x_step", "y_step"), list(product([False, True], [1, -1], [1, -1])))
def test_every_display_matrix(tmp_path, swap, x_step, y_step):
    """A stored point (p, q) is displayed at (a p + c q, b p + d q)."""
    displayed = make_texture(0, 64, 48)
    stored = displayed[::y_step, ::x_step].swapaxes(0, 1) if swap else displayed[::y_step, ::x_step]
    a, b, c, d = (0, y_step, x_step, 0) if swap else (x_step, 0, 0, y_step)
    matrix = [a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30]
    path = save_video(tmp_path / "a.mp4", [stored] * 2, prepare=lambda stream: stream.set_display_matrix(matrix))
    assert [compute_mean_difference(frame.pixels, displayed) < 12 for frame in read_video(path, None)] == [True, True]


def test_display_matrix_with_arbitrary_angle(tmp_path):
    stored = np.asarray(Image.fromarray(make_portrait(0)).rotate(-40, Image.Resampling.BICUBIC))
    path = save_video(tmp_path / "a.mp4", [stored], prepare=lambda stream: stream.set_display_rotation(40))
    (frame,) = read_video(path, None)
    corner = len(frame.pixels) // 2 - 32
    center_crop = frame.pixels[corner : corner + 64, corner : corner + 64]
    assert compute_mean_difference(center_crop, make_portrait(0)[32:96, 32:96]) < 8


@pytest.mark.parametrize("cropped", [False, True])
def test_rotated_faces_are_stored_upright(tmp_path, cropped):
    for turns in range(4):
        frames = [
            np.rot90(pixels[16:112, 16:112] if cropped else pixels, turns)
            for pixels in make_face_frames(CONFIDENT_FACE_SEED, 3)
        ]
        save_video(tmp_path / f"in/real/{turns}.mp4", frames)
        save_image(tmp_path / f"in/real/image{turns}.png", frames[0])
    shards = build(tmp_path / "in", tmp_path / "out", ShardOptions(size=64, cropped=cropped, workers=1))
    crops = [decode_image(shards.read_jpeg(row)).pixels for row in range(len(shards.samples))]
    upright = crops[shards.get_video_names(shards.samples["video"]).index("real/image0.png")]
    assert len(crops) == 16
    assert max(compute_mean_difference(crop, upright) for crop in crops) < 20  # a rotated crop differs by 40
    assert np.ptp(shards.samples["landmarks"], axis=0).max() < 5


def round_trip_hdr(path, nits, transfer):
    """Encode a uniform frame of BT.709 luminance `nits` with the BT.2100 formulas, and return the decoded pixels."""
    bt2020_nits = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]) @ nits
    if transfer == "smpte2084":
        power = (bt2020_nits / 10_000) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = (bt2020_nits / 1000) ** (1 / 1.2)
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.1788 * np.log(abs(12 * scene - 0.2847)) + 0.5599)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    planes = [64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746]
    with av.open(str(path), "w") as container:
        options = {"qp": "0", "x264-params": f"colorprim=bt2020:colormatrix=bt2020nc:transfer={transfer}"}
        stream = container.add_stream("libx264", 25, options, width=64, height=64, pix_fmt="yuv444p10le")
        frame = av.VideoFrame(64, 64, "yuv444p10le")
        for plane, value in zip(frame.planes, planes, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(value), np.uint16))
        container.mux([*stream.encode(frame), *stream.encode()])
    return next(read_video(path, 1)).pixels


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
def test_hdr_preserves_skin_tone_and_does_not_clip_highlights(tmp_path, transfer):
    nits = 203 * (SKIN[0, 0] / 255) ** 2.4
    assert compute_mean_difference(round_trip_hdr(tmp_path / "a.mov", nits, transfer), SKIN) < 2
    bright, brighter = (round_trip_hdr(tmp_path / "a.mov", gain * nits, transfer)[0, 0].astype(int) for gain in (2, 4))
    assert bright[0] < brighter[0] < 255
    assert brighter / brighter[0] == pytest.approx(SKIN[0, 0] / 200, abs=0.02)


@pytest.mark.parametrize(
    ("width", "height", "matrix"), [(1280, 720, "ITU709"), (720, 1280, "ITU709"), (720, 576, "ITU601")]
)
def test_untagged_video_colorspace_follows_resolution(tmp_path, width, height, matrix):
    red = np.full((height, width, 3), (200, 60, 50), np.uint8)
    planes = av.VideoFrame.from_ndarray(red, format="rgb24").to_ndarray(format="yuv420p", dst_colorspace=matrix)
    with av.open(str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=width, height=height)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")), *stream.encode()])
    assert compute_mean_difference(next(read_video(tmp_path / "a.avi", 1)).pixels, red) < 3


def test_heic_orientation_is_applied(tmp_path):
    upright, exif = make_portrait(0)[:, 16:-16], Image.Exif()
    exif[0x0112] = 6
    path = save_image(tmp_path / "in/real/IMG_1.HEIC", np.rot90(upright), exif=exif.tobytes(), quality=95)
    assert compute_mean_difference(decode_image(path.read_bytes()).pixels, upright) < 4
    assert get_frames_by_name(build(tmp_path / "in", tmp_path / "out", CROPPED_OPTIONS)) == {"real/IMG_1.HEIC": [0]}


@pytest.mark.parametrize("extension", ["heic", "avif"])
def test_an_hdr_photo_is_tone_mapped(tmp_path, extension):
    """A PQ signal of 0.5 is 92 nits, which maps to 184 of 255 if reference white is 203 nits."""
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 6, "full_range_flag": 1}
    data = save_image(tmp_path / f"a.{extension}", np.full((64, 64, 3), 128, np.uint8), **tags).read_bytes()
    data = data.replace(b"nclx\0\1\0\x0d", b"nclx\0\x09\0\x10")  # Pillow writes every AVIF as sRGB
    assert compute_mean_difference(decode_image(data).pixels, 184) < 3


def test_color_profile_is_applied():
    """The test profile swaps the red and blue primaries."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    buffer = io.BytesIO()
    renamed = profile.replace("sRGB".encode("utf-16-be"), "Wide".encode("utf-16-be"))
    Image.fromarray(SKIN).save(buffer, "PNG", icc_profile=renamed)
    assert compute_mean_difference(decode_image(buffer.getvalue()).pixels, SKIN[..., ::-1]) < 2
