"""The commands as functions. Each imports its dependencies when called, because importing torch takes seconds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from faceshards.errors import UserError
from faceshards.options import DEFAULT_SHARD_OPTIONS, ShardOptions

if TYPE_CHECKING:
    from faceshards.build import ProgressCallback
    from faceshards.shardset import ShardSet
    from supcon_mpl.adaptation.results import Adaptation
    from supcon_mpl.config.schema import Config, OstOptions
    from supcon_mpl.evaluation.evaluate import EvaluationResult
    from supcon_mpl.inference.prediction import Prediction
    from supcon_mpl.inference.sampling import FrameCount
    from supcon_mpl.reports.compare import RunComparison
    from supcon_mpl.reports.comparison import Comparison

DEFAULT_POOL_FRAMES = 8
Location = str | Path
Settings = Mapping[str, Any]
"""Dotted keys, as on the command line."""


def shard(
    source: Location,
    out: Location,
    options: ShardOptions = DEFAULT_SHARD_OPTIONS,
    progress: ProgressCallback | None = None,
) -> ShardSet:
    """Convert the videos and images in `source` to shards of aligned faces in `out`."""
    from faceshards.build import build

    return build(Path(source), Path(out), options, progress)


def train(recipe: Location, out: Location, settings: Settings | None = None) -> Path:
    """Train `recipe`, or resume it, and return the run directory `out`. Every rank must call this."""
    from supcon_mpl.common.signals import handle_stop_signals

    with handle_stop_signals():  # a signal during the seconds that torch takes to import must not kill one rank
        from supcon_mpl.adaptation.pool_training import train_recipe
        from supcon_mpl.training.configuration import load_config

        config = load_config(str(recipe), settings or {})
        train_recipe(config, Path(out))
    _publish_on_rank_zero(Path(out), config)
    return Path(out)


def adapt(
    run: Location,
    pool: Location,
    out: Location,
    labels: Sequence[Location] = (),
    labeled: Sequence[Location] = (),
    settings: Settings | None = None,
    frames: int = DEFAULT_POOL_FRAMES,
    cropped: bool = False,
    progress: ProgressCallback | None = None,
    real: Location | Sequence[Location] = (),
) -> Adaptation:
    """Adapt the model of `run` to the unlabeled `pool`, as a new run in `out`. Every rank must call this.

    `labels` are CSV files with labels for some of the pool's videos, and `real` are trusted real videos from the pool's
    source. `labeled` are the shard sets that `run` was trained on, for optimizer steps or a model without statistics.
    """
    from supcon_mpl.adaptation.adapt import RECIPE, AdaptationInputs, prepare_adaptation, run_adaptation
    from supcon_mpl.config.schema import to_list
    from supcon_mpl.distributed.context import init_distributed
    from supcon_mpl.training.configuration import load_config

    label_files = list(map(Path, to_list(labels)))
    inputs = AdaptationInputs(Path(run), str(pool), label_files, to_list(real), to_list(labeled), frames, cropped)
    config, earlier_runs = init_distributed(load_config(RECIPE, settings or {}).runtime).run_on_rank_zero(
        lambda: prepare_adaptation(inputs, Path(out), settings or {}, progress)
    )
    result = run_adaptation(config, Path(out), earlier_runs)
    _publish_on_rank_zero(Path(out), config)
    return result


def _publish_on_rank_zero(run: Path, config: Config) -> None:
    from supcon_mpl.distributed.context import init_distributed
    from supcon_mpl.reports.publish import publish_run

    init_distributed().run_on_rank_zero(lambda: publish_run(run, with_model=config.tracking.log_model))


def evaluate(
    run: Location,
    shards: Location,
    split: str = "test",
    ost: OstOptions | None = None,
    robustness: bool = False,
    pixels: str | None = None,
) -> EvaluationResult:
    """Evaluate `run` on `shards`, and return what `evaluate --json` prints. Every rank must call this."""
    (result,) = evaluate_each(run, [shards], split, ost, robustness, pixels)
    return result


def evaluate_each(
    run: Location,
    sets: Sequence[Location],
    split: str = "test",
    ost: OstOptions | None = None,
    robustness: bool = False,
    pixels: str | None = None,
) -> Iterator[EvaluationResult]:
    """Yield the evaluation of `run` on each of `sets`. Every rank must call this.

    `run` may also be a CSV file of scores, or an ONNX file whose input normalization is `pixels`.
    """
    from faceshards.shardset import ShardSet
    from supcon_mpl.evaluation.evaluate import evaluate_external, evaluate_run
    from supcon_mpl.evaluation.external import ExternalDetector, is_external_detector
    from supcon_mpl.reports.publish import publish_after_evaluation

    shard_sets = [ShardSet(location) for location in sets]
    if not is_external_detector(Path(run)):
        return publish_after_evaluation(evaluate_run(Path(run), shard_sets, split, ost, robustness), Path(run), split)
    if ost or robustness:
        raise UserError("--ost and --robustness need a run's weights; omit them for a CSV or ONNX file")
    return evaluate_external(ExternalDetector(Path(run), pixels), shard_sets, split)


def predict(
    model: Location,
    *inputs: Any,
    ost: OstOptions | None = None,
    frames: FrameCount = "auto",
    cropped: bool = False,
    pictures: Location | None = None,
    threshold: float | None = None,
    every: float = 1.0,
) -> Iterator[Prediction]:
    """Yield a prediction for each of `inputs` as it completes. To load `model` once for many calls, use `Predictor`."""
    from supcon_mpl.inference.predictor import Predictor

    return Predictor(model, ost, frames, cropped, threshold, every)(*inputs, pictures=pictures)


def export(
    run: Location,
    out: Location,
    ost: OstOptions | None = None,
    false_alarms: float | None = None,
    real: Location | Sequence[Location] = (),
) -> Path:
    """Export the model of `run` to `out`, and return `out`.

    With `ost`, the export includes training faces as templates. With `false_alarms`, it includes a threshold that is
    fitted on `real` for that false positive rate.
    """
    from supcon_mpl.evaluation.threshold import fit_threshold
    from supcon_mpl.inference.export import check_export_directory, export_model
    from supcon_mpl.reports.card import render_model_card

    real_sets = [real] if isinstance(real, str | Path) else list(real)
    if (false_alarms is None) != (not real_sets):
        raise UserError("a threshold needs both --false-alarms SHARE and --real SHARDS; give both or neither")
    check_export_directory(Path(out))
    threshold, fitted_on = (None, None) if false_alarms is None else fit_threshold(Path(run), real_sets, false_alarms)
    export_model(
        Path(run), Path(out), render_model_card(Path(run), ost is not None, threshold), ost, threshold, fitted_on
    )
    return Path(out)


def experiment(
    protocol: Location, out: Location, settings: Settings | None = None, gallery: int = 0
) -> Comparison | None:
    """Train and compare the runs of `protocol`. Every rank must call this, and only rank 0 gets the result.

    `gallery` is the number of each run's worst false positives and false negatives whose faces the report shows.
    """
    from supcon_mpl.common.signals import handle_stop_signals

    with handle_stop_signals():
        from supcon_mpl.experiments.experiment import run_experiment
        from supcon_mpl.experiments.protocol import load_protocol

        return run_experiment(load_protocol(str(protocol), settings or {}), Path(out), gallery)


def compare(
    *runs: Location, split: str = "test", shards: Sequence[Location] = (), pixels: str | None = None
) -> RunComparison:
    """Compare `runs` on `split`.

    `runs` may include CSV and ONNX files. These are scored on `shards`, by default the sets that the other runs were
    evaluated on.
    """
    from supcon_mpl.reports.compare import compare_runs

    return compare_runs(runs, split, shards, pixels)
