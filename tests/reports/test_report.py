import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from faceshards.shardset import ShardSet
from supcon_mpl import api
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError


@pytest.fixture(scope="module")
def evaluated(toy_run, trained_run, toy_shards, tmp_path_factory):
    """Return two evaluated runs, and the directory to which their test set was then moved."""
    directory = tmp_path_factory.mktemp("evaluated")
    shards = shutil.copytree(toy_shards.location, directory / "faces")
    runs = [shutil.copytree(run, directory / run.name) for run in (toy_run, trained_run)]
    for run in runs:
        api.evaluate(run, shards)
    shards.rename(directory / "moved")
    return runs, directory / "moved"


def test_report_shows_differences_and_omits_faces_and_names_by_default(evaluated, toy_shards, tmp_path):
    trained_name = evaluated[0][1].name
    api.compare(*evaluated[0]).write(tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert "<td>method.name</td><td>supcon-mpl</td><td>supervised</td>" in html
    assert re.search(
        rf"<td>{trained_name}</td><td>toy \(\d+ faces of \d+ videos; generators: [^<]+</td><td>nothing</td>", html
    )
    assert "image/jpeg" not in html
    assert ".mp4" not in html
    for name in ("heat-map", "roc", "roc-log", "scores", "features", "pseudo-labels"):
        assert base64.b64encode((tmp_path / f"figures/{name}.svg").read_bytes()).decode() in html
        assert b"/Type3" not in (tmp_path / f"figures/{name}.pdf").read_bytes()


def test_gallery_thumbnails_match_their_video_names(evaluated, tmp_path):
    runs, moved = evaluated
    with pytest.raises(UserError, match="add --shards"):
        api.compare(runs[0]).write(tmp_path, gallery=2)
    main(list(map(str, ["compare", runs[0], "--shards", moved, "--out", tmp_path, "--gallery", 2])))
    thumbnails = re.findall(r'image/jpeg;base64,([^"]+)".*?<br>([^<]+)<', (tmp_path / "report.html").read_text())
    assert 1 <= len(thumbnails) <= 4
    shards = ShardSet(moved)
    faces = np.stack([decode_jpeg(shards.read_jpeg(row)) for row in range(len(shards.samples))])
    for encoded, name in thumbnails:
        nearest = np.abs(faces - decode_jpeg(base64.b64decode(encoded))).mean((1, 2, 3)).argmin()
        assert shards.get_video_names(shards.samples["video"][[nearest]]) == [name]


def decode_jpeg(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)), np.float32)
