"""A stop signal during a long pass over faces."""

import os
import signal

import pytest

import supcon_mpl
from supcon_mpl.common import signals
from supcon_mpl.common.errors import StoppedBySignal
from supcon_mpl.config.yaml_files import parse_overrides
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.evaluation.splits import UnseenSplit
from supcon_mpl.training.trainer import train
from support.runs import TOY, assert_same_weights, load_run_weights, read_metric_records


def send_signal_on_call(patch, owner, name, call_number=1):
    """Send SIGUSR1 to this process at the start of the given call of the method `name`."""
    method, calls = getattr(owner, name), []

    def signal_and_call(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call_number:
            os.kill(os.getpid(), signal.SIGUSR1)
        return method(*arguments, **keywords)

    patch.setattr(owner, name, signal_and_call)
    patch.setattr(signals, "GRACE_PERIOD_SECONDS", 0, raising=False)
    patch.setattr("supcon_mpl.evaluation.scoring.PIXELS_PER_BATCH", 1)


def test_an_experiment_stops_in_its_test_pass_and_resumes(toy_shards, tmp_path, monkeypatch):
    protocol = tmp_path / "protocol.yaml"
    protocol.write_text(
        f"shards: {{faces: {toy_shards.location}}}\nseeds: [0]\nmethods: {{supervised: }}\n"
        "cases: {all: {labeled: {shards: faces}, tests: {all: {shards: faces}}}}\n"
    )
    settings = parse_overrides([setting for setting in TOY if "threshold" not in setting])
    with monkeypatch.context() as patch, pytest.raises(StoppedBySignal, match="during a pass"):
        send_signal_on_call(patch, UnseenSplit, "compute_predictions")
        supcon_mpl.experiment(protocol, tmp_path / "out", settings)
    assert not list((tmp_path / "out").rglob("evaluations/*.csv"))
    supcon_mpl.experiment(protocol, tmp_path / "out", settings)
    assert list((tmp_path / "out").rglob("evaluations/*.csv"))


def test_an_interrupted_validation_is_repeated_and_no_step_is_lost(toy_config, toy_run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoppedBySignal, match="after step 6 of finetune"):
        send_signal_on_call(patch, FaceLoader, "iter_sequential_batches", call_number=4)
        train(toy_config(), tmp_path / "run")
    assert not (tmp_path / "run/stages/finetune").exists()
    train(toy_config(), tmp_path / "run")
    assert_same_weights(load_run_weights(tmp_path / "run"), load_run_weights(toy_run))
    actual, expected = (read_metric_records(run)[-1] for run in (tmp_path / "run", toy_run))
    assert (actual["val_auc"], actual["supcon"]) == (expected["val_auc"], expected["supcon"])


def test_rank_zero_work_stops_on_signal(distributed, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_PERIOD_SECONDS", 0)
    signal_senders = (os.kill(os.getpid(), signal.SIGTERM) for _ in range(2))
    with signals.handle_stop_signals(), pytest.raises(StoppedBySignal):
        distributed.run_on_rank_zero(lambda: list(signals.iterate_until_stopped(signal_senders)))
