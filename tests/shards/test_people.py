"""Subject selection by `shard` in videos with more than one person."""

import json

import cv2
import numpy as np
import pytest

from faceshards.build import ShardOptions, build
from faceshards.faces.align import resize_image
from faceshards.media.images import decode_image
from shards.shard_media import (
    compute_mean_difference,
    make_face_frames,
    make_portrait,
    make_texture,
    save_image,
    save_video,
)

OPTIONS = ShardOptions(size=48, workers=1)
HOST, GUEST = 0, 2


def identify_people(shards, name):
    """Map each stored frame number of the input `name` to the seed of the most similar portrait."""

    def identify_person(row):
        crop = decode_image(shards.read_jpeg(row)).pixels
        return min(
            (HOST, GUEST),
            key=lambda seed: compute_mean_difference(crop, resize_image(make_portrait(seed)[16:112, 16:112], 48, 48)),
        )

    rows = [row for row, video_name in enumerate(shards.get_video_names(shards.samples["video"])) if video_name == name]
    return {int(shards.samples["frame"][row]): identify_person(row) for row in rows}


def find_notes(shards, substring):
    return [note.rpartition(": ")[2] for note in shards.manifest.notes if substring in note]


def alter_face(pixels):
    image_size = len(pixels)
    inner = slice(image_size * 3 // 8, image_size * 6 // 8), slice(image_size * 3 // 8, image_size * 5 // 8)
    pixels = pixels.copy()
    pixels[inner] = cv2.add(pixels[inner], (10, 10, 10))
    return pixels


def make_two_person_frame(guest):
    pixels = np.full((160, 288, 3), 120, np.uint8)
    pixels[:, :160], pixels[32:128, 176:272] = make_portrait(HOST, 160), guest
    return pixels


REAL, FAKE = (
    make_two_person_frame(make_portrait(GUEST, 96)),
    make_two_person_frame(alter_face(make_portrait(GUEST, 96))),
)
MASK = cv2.rectangle(np.zeros_like(REAL), (204, 56), (244, 108), (255, 255, 255), -1)


def test_most_frequent_person_is_selected_across_scene_cuts(tmp_path):
    save_video(
        tmp_path / "in/real/a.mp4", make_face_frames(HOST, 3) + make_face_frames(GUEST, 3) + make_face_frames(HOST, 2)
    )
    save_video(tmp_path / "in/real/b.mp4", make_face_frames(HOST, 2) + make_face_frames(GUEST, 4))
    shards = build(tmp_path / "in", tmp_path / "out", OPTIONS)
    assert identify_people(shards, "real/a.mp4") == dict.fromkeys([0, 1, 2, 6, 7], HOST)
    assert identify_people(shards, "real/b.mp4") == dict.fromkeys([2, 3, 4, 5], GUEST)
    assert find_notes(shards, "cut to another person") == ["2, such as real/a.mp4."]


def test_dissolve_does_not_merge_identities(tmp_path):
    blend_weights = np.clip((np.arange(70) - 40) / 20, 0, 1)
    frames = [
        cv2.addWeighted(make_portrait(HOST), 1 - weight, make_portrait(GUEST), weight, 0) for weight in blend_weights
    ]
    save_video(tmp_path / "in/real/a.mp4", frames)
    shards = build(tmp_path / "in", tmp_path / "out", ShardOptions(size=48, frames=None, workers=1))
    frame_numbers = shards.samples["frame"]
    assert len(frame_numbers) >= 25
    assert blend_weights[frame_numbers].max() <= 0.25


def test_fade_or_changing_background_is_not_a_scene_cut(tmp_path):
    foreground_mask = cv2.ellipse(np.zeros((128, 128, 1), np.uint8), (64, 80), (44, 76), 0, 0, 360, 1, -1)
    save_video(
        tmp_path / "in/real/a.mp4",
        [np.where(foreground_mask, make_portrait(HOST), make_texture(n, 128, 128)) for n in range(5)],
    )
    save_video(
        tmp_path / "in/real/b.mp4", [cv2.convertScaleAbs(make_portrait(HOST), alpha=n / 8) for n in range(3, 11)]
    )
    shards = build(tmp_path / "in", tmp_path / "out", OPTIONS)
    assert len(shards.samples) == 5 + 8
    assert not find_notes(shards, "cut to another person")


@pytest.mark.parametrize(
    ("fake", "mask"),
    [
        (
            "manipulated_sequences/Deepfakes/c23/videos/000_003.mp4",
            "manipulated_sequences/Deepfakes/masks/videos/000_003.mp4",
        ),
        ("fake/a.mp4", "fake/masks/a_mask.mp4"),
    ],
)
def test_masked_face_is_selected(tmp_path, fake, mask):
    save_video(tmp_path / "in" / fake, [FAKE] * 4)
    save_video(tmp_path / "in" / mask, [MASK[::2, ::2], MASK[::2, ::2] * 0, MASK[::2, ::2], MASK[::2, ::2]])
    shards = build(tmp_path / "in", tmp_path / "out", OPTIONS)
    assert identify_people(shards, fake) == dict.fromkeys([0, 2, 3], GUEST)
    assert len(shards.samples) == 3


def test_fake_is_skipped_if_masked_face_is_not_detected(tmp_path):
    save_video(tmp_path / "in/fake/a.mp4", [make_two_person_frame(120)] * 2)
    save_video(tmp_path / "in/masks/a.mp4", [MASK] * 2)
    save_image(tmp_path / "in/real/b.png", make_portrait(HOST))
    assert identify_people(build(tmp_path / "in", tmp_path / "out", OPTIONS), "fake/a.mp4") == {}
    skipped = {skip["path"]: skip["reason"] for skip in json.loads((tmp_path / "out/skipped.json").read_text())}
    assert skipped["fake/a.mp4"] == "no face found under the mask"


def test_without_mask_face_differing_from_original_is_selected_or_warning_is_counted(tmp_path):
    source, guests = tmp_path / "in", make_face_frames(GUEST, 2)
    pairs = {
        "beside": ([REAL] * 3, [FAKE] * 3),
        "after": (
            make_face_frames(HOST, 4) + guests,
            make_face_frames(HOST, 4) + [alter_face(pixels) for pixels in guests],
        ),
        "unrelated": ([REAL[:, ::-1]] * 3, [FAKE] * 3),
    }
    for name, (real, fake) in pairs.items():
        save_video(source / f"real/{name}.mp4", real)
        save_video(source / f"fake/{name}_fake.mp4", fake)
    save_video(source / "fake/unpaired.mp4", [FAKE] * 3)
    save_image(source / "real/photo.png", REAL)
    save_image(source / "fake/photo_fake.png", FAKE)
    shards = build(source, tmp_path / "out", OPTIONS)
    assert identify_people(shards, "fake/beside_fake.mp4") == dict.fromkeys([0, 1, 2], GUEST)
    assert identify_people(shards, "fake/after_fake.mp4") == dict.fromkeys([4, 5], GUEST)
    assert identify_people(shards, "fake/photo_fake.png") == {0: GUEST}
    assert identify_people(shards, "fake/unpaired.mp4") == dict.fromkeys([0, 1, 2], HOST)
    assert find_notes(shards, "may be real") == ["2, such as fake/unpaired.mp4."]
