"""From pixels to an export: a new generator is learned without labels, and is kept after its pool is deleted."""

import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import supcon_mpl
from faceshards.synthetic import FORGERY_FAMILIES, draw_portrait
from supcon_mpl.adaptation.analysis.pool_analysis import PoolVerdict
from supcon_mpl.inference.export import CalibratedDetector
from supcon_mpl.models.store import load_model

SETTINGS = {"runtime.precision": "fp32"}
MODEL = {
    "model.backbone": "test_vit",
    "model.pretrained": False,
    "model.size": 64,
    "model.readouts": ["mouth-1", "centre-1", "eyes-1"],
}
KNOWN_GENERATOR, NEW_GENERATOR, CROP_SIZE = "blur", "swap", 80


def draw_face(person, generator):
    rng = np.random.default_rng(person)
    portrait = draw_portrait(rng)
    pixels = FORGERY_FAMILIES[generator](portrait, rng) if generator else portrait
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize((CROP_SIZE, CROP_SIZE), Image.BILINEAR)


def write_faces(directory, people, generator=None):
    directory.mkdir(parents=True, exist_ok=True)
    for person in people:
        draw_face(person, generator).save(directory / f"person{person}x.png")


@pytest.fixture(scope="module")
def test_faces():
    generators = None, KNOWN_GENERATOR, NEW_GENERATOR
    faces = np.array([[np.asarray(draw_face(9000 + person, name)) for person in range(40)] for name in generators])
    return dict(zip(generators, torch.from_numpy(faces).permute(0, 1, 4, 2, 3).float(), strict=True))


@torch.no_grad()
def compute_aucs(run, test_faces):
    network = CalibratedDetector(load_model(run))
    reals, *fakes = map(network, test_faces.values())
    return [roc_auc_score(np.repeat([0, 1], 40), torch.cat([reals, scores])) for scores in fakes]


def test_generator_is_learned_without_labels_and_survives_later_months(test_faces, tmp_path):
    write_faces(tmp_path / "faces" / "real", range(100))
    write_faces(tmp_path / "faces" / "fake", range(100, 150), KNOWN_GENERATOR)
    supcon_mpl.shard(
        tmp_path / "faces", tmp_path / "shards", supcon_mpl.ShardOptions(CROP_SIZE, cropped=True, workers=1)
    )
    settings = SETTINGS | MODEL | {"data.labeled": tmp_path / "shards", "data.views": 1}
    base = supcon_mpl.train("probe", tmp_path / "base", settings)
    shutil.rmtree(tmp_path / "shards")
    known_before, new_before = compute_aucs(base, test_faces)

    write_faces(tmp_path / "january", range(1000, 1060))
    write_faces(tmp_path / "january", range(1060, 1100), NEW_GENERATOR)
    january = supcon_mpl.adapt(base, tmp_path / "january", tmp_path / "run", settings=SETTINGS, cropped=True)
    assert (january.findings.verdict, january.findings.labels) == (PoolVerdict.FAKES, 0)
    known_auc, new_auc = compute_aucs(january.run, test_faces)
    assert new_auc > new_before + 0.2
    assert known_auc > known_before - 0.02

    export = supcon_mpl.export(january.run, tmp_path / "export")
    faces = test_faces[NEW_GENERATOR]
    (scores,) = onnxruntime.InferenceSession(export / "model.onnx").run(None, {"faces": faces.numpy()})
    assert scores == pytest.approx(CalibratedDetector(load_model(export))(faces).detach().numpy(), abs=1e-3)
    for directory in (base, january.run, tmp_path / "january"):
        shutil.rmtree(directory)
    write_faces(tmp_path / "february", range(2000, 2012))
    february = supcon_mpl.adapt(export, tmp_path / "february", tmp_path / "later", settings=SETTINGS, cropped=True)
    assert february.findings.verdict == PoolVerdict.NOTHING
    assert compute_aucs(february.run, test_faces) == [known_auc, new_auc]
