import io
import json
import shutil
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

from faceshards.errors import UserError
from faceshards.faces import mtcnn
from faceshards.grouping.audit import audit_shard_set
from faceshards.hashing import hash_text
from faceshards.shardset import SPLITS, ShardSet
from faceshards.store.manifest import IDENTITY_DTYPE, SAMPLE_DTYPE, VIDEO_DTYPE
from support.servers import WholeFileHandler, serve


def test_every_split_has_every_domain_and_groups_are_disjoint(toy_shards):
    samples = toy_shards.samples
    assert toy_shards.manifest.synthetic
    assert toy_shards.manifest.domains == ["real", "blur", "grid", "lipsync", "swap"]
    assert len(samples) >= 0.98 * 12 * 5 * 4
    assert len(np.unique(samples[["split", "domain"]])) == 3 * 5
    assert len(np.unique(samples[["group", "split"]])) == len(np.unique(samples["group"])) == 12
    assert ((samples["domain"] == 0) == (samples["label"] == 0)).all()


def test_each_tar_contains_one_shuffled_split(toy_shards):
    assert len(toy_shards.manifest.tars) > 3
    for tar_index, tar in enumerate(toy_shards.manifest.tars):
        rows = toy_shards.samples[toy_shards.samples["tar"] == tar_index]
        assert set(rows["split"]) == {SPLITS.index(tar.split)}
        assert (np.diff(rows["offset"]) > 0).all()
        assert (np.diff(rows["video"]) != 0).mean() > 0.6


def test_webdataset_records_match_metadata_arrays(toy_shards):
    tars = [toy_shards.get_tar_location(tar_index) for tar_index in range(len(toy_shards.manifest.tars))]
    records = list(webdataset.WebDataset(tars, shardshuffle=False))
    samples = toy_shards.samples
    assert [sample["__key__"] for sample in records] == toy_shards.keys(np.arange(len(samples)))
    assert [int(sample["cls"]) for sample in records] == samples["label"].tolist()
    assert [json.loads(sample["json"])["video"] for sample in records] == toy_shards.get_video_names(samples["video"])
    assert all(sample["jpg"] == toy_shards.read_jpeg(row) for row, sample in enumerate(records))
    assert Path(tars[0]).read_bytes()[257:265] == tarfile.POSIX_MAGIC


def test_dali_reads_and_decodes_every_sample_through_the_index(toy_shards):
    dali = pytest.importorskip("nvidia.dali")
    tars = [toy_shards.get_tar_location(tar_index) for tar_index in range(len(toy_shards.manifest.tars))]

    @dali.pipeline_def(batch_size=len(toy_shards.samples), num_threads=1, device_id=None)
    def create_pipeline():
        indexes = [tar.removesuffix(".tar") + ".idx" for tar in tars]
        jpeg, label = dali.fn.readers.webdataset(
            paths=tars, index_paths=indexes, ext=["jpg", "cls"], missing_component_behavior="error"
        )
        return dali.fn.decoders.image(jpeg), label

    images, labels = create_pipeline().run()
    assert [int(bytes(label)) for label in labels.as_array()] == toy_shards.samples["label"].tolist()
    expected = [Image.open(io.BytesIO(toy_shards.read_jpeg(row))) for row in range(len(toy_shards.samples))]
    assert np.abs(images.as_array().astype(int) - np.array(expected)).max() <= 2


def test_remote_set_matches_local_set(toy_shards):
    with serve(WholeFileHandler, toy_shards.location) as server:
        remote = ShardSet(server.url + "/")
        assert remote.remote and remote.manifest == toy_shards.manifest
        assert remote.samples.tobytes() == toy_shards.samples.tobytes()
        assert remote.read_jpeg(70) == toy_shards.read_jpeg(70)
        assert audit_shard_set(remote).counts == audit_shard_set(toy_shards).counts
        streamed = webdataset.WebDataset(remote.get_tar_location(0), shardshuffle=False)
        assert sum(1 for _ in streamed) == remote.manifest.tars[0].samples
        with pytest.raises(UserError, match="404"):
            ShardSet(server.url + "/elsewhere")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("val-00000.tar", None, "val-00000.tar is missing"),
        ("test-00000.tar", b"cut short", "test-00000.tar has 9 bytes instead of"),
        ("samples.npy", b"", "samples.npy is missing or damaged"),
        ("manifest.json", b'{"format_version": 2}', "upgrade"),
        ("manifest.json", b"[", "not a manifest"),
        ("manifest.json", None, "external WebDataset shards; import them with `supcon-mpl shard"),
    ],
)
def test_corruption_error_names_the_file(toy_shards, tmp_path, file, content, message):
    directory = Path(shutil.copytree(toy_shards.location, tmp_path / "copy"))
    (directory / file).unlink() if content is None else (directory / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        ShardSet(directory)


def test_missing_shards(tmp_path):
    with pytest.raises(UserError, match="no shards at"):
        ShardSet(tmp_path / "absent")
    with pytest.raises(UserError, match="not a shard set"):
        ShardSet(tmp_path)


def test_a_version_1_set_stays_readable(tmp_path):
    """Use literal schemas, so that a change to the format's code cannot change this test too."""
    manifest = {
        "format_version": 1,
        "size": 64,
        "margin": 1.3,
        "alignment": "mtcnn-upright-1",
        "jpeg_quality": 95,
    }
    manifest |= {"fingerprint": "f", "layouts": ["folders"], "frames": 32, "cropped": False, "seed": 0}
    manifest |= {"synthetic": False, "as_published": False, "domains": ["real"], "notes": [], "findings": []}
    manifest["tars"] = [{"name": "test-00000.tar", "split": "test", "samples": 1, "bytes": 6}]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "skipped.json").write_text('[{"path": "b", "reason": "empty file", "label": 0, "broken": true}]')
    (tmp_path / "test-00000.tar").write_bytes(b"..face")
    index_fields = {"tar": "<i4", "offset": "<i8", "size": "<i4", "crc32": "<u4"}
    index_fields |= {"label": "i1", "split": "i1", "domain": "<i2"}
    sample = [
        *index_fields.items(),
        ("video", "<i4"),
        ("group", "<i4"),
        ("frame", "<i4"),
        ("landmarks", "<f4", (5, 2)),
    ]
    video = [
        ("name_start", "<i8"),
        ("name_end", "<i8"),
        ("width", "<i4"),
        ("height", "<i4"),
        ("codec", "S16"),
    ]
    video += [("jpeg_quality", "<i2"), ("face_size", "<f4")]
    identity = [("identity", "<u8"), ("signature", "<u8", (2, 4)), ("group", "<i4")]
    np.save(
        tmp_path / "samples.npy",
        np.array([(0, 2, 4, zlib.crc32(b"face"), 0, 2, 0, 0, 3, 17, np.nan)], sample),
    )
    np.save(tmp_path / "videos.npy", np.array([(0, 5, 640, 480, b"h264", 0, 99)], video))
    np.save(tmp_path / "names.npy", np.frombuffer(b"a.mp4", np.uint8))
    np.save(tmp_path / "identities.npy", np.array([(0xEACF018FBF1678BA, 0, 3)], identity))

    shards = ShardSet(tmp_path)
    first = np.array([0])
    assert (shards.read_jpeg(0), shards.keys(first), shards.get_video_names(first)) == (
        b"face",
        ["0000000_000017"],
        ["a.mp4"],
    )
    assert shards.shares_group(np.array([(hash_text("abc"), 0, 0)], identity)).all()
    assert audit_shard_set(shards).counts[0].split == "test"
    assert [np.dtype(fields) for fields in (sample, video, identity)] == [SAMPLE_DTYPE, VIDEO_DTYPE, IDENTITY_DTYPE]


def test_modified_detector_weights_are_not_unpickled(monkeypatch):
    monkeypatch.setitem(mtcnn.WEIGHT_SHA256, "pnet", "0" * 64)
    with pytest.raises(UserError, match="unexpected SHA-256"):
        mtcnn.VerifiedMtcnn()


def test_shardset_imports_no_heavy_library():
    code = "import sys, faceshards.shardset; print({'torch', 'av', 'cv2', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
