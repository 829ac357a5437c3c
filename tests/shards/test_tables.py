"""User-written CSV files, and WebDataset tars from other tools."""

import pickle

import pytest
import webdataset

from faceshards.build import ShardOptions, build
from faceshards.errors import UserError
from faceshards.layouts import scan_source
from faceshards.media.images import encode_jpeg
from shards.shard_media import make_texture, save_image, touch_files

CROP_OPTIONS = ShardOptions(size=32, cropped=True)
CSV_ROWS = [
    "m/é 1.png,real,,g1,train",
    "m/2.png,fake,gan,g1,train",
    "m/3.png,real,,g2,test",
    "m/4.png,fake,gan,g3,",
]
CANONICAL_CSV = "\n".join(["path,label,domain,group,split", *CSV_ROWS, ""])


def test_csv_dialects_produce_identical_shards(tmp_path):
    for index, row in enumerate(CSV_ROWS):
        save_image(tmp_path / row.partition(",")[0], make_texture(index))
    csv_variants = [
        CANONICAL_CSV,
        CANONICAL_CSV.replace("é", "e\u0301"),
        "\ufeff" + CANONICAL_CSV.replace(",", ";").replace("\n", "\r\n"),
        "My videos,,,,\n,,,,\n" + CANONICAL_CSV.replace("\n", "\n,,,,\n"),
        CANONICAL_CSV.replace(",", "\t").replace("path\tlabel", "File Name\tLABEL").replace("real", "Real"),
        CANONICAL_CSV.replace(",", " , ").replace("m/", ".\\m\\").replace("real", "0").replace("fake", "1.0"),
        "\n".join(["sep=,", "path,label,domain,group,split", *reversed(CSV_ROWS), CSV_ROWS[0]]),
    ]
    shard_sets = []
    for index, text in enumerate(csv_variants):
        (tmp_path / "list.csv").write_bytes(text.encode())
        shard_sets.append(build(tmp_path / "list.csv", tmp_path / f"out{index}", CROP_OPTIONS))
    assert len({shards.manifest.fingerprint for shards in shard_sets}) == 1
    assert shard_sets[0].manifest.domains == ["real", "gan"] and len(set(shard_sets[0].samples["group"])) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name,label\na.mp4,real", "no column named path"),
        (b"path,label\n", "no rows"),
        (b"path,label\na.mp4,TRUE", "line 2: the label 'TRUE' is not known"),
        (b"path,label,split\na.mp4,real,later", "the split 'later'"),
        (b"path,label\na.mp4,real\na.mp4,fake", "line 3, lists a.mp4 again"),
        (b"path,label\nreal/a.mp4,1", "here means fake"),
        (b"path,label\na,b.mp4,real", "more fields than the header"),
        ("path,label\né.mp4,real".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_invalid_csv_raises_user_error(tmp_path, text, message):
    (tmp_path / "list.csv").write_bytes(text)
    with pytest.raises(UserError, match=message):
        scan_source(tmp_path / "list.csv")


def test_text_labels_override_numeric_labels_and_missing_files_are_skipped(tmp_path):
    (touch_files(tmp_path, "a.mp4") / "list.csv").write_text(",label,label_str,path\n0,1,real,a.mp4\n1,0,fake,b.mp4\n")
    listing = scan_source(tmp_path)
    assert [(source.name, source.label) for source in listing.sources] == [("a.mp4", 0)]
    assert [skip.path for skip in listing.skipped] == ["b.mp4"]


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("with_json", [True, False])
def test_external_tars_are_grouped_validated_and_never_unpickled(tmp_path, with_json):
    with webdataset.TarWriter(str(touch_files(tmp_path, "in/a.tar") / "in/a.tar"), encoder=False) as tar:
        for index in range(24):
            clip = f"clip{index // 4}_fake" if index // 2 % 2 else f"clip{index // 4}"
            sample = {"__key__": f"{clip}_{index % 2}", "jpg": encode_jpeg(make_texture(index), 90)}
            sample |= {"cls": b"%d" % (index // 2 % 2), "pyd": pickle.dumps(TouchOnUnpickle(tmp_path / "unpickled"))}
            tar.write(
                sample | ({"__key__": str(index), "json": b'{"video": "%b"}' % clip.encode()} if with_json else {})
            )
        tar.write({"__key__": "bad", "jpg": b"not an image", "cls": b"0"})
    shards = build(tmp_path / "in", tmp_path / "out", CROP_OPTIONS)
    assert (len(shards.samples), len(shards.videos), len(set(shards.samples["group"]))) == (24, 12, 6)
    assert shards.samples["label"].sum() == 12
    assert [skip.reason for skip in shards.skipped] == ["not an image in a known format"]
    assert not (tmp_path / "unpickled").exists()
