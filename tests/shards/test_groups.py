"""Grouping by image content, independent of filenames."""

import hashlib
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from faceshards.build import ShardOptions, build
from faceshards.grouping.audit import audit_shard_set
from faceshards.grouping.perceptual_hash import find_matching_owners, has_match
from faceshards.layouts import scan_source
from faceshards.media.video import read_video
from faceshards.shardset import ShardSet
from shards.shard_media import make_portrait, make_texture, save_image, save_video
from supcon_mpl.cli import main

CROP_OPTIONS = ShardOptions(size=32, cropped=True, workers=1)


def get_groups_by_name(shards):
    return dict(zip(shards.get_video_names(shards.samples["video"]), shards.samples["group"].tolist(), strict=True))


def render_scene(video, frame):
    """Return a frame with colors specific to `video` and a texture that shifts with `frame`."""
    tint = 100 + 70 * np.cos(2 * np.pi * (video / 12 + np.arange(3) / 3))
    return (np.roll(make_texture(video), 2 * (frame // 2), axis=1) // 5 + tint).astype(np.uint8)


@pytest.mark.parametrize(
    "pattern",
    ["{v:04d}_{f:03d}_0", "frame{f}_{v:04d}", "{f}-clip{v}", "clip{v}.{f}.x{n}", "{n:05d}_v{v}", "a{v}b_face_{f}_1"],
)
def test_flat_frames_form_videos_for_any_frame_number_position(tmp_path, pattern):
    for video, frame in np.ndindex(5, 4):
        save_image(
            tmp_path / f"real/{pattern.format(v=video, f=frame, n=4 * video + frame)}.png", render_scene(video, frame)
        )
    sources = scan_source(tmp_path).sources
    assert len(sources) == 5
    for video, source in enumerate(sources):
        names = [f"{pattern.format(v=video, f=frame, n=4 * video + frame)}.png" for frame in range(4)]
        assert [image.path.rpartition("/")[2] for image in source.images] == names


def test_single_frame_video_is_paired_by_name(tmp_path):
    for video, frame in np.ndindex(3, 3):
        save_image(tmp_path / f"in/real/{video}/{frame}.png", render_scene(video, frame))
        if video or not frame:
            save_image(tmp_path / f"in/fake/{video}_fake/{frame}.png", render_scene(video + 6, frame))
    groups = get_groups_by_name(build(tmp_path / "in", tmp_path / "out", CROP_OPTIONS))
    assert groups["real/0"] == groups["fake/0_fake"] and len(set(groups.values())) == 3


def test_numbered_images_are_not_treated_as_videos(tmp_path):
    for number in range(20):
        save_image(tmp_path / f"real/{number // 2}_{number % 2 + 4}.png", make_texture(number))
    assert len(scan_source(tmp_path).sources) == 20


@pytest.mark.parametrize("format_name", [str, lambda number: hashlib.sha256(b"%d" % number).hexdigest()[:8]])
def test_frames_with_uninformative_names_are_grouped_by_video(tmp_path, format_name):
    # The numbering restarts in each class, so a real and a fake with equal names are from different videos.
    video_by_file = {}
    for label, videos, frames in (("real", range(6), 6), ("fake", range(6, 12), 4)):
        for number, (video, frame) in enumerate((video, frame) for video in videos for frame in range(frames)):
            video_by_file[f"{label}/{format_name(number)}.png"] = video
            save_image(tmp_path / f"in/{label}/{format_name(number)}.png", render_scene(video, 3 * (frame // 2)))
    shards = build(tmp_path / "in", tmp_path / "out", CROP_OPTIONS)
    pairs = {(video_by_file[file], group) for file, group in get_groups_by_name(shards).items()}
    assert len(pairs) == len(set(shards.samples["group"])) == 12
    assert any("seem to be frames" in note for note in shards.manifest.notes)


def test_frames_option_applies_in_a_class_directory(tmp_path):
    for frame in range(4):
        save_image(tmp_path / f"one/real/{frame}.png", render_scene(0, frame))
    assert len(scan_source(tmp_path / "one", ShardOptions(image_folders="frames")).sources) == 1
    for video, frame in np.ndindex(4, 3):
        save_image(tmp_path / f"many/real/{3 * video + frame}.png", render_scene(video, 12 * frame))
    shards = build(tmp_path / "many", tmp_path / "out", replace(CROP_OPTIONS, image_folders="frames"))
    groups = get_groups_by_name(shards)
    assert len({(number // 3, groups[f"real/{number}.png"]) for number in range(12)}) == len(set(groups.values())) == 4


@pytest.mark.parametrize("header", ["path,label,video", "image,label,video", "File,Label,Video ID"])
def test_csv_video_column_groups_frames(tmp_path, header):
    rows = [header]
    for number in range(12):
        save_image(tmp_path / f"{number % 2}/{chr(97 + number)}.png", make_texture(number))
        rows.append(f"{number % 2}/{chr(97 + number)}.png,{('real', 'fake')[number // 3 % 2]},v{number // 6}")
    (tmp_path / "list.csv").write_text("\n".join(rows))
    shards = build(tmp_path / "list.csv", tmp_path / "out", CROP_OPTIONS)
    groups = get_groups_by_name(shards)
    assert len(shards.samples) == 12 and len(groups) == 4
    assert groups["real/v0"] == groups["fake/v0"] != groups["real/v1"] == groups["fake/v1"]


@pytest.mark.parametrize("first_frame_content", [(0, 0, 0), (255, 255, 255), (0, 0, 200), "title"])
def test_blank_frames_and_titles_create_no_links(tmp_path, first_frame_content):
    first_frame = (
        make_texture(0, 128, 128)
        if first_frame_content == "title"
        else np.full((128, 128, 3), first_frame_content, np.uint8)
    )
    for number in range(3):
        save_video(tmp_path / f"in/real/{number}.mp4", [first_frame, make_portrait(number)])
        for frame, pixels in enumerate([first_frame, make_portrait(10 + number)]):
            save_image(tmp_path / f"in/fake/clip{'abc'[number]}/{frame}.png", pixels)
    shards = build(tmp_path / "in", tmp_path / "out", replace(CROP_OPTIONS, size=96, image_folders="frames"))
    assert len(shards.samples) == 12 and len(set(shards.samples["group"])) == 6


def recrop_frame(pixels):
    """Simulate the crop of another tool: zoomed in, off center and rotated."""
    return cv2.warpAffine(pixels, cv2.getRotationMatrix2D((60, 75), 6, 1.25), (128, 128), flags=cv2.INTER_CUBIC)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda frames: frames[1:3], {"margin": 1.5}),
        (lambda frames: [frame[:, ::-1] for frame in frames], {}),
        (lambda frames: [cv2.resize(frame, (200, 200)) for frame in frames], {"margin": 2, "size": 32, "frames": 3}),
        (lambda frames: list(map(recrop_frame, frames)), {"cropped": True}),
        (lambda frames: [np.pad(frame, [(32, 32), (32, 32), (0, 0)], "edge") for frame in frames], {"cropped": True}),
    ],
    ids=["trimmed", "flipped", "margin", "recropped", "wide crops"],
)
def test_transformed_video_is_matched_across_shard_sets(toy_videos, toy_shards, tmp_path, transform, options):
    for number in range(3):
        frames = [frame.pixels for frame in read_video(toy_videos / f"real/{number:04d}.mp4", None)]
        save_video(tmp_path / f"in/real/{'xyz'[number]}.mp4", transform(frames), options={"crf": "18"})
    copies = build(tmp_path / "in", tmp_path / "out", ShardOptions(**{"size": 96, "workers": 1} | options))
    shared = toy_shards.samples[toy_shards.shares_group(copies.identities(np.arange(len(copies.samples))))]
    assert {name.rpartition("/")[2][:4] for name in toy_shards.get_video_names(shared["video"])} == {
        "0000",
        "0001",
        "0002",
    }


def test_set_without_perceptual_hashes_is_matched_by_signatures(toy_videos, toy_shards, tmp_path):
    old = shutil.copytree(toy_shards.location, tmp_path / "old")
    identities = np.load(old / "identities.npy")
    np.save(old / "identities.npy", identities[(identities["identity"] == 0) | ~identities["signature"].any((1, 2))])
    save_video(tmp_path / "in/real/x.mp4", [frame.pixels for frame in read_video(toy_videos / "real/0005.mp4", None)])
    old, new = ShardSet(old), build(tmp_path / "in", tmp_path / "out", ShardOptions(size=64, workers=1))
    assert new.shares_group(old.identities(np.arange(len(old.samples)))).all()
    assert len(set(old.samples["group"][old.shares_group(new.identities(np.arange(1)))])) == 1


def test_perceptual_hash_search_returns_exactly_the_true_matches():
    rng = np.random.default_rng(0)
    bits = rng.random((20_000, 512)) < 0.5
    bits[100:200] = bits[:100] ^ (rng.random((100, 512)) < 0.06)
    bits[150:200, 192:384] ^= True  # horizontally flipped
    hashes = np.packbits(bits, axis=1).view("<u8")
    assert find_matching_owners(hashes, np.arange(len(hashes))).tolist() == [
        [first, first + 100] for first in range(100)
    ]
    assert np.flatnonzero(has_match(hashes[100:300], np.r_[hashes[:100], hashes[300:]])).tolist() == list(range(100))


def test_audit_reports_skipped_checks(tmp_path, capsys, toy_shards):
    for number in range(4):
        save_image(tmp_path / f"in/real/{number}.png", make_texture(number))
    main(["shard", str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--cropped", "--split", "test"])
    output = " ".join(capsys.readouterr().out.split())
    assert "no leak" not in output.lower() and "no shortcut" not in output.lower()
    assert "Not checked: trimmed, mirrored or re-cut copies of the 4 inputs without landmarks" in output
    assert set(audit_shard_set(toy_shards).checked) == {"leak", "shortcut"}


@pytest.mark.parametrize(("derived_from_reals", "expected_group_counts"), [(True, {32}), (False, {62, 63, 64})])
def test_equal_names_are_paired_only_if_images_are_similar(tmp_path, derived_from_reals, expected_group_counts):
    for number in range(32):
        fake = make_portrait(100 + number).copy()
        if derived_from_reals:
            fake[:, :48] = make_portrait(number)[:, :48]
        save_image(tmp_path / f"in/real/{number}.png", make_portrait(number))
        save_image(tmp_path / f"in/fake/fake_{number}.png", fake)
    shards = build(tmp_path / "in", tmp_path / "out", replace(CROP_OPTIONS, size=64))
    assert len(set(shards.samples["group"])) in expected_group_counts
