"""Synthetic directory trees of the public datasets. Scanning does not open videos, so the files are empty."""

import json
from collections import Counter

import numpy as np
import pytest

from faceshards.errors import UserError
from faceshards.layouts import scan_source
from faceshards.options import ShardOptions
from faceshards.shardset import SPLITS
from shards.shard_media import make_texture, save_image, touch_files

TRAIN, VAL, TEST, TRAIN_OR_VAL = ("train",), ("val",), ("test",), ("train", "val")


def get_rows_by_name(listing):
    return {source.name: (source.label, source.domain, source.ids, source.splits) for source in listing.sources}


def are_linked(listing, *names):
    return bool(
        set.intersection(
            *({*source.ids, *source.links} for name in names for source in listing.sources if source.name == name)
        )
    )


def has_note(listing, text):
    return any(text in note for note in listing.notes)


def write_frames(directory, seed=0, width=64):
    for number in (0, 10, 100, 20):
        save_image(directory / f"{number:03d}.png", np.roll(make_texture(seed, width), number % 3, axis=1))


@pytest.fixture
def ffpp_root(tmp_path):
    for compression in ("c23", "c40"):
        touch_files(tmp_path, *(f"original_sequences/youtube/{compression}/videos/00{n}.mp4" for n in range(6)))
        for method in ("Deepfakes", "FaceShifter"):
            names = ("000_003", "003_000", "001_004", "002_005")
            touch_files(tmp_path, *(f"manipulated_sequences/{method}/{compression}/videos/{n}.mp4" for n in names))
    return touch_files(tmp_path, "manipulated_sequences/Deepfakes/masks/videos/000_003.mp4")


def test_faceforensics(ffpp_root):
    assert has_note(scan_source(ffpp_root), f"should be in {ffpp_root}")
    assert has_note(scan_source(ffpp_root), "mixes the compressions c23, c40")
    for split, pair in zip(SPLITS, (["000", "003"], ["001", "004"], ["005", "002"]), strict=True):
        (ffpp_root / f"{split}.json").write_text(json.dumps([pair]))
    listing = scan_source(ffpp_root, ShardOptions(compression="c40"))
    assert Counter(source.domain for source in listing.sources) == {
        "real": 6,
        "Deepfakes": 4,
        "FaceShifter": 4,
    }
    actual = get_rows_by_name(listing)
    assert actual["original_sequences/youtube/c40/videos/004.mp4"] == (0, "real", ("ffpp/004",), VAL)
    fake = 1, "FaceShifter", ("ffpp/002", "ffpp/005"), TEST
    assert actual["manipulated_sequences/FaceShifter/c40/videos/002_005.mp4"] == fake
    assert (
        get_rows_by_name(scan_source(ffpp_root / "manipulated_sequences/FaceShifter/c23"))["videos/002_005.mp4"] == fake
    )
    (ffpp_root / "val.json").write_text('{"001": 1}')
    with pytest.raises(UserError, match=r"val\.json is not a list of pairs"):
        scan_source(ffpp_root)


def test_deepfakedetection_is_assigned_to_test(tmp_path):
    real = "original_sequences/actors/c23/videos/01__exit_phone_room.mp4"
    fake = "manipulated_sequences/DeepFakeDetection/c23/videos/01_02__exit_phone_room__YVGY8LOK.mp4"
    ids = ("dfd/01/exit_phone_room",)
    actual = get_rows_by_name(scan_source(touch_files(tmp_path, real, fake)))
    assert actual == {real: (0, "real", ids, TEST), fake: (1, "DeepFakeDetection", ids, TEST)}


def test_celebdf_labels_come_from_directories_not_the_test_list(tmp_path):
    names = "Celeb-real/id1_0007.mp4", "Youtube-real/videos/00170.mp4", "Celeb-synthesis/id1_id0_0007.mp4"
    assert has_note(scan_source(touch_files(tmp_path, *names)), "List_of_testing_videos.txt should be in")
    test_list = b"1 YouTube-real/00170.mp4\r\n0 Celeb-synthesis/id1_id0_0007.mp4\r\n1 Celeb-real/id9_0000.mp4"
    (tmp_path / "List_of_testing_videos.txt").write_bytes(test_list)
    assert get_rows_by_name(scan_source(tmp_path)) == {
        names[0]: (0, "real", ("celebdf/id1_0007",), TRAIN_OR_VAL),
        names[1]: (0, "real", ("celebdf/00170",), TEST),
        names[2]: (1, "Celeb-DF", ("celebdf/id1_0007",), TEST),
    }


def test_dfdc(tmp_path):
    part = touch_files(tmp_path / "dfdc_train_part_7", "f.mp4", "r.mp4", "stray.mp4")
    metadata = {"f.mp4": {"label": "FAKE", "original": "r.mp4"}, "r.mp4": {"label": "REAL", "original": None}}
    (part / "metadata.json").write_text(json.dumps(metadata | {"absent.mp4": {"label": "FAKE"}}))
    assert get_rows_by_name(scan_source(part))["f.mp4"] == (1, "DFDC", ("dfdc/f", "dfdc/r"), SPLITS)
    (touch_files(tmp_path / "test", "aalscayrfi.mp4") / "labels.csv").write_text("filename,label\naalscayrfi.mp4,1\n")
    listing = scan_source(tmp_path)
    assert get_rows_by_name(listing)["test/aalscayrfi.mp4"] == (1, "DFDC", ("dfdc/aalscayrfi",), TEST)
    assert get_rows_by_name(listing)["dfdc_train_part_7/r.mp4"] == (0, "real", ("dfdc/r",), TRAIN_OR_VAL)
    assert [skip.path for skip in listing.skipped] == ["dfdc_train_part_7/stray.mp4"]


def test_dfdc_preview(tmp_path):
    real, fake = "original_videos/10/10_A_001.mp4", "method_B/10/10_A/12_10_A_001.mp4"
    (touch_files(tmp_path, real, fake) / "dataset.json").write_text(
        json.dumps({n: {"set": "test"} for n in (real, fake)})
    )
    ids = "dfdcp/10", "dfdcp/10_a_001"
    assert get_rows_by_name(scan_source(tmp_path)) == {real: (0, "real", ids, TEST), fake: (1, "DFDCP-B", ids, TEST)}


def test_deeperforensics_takes_its_reals_from_faceforensics(tmp_path):
    fake, real = "manipulated_videos/end_to_end/000_M101.mp4", "original_sequences/youtube/c23/videos/000.mp4"
    touch_files(tmp_path, fake, real, "source_videos/M004/BlendShape/M004_BlendShape.mp4", "lists/splits/test.txt")
    (tmp_path / "lists/splits/test.txt").write_text("000_M101.mp4\n")
    assert get_rows_by_name(scan_source(tmp_path)) == {
        fake: (1, "DeeperForensics-end_to_end", ("ffpp/000",), TEST),
        real: (0, "real", ("ffpp/000",), SPLITS),
    }


def test_celeba_partition_digit_is_the_split(tmp_path):
    touch_files(tmp_path, "img_align_celeba/000001.jpg", "img_align_celeba/162771.jpg")
    (tmp_path / "list_eval_partition.csv").write_text("image_id,partition\n000001.jpg,0\n162771.jpg,1\n")
    (tmp_path / "identity_CelebA.txt").write_text("000001.jpg 2880\n162771.jpg 14\n")
    actual = get_rows_by_name(scan_source(tmp_path / "img_align_celeba"))
    assert actual["162771.jpg"] == (0, "real", ("celeba/162771", "celeba/person/14"), VAL)


def test_ffhq_and_stylegan(tmp_path):
    names = (
        "images1024x1024/00000/00001.png",
        "images1024x1024/60000/60000.png",
        "stylegan2-psi-0.5/000000/1.png",
    )
    listing = scan_source(touch_files(tmp_path, *names, "stylegan3/datasets/ffhq/1.png"))
    assert get_rows_by_name(listing) == {
        names[0]: (0, "real", ("ffhq/00001",), TRAIN_OR_VAL),
        names[1]: (0, "real", ("ffhq/60000",), TEST),
        names[2]: (1, "StyleGAN2", (), SPLITS),
    }
    assert len(listing.skipped) == 1


def test_class_directories_override_dataset_names(tmp_path):
    root = touch_files(tmp_path / "stylegan2", "real/1.png", "fake/ffhq/00002.png", "fake/real/3.png")
    assert {name: row[0] for name, row in get_rows_by_name(scan_source(root)).items()} == {
        "real/1.png": 0,
        "fake/ffhq/00002.png": 1,
    }


def test_deepfakebench_and_df40_frames(tmp_path):
    method = "FaceForensics++/manipulated_sequences/Deepfakes/c23"
    expected = {
        f"{method}/frames/000_003": (1, "Deepfakes", ("ffpp/000", "ffpp/003"), SPLITS),
        "Celeb-DF-v2/Celeb-real/frames/id0_0000": (0, "real", ("celebdf/id0_0000",), SPLITS),
        "DF40/blendface/cdf/frames/id0_id1_0000": (1, "blendface", ("celebdf/id0_0000",), TEST),
        "DF40/DiT/cdf/Fake_from_Celeb-real/id0_0000": (1, "DiT", ("celebdf/id0_0000",), TEST),
        "DF40_train/VQGAN/440": (1, "VQGAN", ("ffpp/440",), TRAIN_OR_VAL),
    }
    for name in [*expected, f"{method}/masks/000_003"]:
        write_frames(tmp_path / name)
    touch_files(tmp_path, "DF40/stargan/real/a.jpg", "DF40/stargan/fake/a.jpg")
    listing = scan_source(tmp_path)
    single_images = {
        "DF40/stargan/real/a.jpg": (0, "real", (), TEST),
        "DF40/stargan/fake/a.jpg": (1, "stargan", (), TEST),
    }
    assert get_rows_by_name(listing) == expected | single_images
    assert listing.sources[0].cropped and [image.frame for image in listing.sources[0].images] == [0, 10, 20, 100]


def test_full_frames_are_not_treated_as_crops(tmp_path):
    write_frames(tmp_path / "original_sequences/youtube/c23/frames/000", width=96)
    assert not scan_source(tmp_path).sources[0].cropped


@pytest.mark.parametrize(
    ("real", "fake"),
    [("0007", "0007_fake"), ("000", "000_003"), ("003", "000_003"), ("id1_0007", "id1_id0_0007")],
)
def test_names_pair_fakes_with_their_reals(tmp_path, real, fake):
    listing = scan_source(touch_files(tmp_path, f"Real/{real}.mp4", "Real/00070.mp4", f"FAKE/gan/{fake}.MP4"))
    assert are_linked(listing, f"Real/{real}.mp4", f"FAKE/gan/{fake}.MP4")
    assert not are_linked(listing, "Real/00070.mp4", f"FAKE/gan/{fake}.MP4")
    assert get_rows_by_name(listing)[f"FAKE/gan/{fake}.MP4"][:3] == (1, "gan", ())


def test_unpaired_fakes_are_reported(tmp_path):
    assert has_note(scan_source(touch_files(tmp_path, "real/a.mp4", "fake/b.mp4")), "Names pair none")


def test_names_are_not_linked_across_splits_that_restart_numbering(tmp_path):
    names = "train/real/1.mp4", "train/fake/1.mp4", "test/real/1.mp4", "test/fake/1.mp4"
    listing = scan_source(touch_files(tmp_path, *names))
    assert [get_rows_by_name(listing)[name][3] for name in names] == [TRAIN_OR_VAL, TRAIN_OR_VAL, TEST, TEST]
    assert are_linked(listing, *names[:2]) and not are_linked(listing, names[0], names[3])


def test_frames_are_distinguished_from_unrelated_images(tmp_path):
    for number in range(4):
        write_frames(tmp_path / f"real/clip{number}", number)
        save_image(tmp_path / f"fake/gan/{number}.png", make_texture(number))
    assert Counter((source.domain, len(source.images)) for source in scan_source(tmp_path).sources) == {
        ("real", 4): 4,
        ("gan", 1): 4,
    }
    assert len(scan_source(tmp_path, ShardOptions(image_folders="stills")).sources) == 20


def test_frames_in_a_flat_directory_are_grouped_into_videos(tmp_path):
    for clip in range(3):
        for frame in range(3):
            save_image(tmp_path / f"real/clip{clip}_frame{frame}.jpg", make_texture(clip))
    assert {source.name: len(source.images) for source in scan_source(tmp_path).sources} == {
        f"real/clip{n}": 3 for n in range(3)
    }


def test_album_directory_is_one_group(tmp_path):
    for number in range(24):
        save_image(tmp_path / f"fake/person{number // 2}/{number % 2}.png", make_texture(number))
    listing = scan_source(tmp_path)
    assert are_linked(listing, "fake/person3/0.png", "fake/person3/1.png")
    assert not are_linked(listing, "fake/person3/0.png", "fake/person4/0.png")
    assert {source.domain for source in listing.sources} == {"fake"}


def test_directory_without_labels_is_an_unlabeled_pool(tmp_path):
    touch_files(tmp_path, "a.mp4", "deep/b.mov", "._a.mp4", "Thumbs.db", "__MACOSX/c.mp4", "more.ZIP")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    listing = scan_source(tmp_path)
    assert get_rows_by_name(listing) == dict.fromkeys(["a.mp4", "deep/b.mov"], (-1, "unlabeled", (), TRAIN))
    assert [skip.path for skip in listing.skipped] == ["more.ZIP"]


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("", None, "holds no videos or images"),
        ("absent", None, "does not exist"),
        ("", "ff", "no layout 'ff'"),
    ],
)
def test_invalid_source_or_layout_raises_user_error(tmp_path, name, layout, message):
    with pytest.raises(UserError, match=message):
        scan_source(tmp_path / name, ShardOptions(layout=layout))
