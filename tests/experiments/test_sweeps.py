import json

import pytest

from supcon_mpl.cli import main
from supcon_mpl.common.errors import UserError
from supcon_mpl.experiments.protocol import load_protocol
from supcon_mpl.experiments.run_specs import plan_runs
from supcon_mpl.models.store import load_settings
from support.runs import TOY


def plan_demo_runs(tmp_path, *overrides):
    return plan_runs(load_protocol("demo", ["shards.faces=shards", *overrides]), tmp_path)


def test_each_combination_is_a_run_for_the_methods_that_have_the_setting(tmp_path):
    run_specs = plan_demo_runs(
        tmp_path, "method.threshold=[0.6,0.9]", "train.lr=[1e-3,0.01]", "data.operations=[rotate,color]"
    )
    actual = {(c.method, getattr(c.config.method, "threshold", None), c.config.train.lr) for c in run_specs if c.tests}
    rates = 0.001, 0.01
    assert actual == {("supervised", None, lr) for lr in rates} | {
        ("supcon-mpl", threshold, rate) for threshold in (0.6, 0.9) for rate in rates
    }
    assert len(run_specs) == 6 + 1  # all four share their teacher
    assert all(run_spec.config.data.operations == ["rotate", "color"] for run_spec in run_specs)


def test_list_setting_is_swept_by_a_list_of_lists(tmp_path):
    protocol = load_protocol("demo", {"methods": ["supervised"], "data.operations": [["rotate"], ["color", "rotate"]]})
    assert [run_spec.config.data.operations for run_spec in plan_runs(protocol, tmp_path)] == [
        ["rotate"],
        ["color", "rotate"],
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=[]", "empty list"),
        ("optimizer.lr=[0.1,fast]", "bad value for optimizer.lr"),
        ("method.treshold=[0.5,0.6]", "did you mean 'method.threshold'"),
        (f"train.steps={list(range(1, 6000))}", "the limit is"),
    ],
    ids=range(4),
)
def test_invalid_sweep_is_rejected(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        plan_demo_runs(tmp_path, override)


def test_only_the_run_with_best_validation_auc_is_tested(toy_shards, tmp_path, capsys):
    overrides = [*TOY, "methods=[supervised]", "optimizer.lr=[0,0.003,1e-9]", "train.steps=20", "checkpoint.every=99"]
    main(["experiment", "demo", f"shards.faces={toy_shards.location}", *overrides, "--out", str(tmp_path), "--json"])
    result = json.loads(capsys.readouterr().out)
    runs = {run: load_settings(run).val_auc for run in tmp_path.glob("runs/*/supervised/*")}
    assert len(runs) == 3
    assert len(set(runs.values())) > 1
    (selected,) = (row for row in result["sweeps"] if row["chosen"])
    (tested,) = (run for run in runs if (run / "evaluations").exists())
    assert runs[tested] == selected["val_auc"] == max(runs.values())
    assert {row["method"] for row in result["results"]} == {"supervised"}
    assert selected["settings"] in (tmp_path / "report.html").read_text()
