import csv
import json
import os
import re
import shutil
import signal
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from faceshards.shardset import ShardSet
from supcon_mpl.cli import main
from supcon_mpl.common.errors import StoppedBySignal, UserError
from supcon_mpl.config.yaml_files import list_bundled_files
from supcon_mpl.data.selection.subsets import match_domains
from supcon_mpl.evaluation.evaluate import evaluate
from supcon_mpl.evaluation.splits import format_evaluation_name
from supcon_mpl.experiments.experiment import run_experiment
from supcon_mpl.experiments.protocol import load_protocol
from supcon_mpl.experiments.run_specs import plan_runs
from supcon_mpl.models.store import load_settings
from supcon_mpl.tracking.metrics_log import MetricsLog
from supcon_mpl.tracking.store import create_client
from supcon_mpl.training.configuration import load_config, override_config
from supcon_mpl.training.trainer import train
from support.runs import (
    MODULE,
    TOY,
    assert_same_weights,
    load_run_weights,
    read_metric_records,
    start_ranks,
    wait_for_processes,
)

SHORT_RUN = [*TOY, "pretrain.steps=2", "train.steps=2", "finetune.steps=1", "seeds=0", "data.reader=opencv"]
TOY_DOMAINS = {"DF": "swap", "F2F": "blur", "FS": "grid", "NT": "lipsync", "DFDC": "swap", "CDF": "blur"}
CLIP = "vit_large_patch14_clip_quickgelu_224.openai"
PROBE_PROTOCOLS = "new-source", "new-generator", "harmless-pools", "whole-faces", "unseen"
UNSAFE_TEXT = '=<script>alert("$x_")</script>|&'


@pytest.fixture(scope="module")
def toy_overrides(toy_shards, other_shards):
    def build_overrides(name):
        protocol = load_protocol(name)
        first, *others = protocol.shards
        roles = [f"shards.{first}={toy_shards.location}", *(f"shards.{r}={other_shards.location}" for r in others)]
        return [*SHORT_RUN, *roles, *(f"domains.{alias}={TOY_DOMAINS[alias]}" for alias in protocol.domains)]

    return build_overrides


@pytest.fixture(scope="module")
def custom_protocol(toy_shards, tmp_path_factory):
    path = tmp_path_factory.mktemp("protocol") / "custom.yaml"
    tree = {
        "description": UNSAFE_TEXT,
        "shards": {"faces": toy_shards.location},
        "methods": {
            "supervised": None,
            "supcon-mpl": None,
            UNSAFE_TEXT: {"recipe": "supcon-mpl", "method.feedback": "none"},
        },
        "cases": {"swap": {"labeled": {"shards": "faces", "domains": "swap"}, "unlabeled": {"shards": "faces"}}},
        "tests": {"swap": {"shards": "faces", "domains": "swap"}, UNSAFE_TEXT: {"shards": "faces", "domains": "grid"}},
    }
    path.write_text(yaml.safe_dump(tree, sort_keys=False))
    return str(path)


@pytest.fixture(scope="module")
def experiment_directory(custom_protocol, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("experiment")
    run_experiment(load_protocol(custom_protocol, [*SHORT_RUN, "seeds=[0,1]"]), output_directory)
    return output_directory


def compute_auc_from_csv(run_spec, test_name, protocol):
    test, rows = run_spec.tests[test_name], {}
    for location in protocol.get_locations([*test.shards, *test.reals]):
        table = (
            run_spec.directory
            / "evaluations"
            / f"{format_evaluation_name(ShardSet(location), protocol.split, run_spec.ost)}.csv"
        )
        for row in csv.DictReader(table.read_text().splitlines()):
            is_selected = (
                location in protocol.get_locations(test.shards)
                and match_domains([row["domain"]], protocol.get_domain_names(test))[0]
            )
            if row["label"] == "0" or is_selected:
                rows[location, row["key"]] = int(row["label"]), float(row["score"])
    return roc_auc_score(*zip(*rows.values(), strict=True))


@pytest.mark.parametrize("name", list_bundled_files("protocols"))
def test_every_protocol_runs(name, toy_overrides, tmp_path, capsys):
    arguments = [*toy_overrides(name), f"cases=[{list(load_protocol(name).cases)[-1]}]"]
    if name in PROBE_PROTOCOLS:
        arguments += ["model.readouts=[]", "model.tune=head", "method.threshold=0.6"]
        arguments += ["pretrain.steps=0", "finetune.steps=0"]
    if name == "new-source":  # the toy pool has fewer than the 100 real videos that some methods take from it
        arguments += ["train.steps=0", "methods=[not adapted,30% fake with 20 labels]"]
    protocol = load_protocol(name, arguments)
    main(["experiment", name, *arguments, "--out", str(tmp_path), "--json"])
    results = json.loads(capsys.readouterr().out)["results"]
    actual = {(r["case"], r["test"], r["method"]) for r in results if r["case"] != "mean"}
    assert actual == {
        (case_name, test, method)
        for case_name, case in protocol.cases.items()
        for test in protocol.tests | case.tests
        for method in protocol.methods | protocol.adapted
    }
    run_specs = [run_spec for run_spec in plan_runs(protocol, tmp_path) if run_spec.tests]
    for run_spec in run_specs:
        stored, method_settings = load_settings(run_spec.directory), protocol.methods.get(run_spec.method, {})
        assert (stored.method, stored.size) == (run_spec.config.method.name, run_spec.config.model.size)
        assert stored.backbone == method_settings.get("model.backbone", run_spec.config.model.backbone)
    for result in (r for r in results if r["case"] != "mean" and r["level"] == "frame"):
        matching = [
            run_spec for run_spec in run_specs if (run_spec.row, run_spec.method) == (result["case"], result["method"])
        ]
        aucs = [compute_auc_from_csv(run_spec, result["test"], load_protocol(name, arguments)) for run_spec in matching]
        assert result["auc"] == pytest.approx(np.mean(aucs))
    generator_status = {result["test"]: result["generators"] for result in results}
    expected = {"held out": "unknown", "other three": "known", "known": "known", "FF++": "known"}
    assert all(generator_status.get(test, status) == status for test, status in expected.items())
    assert all(
        test in protocol.tests | protocol.cases[case].tests and methods.keys() <= protocol.methods.keys()
        for cases in protocol.paper.values()
        for case, tests in cases.items()
        for test, methods in tests.items()
    )


def test_methods_have_equal_steps_and_share_a_teacher(experiment_directory, tmp_path):
    runs = sorted((experiment_directory / "runs" / "swap").glob("*/seed-0"))
    assert (len(runs), len(list((experiment_directory / "teachers").iterdir()))) == (3, 2)
    assert [len(read_metric_records(run)) for run in runs] == [3, 3, 5]
    shared = experiment_directory / "runs/swap/supcon-mpl/seed-1"
    standalone = override_config(
        load_config(str(shared / "config.yaml")), {"model.teacher_init": None, "pretrain.steps": 2}
    )
    train(override_config(standalone, {"tracking.experiment": "alone"}), tmp_path)
    assert_same_weights(load_run_weights(tmp_path), load_run_weights(shared))


def test_tables_match_score_files(experiment_directory):
    def compute_auc(method, seed):
        (path,) = (experiment_directory / "runs" / "swap" / method / f"seed-{seed}" / "evaluations").glob("*.csv")
        rows = [row for row in csv.DictReader(path.read_text().splitlines()) if row["domain"] in ("real", "swap")]
        return roc_auc_score([int(row["label"]) for row in rows], [float(row["score"]) for row in rows])

    def read_first_auc(file, method):
        rows = csv.DictReader((experiment_directory / file).read_text().splitlines())
        return float(next(r["auc"] for r in rows if (r["test"], r["level"], r["method"]) == ("swap", "frame", method)))

    means = {method: np.mean([compute_auc(method, seed) for seed in (0, 1)]) for method in ("supervised", "supcon-mpl")}
    assert read_first_auc("results.csv", "supervised") == pytest.approx(means["supervised"])
    assert read_first_auc("differences.csv", "supcon-mpl") == pytest.approx(means["supcon-mpl"] - means["supervised"])


def test_user_names_are_escaped_and_report_is_self_contained(experiment_directory):
    tags, texts = [], []
    page = HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), texts.append
    page.feed((experiment_directory / "report.html").read_text())
    assert UNSAFE_TEXT in texts
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert [attributes["src"][:14] for tag, attributes in tags if tag == "img"] == ["data:image/svg"] * 6
    assert f"'{UNSAFE_TEXT}" in {
        row["method"] for row in csv.DictReader((experiment_directory / "results.csv").read_text().splitlines())
    }
    assert not re.search(r"(?<!\\)<script", (experiment_directory / "results.md").read_text())
    assert not re.search(r"(?<!\\)[$_<]", (experiment_directory / "results.tex").read_text())


def test_mlflow_has_a_parent_and_a_child_for_each_run(experiment_directory, mlflow_uri):
    client = create_client(mlflow_uri)
    runs = client.search_runs([client.get_experiment_by_name("custom").experiment_id])
    (parent,) = (run for run in runs if run.data.tags["folder"] == str(experiment_directory))
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert [run.info.status for run in (parent, *children)] == ["FINISHED"] * 9
    (child,) = (run for run in children if run.info.run_name == "swap / supervised / seed 1")
    assert (child.data.tags["method"], child.data.params["seed"]) == ("supervised", "1")
    results = json.loads((experiment_directory / "results.json").read_text())["results"]
    assert child.data.metrics["test/swap/frame_auc"] == pytest.approx(results[0]["auc_of_each_run"][1])
    assert parent.data.metrics["summary/swap/swap/supervised/frame_auc"] == pytest.approx(results[0]["auc"])
    parent_artifacts, child_artifacts = (
        {file.path for file in client.list_artifacts(run.info.run_id)} for run in (parent, child)
    )
    assert {"report.html", "main-table.tex", "figures", "protocol.yaml"} <= parent_artifacts
    assert "errors.csv" not in parent_artifacts
    assert child_artifacts == {"config.yaml", "model-card.md"}


def test_interrupted_experiment_resumes_to_identical_results(
    experiment_directory, custom_protocol, tmp_path, monkeypatch
):
    protocol, log_metrics, steps = (
        load_protocol(custom_protocol, [*SHORT_RUN, "seeds=[0,1]"]),
        MetricsLog.log_metrics,
        [],
    )

    def log_and_signal(metrics_log, stage, *rest):
        log_metrics(metrics_log, stage, *rest)
        if "/" not in stage:
            steps.append(stage)
        if len(steps) == 7 and stage == "pretrain":
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricsLog, "log_metrics", log_and_signal)
    with pytest.raises(StoppedBySignal):
        run_experiment(protocol, tmp_path)
    run_experiment(protocol, tmp_path)
    assert len(steps) == 2 * (5 + 2 + 3 + 3)
    assert (tmp_path / "results.csv").read_text() == (experiment_directory / "results.csv").read_text()


def test_changed_settings_and_unmanaged_files_are_rejected(experiment_directory, custom_protocol, tmp_path):
    with pytest.raises(UserError, match=r"optimizer\.lr was 0\.001, now 0\.5"):
        run_experiment(load_protocol(custom_protocol, [*SHORT_RUN, "optimizer.lr=0.5"]), experiment_directory)
    (tmp_path / "results.csv").write_text("user data")
    with pytest.raises(UserError, match="would overwrite"):
        run_experiment(load_protocol(custom_protocol, SHORT_RUN), tmp_path)


def test_experiment_runs_on_two_ranks(custom_protocol, tmp_path):
    command = [*MODULE, "experiment", custom_protocol, *SHORT_RUN, "methods=[supervised,mpl]", "--out", tmp_path]
    first, second = wait_for_processes(start_ranks(command, 2))
    assert first.count("2 x CPU") == 3
    assert "Report:" in first
    assert not second.strip()


def test_dry_run_lists_runs_and_writes_nothing(tmp_path, capsys):
    main(["experiment", "leave-one-out", "--dry-run", "--json", "--out", str(tmp_path / "none")])
    captured = capsys.readouterr()
    assert len(json.loads(captured.out)) == 4 * 3 * 4
    assert "shards.ffpp=SHARDS shards.celebdf=SHARDS" in captured.err
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("shards.celebdf=", "add shards.celebdf=SHARDS"),
        ("shards.ffp=x", "did you mean 'shards.ffpp'"),
        ("data.labeled=x", "its roles are ffpp, celebdf"),
        ("domains.NT=NeuralTextures", "only blur, grid, lipsync, swap; map it to one of them with domains.NT=NAME"),
        ("methods=mixmatch", "nor among the bundled recipes"),
        ("seeds=[one]", "seeds"),
        ("batch.labeled=1", "fewer than"),
    ],
)
def test_invalid_override_is_reported_before_training(toy_overrides, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run_experiment(load_protocol("leave-one-out", [*toy_overrides("leave-one-out"), override]), tmp_path)
    assert not list(tmp_path.iterdir())


def test_folds_partition_the_evaluated_samples(toy_overrides, toy_shards, tmp_path):
    overrides = [*toy_overrides("demo"), "folds=3", "methods=supervised", "data.labeled_groups=1"]
    run_experiment(load_protocol("demo", overrides), tmp_path)
    run_specs = plan_runs(load_protocol("demo", overrides), tmp_path)
    counts = [evaluate(run_spec.directory, toy_shards.location)["frame"]["count"] for run_spec in run_specs]
    assert sum(counts) == (toy_shards.samples["split"] != 1).sum()


def test_compare_shows_results_speed_and_the_settings_that_differ(experiment_directory, tmp_path, capsys):
    runs = [
        shutil.copytree(experiment_directory / "runs/swap" / name / "seed-0", tmp_path / name)
        for name in ("supervised", "supcon-mpl")
    ]
    main(["compare", *map(str, runs), "--json"])
    compared = json.loads(capsys.readouterr().out)
    assert compared["settings"]["method.name"] == compared["runs"] == ["supervised", "supcon-mpl"]
    assert "seed" not in compared["settings"]
    first, second = (result["auc"] for result in compared["results"][:2])
    assert compared["differences"][0]["auc"] == pytest.approx(second - first)
    main(["compare", *map(str, runs), "--out", str(tmp_path / "report")])
    assert "train images/s" in capsys.readouterr().out
    assert (tmp_path / "report" / "report.html").exists()


def test_method_settings_override_protocol_and_command_line(tmp_path):
    run_specs = plan_runs(load_protocol("new-generator", ["method.threshold=0.6"]), tmp_path)
    thresholds = {run_spec.method: getattr(run_spec.config.method, "threshold", None) for run_spec in run_specs}
    assert (thresholds["adapt"], thresholds["fixmatch"]) == (0.6, 0.95)


def test_methods_of_a_case_share_one_probe(tmp_path):
    run_specs = plan_runs(load_protocol("new-generator", ["shards.ffpp=ffpp", "seeds=[0,1]"]), tmp_path)
    probe_directories = {
        (run_spec.case, run_spec.replicate): str(run_spec.directory) for run_spec in run_specs if not run_spec.tests
    }
    assert len(run_specs) == 4 * 2 * (1 + 6)
    assert len(set(probe_directories.values())) == 4 * 2
    assert all(
        run_spec.config.model.init == probe_directories[run_spec.case, run_spec.replicate]
        for run_spec in run_specs
        if run_spec.tests
    )


def test_recipe_added_to_a_protocol_keeps_its_settings(tmp_path):
    def plan_configs(*overrides):
        protocol = load_protocol("leave-one-out", ["methods=[supervised,mpl,cross-domain]", *overrides])
        return {
            run_spec.method: run_spec.config
            for run_spec in plan_runs(protocol, tmp_path)
            if run_spec.tests or run_spec.method in protocol.methods
        }

    networks = {name: (config.model.backbone, config.train.steps) for name, config in plan_configs().items()}
    assert networks == {
        "supervised": ("resnet50", 7000),
        "mpl": ("resnet50", 5000),
        "cross-domain": (CLIP, load_config("cross-domain").train.steps),
    }
    overridden = plan_configs("backbones=resnet18", "train.steps=9")["cross-domain"]
    assert (overridden.model.backbone, overridden.train.steps) == ("resnet18", 9)


def test_methods_have_equal_validation_counts_and_report_the_student(tmp_path):
    run_specs = plan_runs(load_protocol("leave-one-out", ["shards.ffpp=ffpp"]), tmp_path)
    configs = [run_spec.config for run_spec in run_specs if run_spec.tests]
    assert {(config.finetune.steps or config.train.steps) / config.validation.every for config in configs} == {4}
    assert {config.validation.deliver for config in configs} == {"student"}
