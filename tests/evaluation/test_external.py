import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from sklearn.metrics import roc_auc_score

import supcon_mpl
from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.loading.loader import read_faces
from support.streams import get_all_samples


@pytest.fixture(scope="module")
def evaluated_run(trained_run, toy_shards, tmp_path_factory):
    """Return a run, its evaluation result, and the rows of its score file."""
    run = shutil.copytree(trained_run, tmp_path_factory.mktemp("evaluated") / "run")
    result = supcon_mpl.evaluate(run, toy_shards.location)
    return run, result, list(csv.DictReader(Path(result["scores"]).read_text().splitlines()))


def write_scores_csv(directory, lines, encoding="utf-8"):
    (directory / "scores.csv").write_text("\r\n".join(lines), encoding=encoding)
    return directory / "scores.csv"


def compute_video_means(rows):
    return {row["video"]: np.mean([float(r["score"]) for r in rows if r["video"] == row["video"]]) for row in rows}


def test_score_file_of_a_run_reproduces_its_metrics(evaluated_run, toy_shards):
    _, result, _ = evaluated_run
    actual = supcon_mpl.evaluate(result["scores"], toy_shards.location)
    assert (actual["frame"], actual["video"]) == (result["frame"], result["video"])
    assert actual["domains"] == {
        name: metrics | {"known": None, "met": None} for name, metrics in result["domains"].items()
    }
    assert actual["notes"] == [actual["notes"][0]]
    assert "Leaks cannot be checked" in actual["notes"][0]


def test_onnx_export_reproduces_metrics_and_excludes_seen_groups(evaluated_run, toy_shards, tmp_path):
    run, result, _ = evaluated_run
    graph = supcon_mpl.export(run, tmp_path / "export") / "model.onnx"
    standalone_graph = shutil.copy(graph, tmp_path / "standalone.onnx")
    for path, split in ((graph, "test"), (graph, "all"), (standalone_graph, "test")):
        actual = supcon_mpl.evaluate(path, toy_shards.location, split)
        for level in ("frame", "video"):
            for metric in ("count", "auc", "accuracy", "calibration_error"):
                assert actual[level][metric] == pytest.approx(result[level][metric], abs=1e-4)
        assert any("Leaks" in note for note in actual["notes"]) == (path == standalone_graph)


def test_per_video_scores_in_spreadsheet_format(evaluated_run, toy_shards, tmp_path):
    _, result, rows = evaluated_run
    windows = {
        "D:\\Data\\" + name.upper().replace("/", "\\"): score for name, score in compute_video_means(rows).items()
    }
    lines = [
        "Results of our detector;",
        "",
        "File name;Score",
        *(f"{n};{str(s).replace('.', ',')}" for n, s in windows.items()),
    ]
    actual = supcon_mpl.evaluate(write_scores_csv(tmp_path, [*lines, ";"], "utf-8-sig"), toy_shards.location)
    assert actual["video"]["auc"] == pytest.approx(result["video"]["auc"])
    assert actual["frame"]["auc"] is None
    assert "no frame-level metrics" in actual["notes"][-1]


def test_missing_scores_are_counted_and_reported(evaluated_run, toy_shards, tmp_path):
    _, _, rows = evaluated_run
    missing_video = rows[0]["video"]
    remaining_rows = [row for row in rows if row["video"] != missing_video]
    lines = [
        f"{Path(r['video']).stem},{int(r['key'].split('_')[1])},{100 * float(r['score'])}%" for r in remaining_rows
    ]
    actual = supcon_mpl.evaluate(
        write_scores_csv(tmp_path, ["video,frame,prob", *lines, "else.mp4,0,0.5"]), toy_shards.location
    )
    assert actual["frame"]["auc"] == roc_auc_score(
        *zip(*((int(r["label"]), float(r["score"])) for r in remaining_rows), strict=True)
    )
    assert actual["missing"]["samples"] == len(rows) - len(remaining_rows)
    assert f"1 entire videos, such as {missing_video}" in actual["notes"][-1]
    assert "1 rows of scores.csv match no face" in actual["notes"][-2]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["video,verdict", "{video},fake"], "no column named score"),
        (["score", "0.5"], "names no face"),
        (["video,score", "{video},3.2"], "line 2: the score '3.2' is not from 0 to 1"),
        (["video,score", "{video},nan"], "not from 0 to 1"),
        (["video,score", "{video},0.1", "{video},0.2"], "line 3, scores .* again, after line 2"),
        (["video,label,score", "{video},{other_label},0.1"], "1 means fake"),
        (["video,score", "unknown.mp4,0.1"], "scores no face of the test split"),
        (["key,video,score", "{key},of-another-set.mp4,0.1"], "scores no face"),
    ],
)
def test_invalid_score_file_error_states_the_cause(evaluated_run, toy_shards, tmp_path, lines, message):
    row = evaluated_run[2][0]
    lines = [line.format(**row, other_label=1 - int(row["label"])) for line in lines]
    with pytest.raises(UserError, match=message):
        supcon_mpl.evaluate(write_scores_csv(tmp_path, lines), toy_shards.location)


@pytest.fixture
def brightness_onnx(tmp_path):
    """Save an external model that scores mean brightness: channels last, fixed batch size 5, logit outputs."""
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["mean"], axes=[1, 2, 3], keepdims=1),
        helper.make_node("Neg", ["mean"], ["real"]),
        helper.make_node("Concat", ["real", "mean"], ["y"], axis=1),
    ]
    signatures = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", [5, 40, 40, 3]), ("y", None))
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *signatures), opset_imports=[helper.make_opsetid("", 13)], ir_version=8
    )
    onnx.save(model, tmp_path / "external.onnx")
    return tmp_path / "external.onnx"


def test_external_onnx_model_is_evaluated(brightness_onnx, toy_shards):
    with pytest.raises(UserError, match="--pixels"):
        supcon_mpl.evaluate(brightness_onnx, toy_shards.location)
    result = supcon_mpl.evaluate(brightness_onnx, toy_shards.location, "all", pixels="centred")
    means = read_faces(get_all_samples(toy_shards), 32).double().mean((1, 2, 3)).numpy()
    assert result["frame"]["auc"] == pytest.approx(roc_auc_score(toy_shards.samples["label"], means), abs=1e-3)
    assert result["frame"]["accuracy"] == ((means >= 127.5) == toy_shards.samples["label"]).mean()


def test_compare_pairs_runs_with_external_detectors(evaluated_run, brightness_onnx, tmp_path, capsys):
    run, result, rows = evaluated_run
    main(
        [
            "compare",
            str(run),
            result["scores"],
            str(brightness_onnx),
            "--pixels",
            "0-1",
            "--json",
            "--out",
            str(tmp_path),
        ]
    )
    compared = json.loads(capsys.readouterr().out)
    first, same, other = compared["runs"]
    differences = {(d["method"], d["level"]): d["auc"] for d in compared["differences"] if d["against"] == first}
    assert differences[same, "frame"] == differences[same, "video"] == 0
    assert differences[other, "frame"] < 0
    assert compared["settings"] == {}
    assert "Leaks cannot be checked" in (tmp_path / "report.html").read_text()

    by_video = write_scores_csv(
        tmp_path, ["video,score", *(f"{name},{score}" for name, score in compute_video_means(rows).items())]
    )
    report = supcon_mpl.compare(by_video, run)
    assert {row["level"] for row in report.comparison.results} == {"video"}
    report.write(tmp_path / "by video")


def test_several_sets_and_all_splits_in_one_call(evaluated_run, toy_shards, other_shards, capsys):
    run, result, _ = evaluated_run
    main(["evaluate", str(run), toy_shards.location, other_shards.location, "--split", "all", "--json"])
    seen, unseen = json.loads(capsys.readouterr().out)
    assert seen["frame"] == result["frame"]
    assert seen["left_out"]["samples"] == len(toy_shards.samples) - result["frame"]["count"]
    assert (unseen["shards"], unseen["frame"]["count"]) == (other_shards.location, len(other_shards.samples))
