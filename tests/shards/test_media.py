import io
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from faceshards.errors import UnreadableInputError
from faceshards.faces.align import Face, align_face
from faceshards.faces.crops import crop_faces
from faceshards.faces.track import compute_iou
from faceshards.media.images import Frame, decode_image
from faceshards.media.video import read_video, select_evenly_spaced
from faceshards.store.manifest import CropSpec
from shards.shard_media import compute_mean_difference, make_portrait, make_texture, save_video


def encode_image(image, image_format, **settings):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **settings)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", "WEBP"), ("CMYK", "JPEG"), ("L", "JPEG"), ("RGBA", "PNG"), ("LA", "PNG"), ("P", "GIF")],
)
def test_image_modes(mode, image_format):
    image = Image.fromarray(make_portrait(0)).convert(mode)
    frame = decode_image(encode_image(image, image_format, quality=95))
    assert compute_mean_difference(frame.pixels, image.convert("RGB")) < 3


def test_16_bits_are_scaled_not_clipped():
    gray = make_portrait(0)[..., 0]
    for pixels in (gray, np.dstack([gray] * 3)):
        png = cv2.imencode(".png", pixels.astype(np.uint16) * 257)[1].tobytes()
        assert (decode_image(png).pixels == gray[..., None]).all()


def test_transparent_pixels_are_masked():
    transparent = np.dstack([make_texture(0), np.zeros((64, 64), np.uint8)])
    assert np.ptp(decode_image(encode_image(Image.fromarray(transparent), "PNG")).pixels) == 0


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(orientation, turns):
    upright, exif = make_portrait(0)[:, 10:-10], Image.Exif()
    exif[0x0112] = orientation
    frame = decode_image(encode_image(Image.fromarray(np.rot90(upright, turns)), "JPEG", exif=exif, quality=93))
    assert compute_mean_difference(frame.pixels, upright) < 3
    assert (frame.codec, frame.jpeg_quality) == ("jpeg", 93)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_corrupt_and_oversized_images_are_rejected():
    jpeg = encode_image(Image.fromarray(make_portrait(0)), "JPEG")
    huge = encode_image(Image.new("1", (11_000, 11_000)), "PNG")
    for data, reason in [
        (b"", "empty"),
        (b"text", "not an image"),
        (jpeg[:1500], "truncated"),
        (huge, "megapixels"),
    ]:
        with pytest.raises(UnreadableInputError, match=reason):
            decode_image(data)


def make_panning_frames(count):
    scene = make_texture(1, 64 + count, 48)
    return [scene[:, shift : shift + 64] for shift in range(count)]


@pytest.mark.parametrize("count", [1, 7, 32, None])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "12", "bf": "3"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("a.mov", "mpeg4", {"g": "12", "bf": "2"}),
        ("a.avi", "mpeg4", {"g": "12", "bf": "2"}),
        ("a.ts", "libx264", {"g": "12"}),
        ("a.webm", "libvpx", {}),
    ],
)
def test_packet_skipping_matches_full_decode(tmp_path, name, codec, options, count):
    path = save_video(tmp_path / name, make_panning_frames(90), codec, options)
    with av.open(str(path)) as container:
        expected_frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    frames = list(read_video(path, count, thread_count=1 + (count == 7)))
    assert [frame.number for frame in frames] == select_evenly_spaced(90, count).tolist()
    assert all((frame.pixels == expected_frames[frame.number]).all() for frame in frames)


def test_a_rotated_variable_rate_phone_video(tmp_path):
    upright = make_panning_frames(20)
    times = np.cumsum([1, 1, 7, 2] * 5).tolist()
    stored = [np.rot90(pixels, 1) for pixels in upright]
    path = save_video(tmp_path / "a.MOV", stored, times=times, prepare=lambda stream: stream.set_display_rotation(-90))
    frames = list(read_video(path, 5))
    assert [frame.number for frame in frames] == [0, 5, 10, 14, 19]
    assert all(compute_mean_difference(frame.pixels, upright[frame.number]) < 12 for frame in frames)


def test_sample_aspect_ratio_is_applied(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = save_video(tmp_path / "a.mp4", make_panning_frames(2), prepare=set_aspect_ratio)
    assert next(read_video(path, 1)).pixels.shape == (48, 96, 3)


def test_a_playlist_does_not_open_other_files(tmp_path):
    save_video(tmp_path / "other.mp4", make_panning_frames(3))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UnreadableInputError):
        list(read_video(tmp_path / "a.mp4", 1))


@pytest.mark.parametrize("size", [32, 256])
def test_alignment_rotates_face_upright_and_transforms_landmarks(size):
    rotation = cv2.getRotationMatrix2D((200, 150), 25, 1)
    points = np.array([[170, 120], [230, 120], [200, 150], [176, 186], [224, 186]]) @ rotation[:, :2].T + rotation[:, 2]
    pixels = np.zeros((300, 400, 3), np.uint8)
    cv2.circle(pixels, tuple(points[0].round().astype(int).tolist()), 8, (255, 255, 255), -1)
    crop, landmarks = align_face(pixels, Face(np.array([140.0, 75, 260, 225]), points, 1), CropSpec(size=size))
    assert landmarks[1] - landmarks[0] == pytest.approx([60 / 195 * size, 0], abs=0.01)
    moments = cv2.moments(crop[..., 0])
    assert [moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]] == pytest.approx(
        landmarks[0], abs=size / 200
    )


def make_scene(*portraits):
    pixels = np.full((200, 480, 3), 120, np.uint8)
    for seed, left, image_size in portraits:
        pixels[20 : 20 + image_size, left : left + image_size] = make_portrait(seed, image_size)
    return pixels


def track_boxes(detector, scenes):
    frames = [Frame(number, pixels, "") for number, pixels in enumerate(scenes)]
    return {face.frame.number: face.box for face in crop_faces(frames, detector, CropSpec(size=32))}


def test_tracker_does_not_switch_to_a_larger_or_remaining_face(detector):
    boxes = track_boxes(
        detector,
        [
            make_scene((0, 10, 140), (1, 300, 110)),
            make_scene((0, 25, 140), (1, 300, 170)),
            make_scene((1, 300, 170)),
            make_scene((0, 100, 140), (1, 300, 170)),
        ],
    )
    assert list(boxes) == [0, 1, 3]
    assert all(box[2] < 250 for box in boxes.values())


def test_tracking_matches_full_detection_across_jumps(detector):
    scenes = [make_scene(), *(make_scene((2, left, 140)) for left in (0, 8, 30, 330, 320))]
    boxes = track_boxes(detector, scenes)
    assert list(boxes) == [1, 2, 3, 4, 5]
    assert all(compute_iou(box, detector.mtcnn.detect(scenes[n])[0][0].astype(float)) > 0.7 for n, box in boxes.items())


def test_precropped_frames_have_landmarks_only_with_a_face(detector):
    frames = [Frame(0, make_portrait(0)[16:112, 16:112], ""), Frame(1, np.zeros((50, 70, 3), np.uint8), "")]
    face, blank = crop_faces(frames, detector, CropSpec(size=96), cropped=True)
    assert face.landmarks[:2] == pytest.approx(np.array([[35, 41], [60, 41]]), abs=4)
    assert np.isnan(blank.landmarks).all()


def test_video_with_non_utf8_metadata_is_decoded(tmp_path):
    path = save_video(tmp_path / "a.mp4", [make_texture(0)] * 3)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9\xfff").replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(list(read_video(path, None))) == 3
