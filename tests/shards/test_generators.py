"""Domains inferred from generator directory names."""

import pytest

from faceshards.build import ShardOptions, build
from faceshards.layouts import scan_source
from shards.shard_media import make_texture, save_image, touch_files


@pytest.mark.parametrize(
    "domains",
    [
        {"A/train/fake/1.mp4": "A", "B/train/fake/2.mp4": "B", "A/train/real/1.mp4": "real"},
        {"train/A/1_fake/1.mp4": "A", "test/B/1_fake/2.mp4": "B", "train/A/0_real/1.mp4": "real"},
        {"download/A/fake/videos/1.mp4": "A", "download/real/1.mp4": "real"},
        {"A/fake/ann/1.mp4": "A", "B/fake/ann/1.mp4": "B", "A/real/ann/1.mp4": "real"},
        {"one/fake/A/1.mp4": "A", "one/fake/B/1.mp4": "B", "two/fake/1.mp4": "two", "one/real/1.mp4": "real"},
        {"fake/c23/A/1.mp4": "A", "fake/ann/Wav2Lip/1.mp4": "Wav2Lip", "real/1.mp4": "real"},
        {"Face2Face/1.mp4": "Face2Face", "sim_swap/test/1.mp4": "sim_swap", "real/1.mp4": "real"},
        {"SimSwap/fake/1.mp4": "SimSwap", "SimSwap/real/1.mp4": "real"},
        {"deepfakes/fake/1.mp4": "fake", "deepfakes/real/1.mp4": "real"},
        {"part_1/fake/1.mp4": "fake", "part_2/fake/2.mp4": "fake", "part_1/real/1.mp4": "real"},
    ],
)
def test_generator_directory_is_the_domain_at_any_depth(tmp_path, domains):
    assert {source.name: source.domain for source in scan_source(touch_files(tmp_path, *domains)).sources} == domains


def test_duplicated_reals_are_stored_once_and_grouped_with_their_fakes(tmp_path):
    for offset, method in ((100, "A"), (200, "B")):
        for index in range(4):
            save_image(tmp_path / f"in/{method}/real/{method}{index}.bmp", make_texture(index))
            save_image(tmp_path / f"in/{method}/fake/{method}{index}_fake.bmp", make_texture(offset + index))
        save_image(tmp_path / f"in/{method}/real/unique.bmp", make_texture(offset + 50))
    shards = build(tmp_path / "in", tmp_path / "out", ShardOptions(size=32, cropped=True, workers=1))
    groups = dict(zip(shards.get_video_names(shards.samples["video"]), shards.samples["group"].tolist(), strict=True))
    reals = [f"A/real/A{index}.bmp" for index in range(4)]
    assert sorted(name for name in groups if "/real/" in name) == [*reals, "A/real/unique.bmp", "B/real/unique.bmp"]
    assert shards.manifest.domains == ["real", "A", "B"]
    assert [groups[f"B/fake/B{index}_fake.bmp"] for index in range(4)] == [groups[name] for name in reals]
