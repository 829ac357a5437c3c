import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from faceshards.build import PartsPending, ShardOptions, build
from faceshards.errors import UserError
from faceshards.grouping.audit import audit_shard_set
from faceshards.grouping.shortcuts import measure_shortcuts
from faceshards.shardset import ShardSet
from faceshards.store.manifest import VIDEO_DTYPE
from shards.shard_media import (
    get_splits_by_name,
    make_portrait,
    make_texture,
    save_image,
    save_video,
    touch_files,
    write_texture_images,
)
from supcon_mpl.cli import main

CROPPED_OPTIONS = ShardOptions(size=32, cropped=True)
TRAIN, VAL, TEST = range(3)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_texture_images(tmp_path_factory.mktemp("images"), 40)


@pytest.fixture(scope="module")
def reference(image_directory, tmp_path_factory):
    return build(image_directory, tmp_path_factory.mktemp("reference"), CROPPED_OPTIONS)


def get_finding_details(shards, kind):
    return " ".join(finding.detail for finding in audit_shard_set(shards).findings if finding.kind == kind)


def test_invalid_files_are_skipped_and_unusual_filenames_work(tmp_path):
    source = tmp_path / "in"
    valid_names = ["real/a b.v2.JPG", "real/лицо 顔.webp", os.fsdecode(b"fake/caf\xe9.png")]
    for seed, name in enumerate(valid_names):
        save_image(source / name, make_portrait(seed))
    save_image(source / "real/wall.png", np.zeros((90, 90, 3), np.uint8))
    save_image(source / "real/dot.png", np.zeros((1, 1, 3), np.uint8))
    touch_files(source, "real/empty.jpg", "real/._a.jpg", "fake/Thumbs.db", "fake/empty.mp4")
    (source / "fake/text.mp4").write_text("not a video")
    (source / "fake/gone.mp4").symlink_to(tmp_path / "nowhere")
    shards = build(source, tmp_path / "out", ShardOptions(size=32))
    assert set(get_splits_by_name(shards)) == {*valid_names[:2], "fake/caf\\udce9.png"}
    assert {skip.path: skip.reason.partition(":")[0] for skip in shards.skipped} == {
        "real/wall.png": "no face found",
        "real/dot.png": "no face found",
        "real/empty.jpg": "empty file",
        "fake/empty.mp4": "cannot decode the video",
        "fake/text.mp4": "cannot decode the video",
        "fake/gone.mp4": "cannot read the file",
    }


def test_build_fails_without_any_face(tmp_path):
    save_image(tmp_path / "in/real/wall.png", np.zeros((90, 90, 3), np.uint8))
    with pytest.raises(UserError, match=r"no face found, such as real/wall\.png.*--cropped"):
        build(tmp_path / "in", tmp_path / "out")
    assert len(build(tmp_path / "in", tmp_path / "out", CROPPED_OPTIONS).samples) == 1


def test_label_does_not_affect_pixels(tmp_path):
    for kind in ("real", "fake"):
        save_video(tmp_path / f"in/{kind}/a.mp4", [make_portrait(0)])
    shards = build(tmp_path / "in", tmp_path / "out")
    assert set(shards.samples["label"]) == {0, 1} and shards.read_jpeg(0) == shards.read_jpeg(1)


def test_overwrite_requires_flag_and_preserves_untracked_files(image_directory, tmp_path):
    output_directory = tmp_path / "out"
    fingerprint = build(image_directory, output_directory, CROPPED_OPTIONS).manifest.fingerprint
    with pytest.raises(UserError, match="already contains a finished"):
        build(image_directory, output_directory, CROPPED_OPTIONS)
    with pytest.raises(UserError, match="contains other files"):
        build(image_directory, touch_files(tmp_path / "user", "thesis.tex"), replace(CROPPED_OPTIONS, overwrite=True))
    with pytest.raises(UserError, match="no face was extracted"):
        build(touch_files(tmp_path / "broken", "a.jpg"), output_directory, replace(CROPPED_OPTIONS, overwrite=True))
    assert ShardSet(output_directory).manifest.fingerprint == fingerprint
    touch_files(output_directory, "notes.txt")
    build(image_directory, output_directory, replace(CROPPED_OPTIONS, overwrite=True, split="test"))
    assert [path.name for path in output_directory.glob("*.tar")] == ["test-00000.tar"]
    assert (output_directory / "notes.txt").exists()


KILLED_RUN_SCRIPT = """
import os, signal, sys
from faceshards.store import extraction_log
from faceshards.build import ShardOptions, build
extraction_log.SYNC_INTERVAL_SECONDS = 0
def kill_process(stage, completed, total):
    if completed == 30:
        os.kill(os.getpid(), signal.SIGKILL)
build(*sys.argv[1:], ShardOptions(size=32, cropped=True), kill_process)
"""


def test_killed_run_resumes_to_identical_set(image_directory, reference, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, image_directory, tmp_path]).returncode == -9
    with next(tmp_path.glob("unfinished/*.jsonl")).open("a") as lines:
        lines.write('{"stamp": 12')
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path)
    progress_calls = []
    shards = build(image_directory, tmp_path, CROPPED_OPTIONS, lambda *step: progress_calls.append(step))
    assert progress_calls[0] == ("Finding faces", 30, 80)
    assert shards.manifest.fingerprint == reference.manifest.fingerprint
    assert not (tmp_path / "unfinished").exists()


def test_run_interrupted_while_writing_is_unfinished(image_directory, reference, tmp_path):
    def interrupt_writing(stage, completed, total):
        if stage == "Writing shards":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(image_directory, tmp_path, replace(CROPPED_OPTIONS, size=48), interrupt_writing)
    with pytest.raises(UserError, match="unfinished"):
        ShardSet(tmp_path)
    # Faces extracted at another size are not reused.
    assert build(image_directory, tmp_path, CROPPED_OPTIONS).manifest.fingerprint == reference.manifest.fingerprint


def test_parts_and_worker_processes_build_identical_set(image_directory, reference, tmp_path):
    for part in (3, 1):
        with pytest.raises(PartsPending):
            build(image_directory, tmp_path, replace(CROPPED_OPTIONS, part=(part, 3)))
    shards = build(image_directory, tmp_path, replace(CROPPED_OPTIONS, part=(2, 3), workers=5))
    assert shards.manifest.fingerprint == reference.manifest.fingerprint


def test_groups_match_across_sets_by_content_not_name(image_directory, reference, tmp_path):
    save_image(tmp_path / "in/real/0.png", make_texture(5000))
    save_image(tmp_path / "in/fake/renamed_fake.png", make_texture(5001))
    shutil.copy(image_directory / "real/7.png", tmp_path / "in/real/renamed.png")
    other = build(tmp_path / "in", tmp_path / "out", CROPPED_OPTIONS)
    shared = reference.samples[reference.shares_group(other.identities(np.arange(3)))]
    assert set(reference.get_video_names(shared["video"])) == {"real/7.png", "fake/7_fake.png"}


def test_resized_and_recompressed_copy_matches_across_sets(image_directory, reference, tmp_path):
    save_image(tmp_path / "in/real/7.png", make_texture(5000))
    with Image.open(image_directory / "real/3.png") as original:
        original.resize((original.width * 3 // 2, original.height * 3 // 2)).save(tmp_path / "in/real/copy.jpg")
    other = build(tmp_path / "in", tmp_path / "out", CROPPED_OPTIONS)
    shared = reference.samples[reference.shares_group(other.identities(np.arange(2)))]
    assert set(reference.get_video_names(shared["video"])) == {"real/3.png", "fake/3_fake.png"}


@pytest.fixture
def celebdf(tmp_path):
    names = [f"Celeb-real/id{n}_0000" for n in range(4)] + [f"Celeb-synthesis/id0_id{n}_0000" for n in (1, 2)]
    for seed, name in enumerate(names):
        save_video(tmp_path / f"in/{name}.mp4", [make_texture(seed)])
    (tmp_path / "in/List_of_testing_videos.txt").write_text(f"1 {names[1]}.mp4\n0 {names[4]}.mp4\n")
    return tmp_path / "in"


def test_training_videos_that_collide_with_a_test_list_are_dropped(celebdf, tmp_path):
    shards = build(celebdf, tmp_path / "out", CROPPED_OPTIONS)
    assert sorted(get_splits_by_name(shards).values()) == [TRAIN, VAL, TEST, TEST]
    assert {skip.path for skip in shards.skipped} == {
        "Celeb-real/id0_0000.mp4",
        "Celeb-synthesis/id0_id2_0000.mp4",
    }
    assert "2 of 6 inputs were dropped" in get_finding_details(shards, "leak")

    published = build(celebdf, tmp_path / "published", replace(CROPPED_OPTIONS, as_published=True))
    assert published.manifest.as_published and len(published.samples) == 6
    assert "kept as published: 2 " in get_finding_details(published, "leak")

    # Different files in another set match the same groups by their official ids.
    save_video(tmp_path / "more/Celeb-synthesis/id1_id9_0000.mp4", [make_texture(77)])
    more = build(tmp_path / "more", tmp_path / "more-out", CROPPED_OPTIONS)
    assert more.shares_group(shards.identities(shards.samples["split"] == TEST)).all()
    assert not more.shares_group(shards.identities(shards.samples["split"] == TRAIN)).any()


def test_near_duplicate_is_detected_and_does_not_leak(tmp_path):
    for seed in range(8):
        save_image(tmp_path / f"in/{'train' if seed < 5 else 'test'}/real/{seed}.png", make_portrait(seed, 256))
    save_image(tmp_path / "in/test/real/duplicate.jpg", make_portrait(2, 150), quality=60)
    shards = build(tmp_path / "in", tmp_path / "out", ShardOptions(size=64))
    details = get_finding_details(shards, "leak")
    assert "train/real/2.png" in details and "duplicate.jpg" in details
    assert [skip.path for skip in shards.skipped] == ["train/real/2.png"]


def test_shortcut_and_imbalanced_skips_are_reported(reference, tmp_path):
    assert not audit_shard_set(reference).findings
    for number in range(20):
        save_image(tmp_path / f"in/real/{number}.jpg", make_texture(number), quality=75)
        save_image(tmp_path / f"in/fake/{number}.jpg", make_texture(100 + number), quality=98)
    touch_files(tmp_path / "in/fake", *(f"{number}.jpg" for number in range(50, 58)))
    shards = build(tmp_path / "in", tmp_path / "out", CROPPED_OPTIONS)
    assert [shortcut.trait for shortcut in audit_shard_set(shards).shortcuts if shortcut.flagged] == ["JPEG quality"]
    assert "0 of 20 real and 8 of 28 fake" in get_finding_details(shards, "shortcut")


@pytest.mark.parametrize(
    ("field", "trait"),
    [("width", "source size"), ("codec", "codec"), ("face_size", "face size"), (None, None)],
)
def test_only_the_differing_field_is_flagged_as_shortcut(field, trait):
    rng, label = np.random.default_rng(0), np.arange(200) % 2
    videos = np.zeros(200, VIDEO_DTYPE)
    videos["width"], videos["face_size"] = rng.integers(400, 600, 200), rng.normal(300, 50, 200)
    videos["codec"] = rng.choice(["h264", "mpeg4"], 200)
    if field:
        videos[field][label == 1] = "mpeg4" if field == "codec" else videos[field][label == 1] * 0.75
    flagged = [shortcut.trait for shortcut in measure_shortcuts(videos, label, np.arange(200) // 2) if shortcut.flagged]
    assert flagged == ([trait] if trait else [])


def test_shard_and_inspect_commands(tmp_path, capsys):
    source, output_directory = write_texture_images(tmp_path / "in"), str(tmp_path / "in/shards")
    touch_files(source, "real/[bold]x.png")
    main(["shard", str(source), "--out", output_directory, "--cropped", "--size", "32", "--frames", "all"])
    assert "16 faces of 32 px" in capsys.readouterr().out
    main(["inspect", output_directory])
    assert "skipped real/[bold]x.png: empty file" in capsys.readouterr().out
    main(["inspect", output_directory, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert sum(count["samples"] for count in report["counts"]) == 16 and report["findings"] == []
    assert all(np.ptp(Image.open(f"{output_directory}/sheets/{kind}.png")) for kind in ("real", "fake"))
    # Contact sheets are not scanned as inputs.
    main(["shard", str(source), "--out", output_directory, "--cropped", "--overwrite"])
    assert len(ShardSet(output_directory).skipped) == 1
    with pytest.raises(SystemExit) as exit_info:
        main(["shard", str(source), "--out", output_directory, "--size", "3"])
    assert exit_info.value.code == 2
