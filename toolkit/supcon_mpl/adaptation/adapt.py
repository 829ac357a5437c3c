"""Train the `adapt` recipe from a run, and compare the model before and after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from faceshards.build import ProgressCallback
from faceshards.options import DEFAULT_SHARD_OPTIONS, ShardOptions
from supcon_mpl.adaptation.closed_form import adapt_in_closed_form
from supcon_mpl.adaptation.inheritance import inherit_labeled_data, is_held_out
from supcon_mpl.adaptation.labels import TO_LABEL_FILE, read_suggesting_runs
from supcon_mpl.adaptation.pool_inputs import PoolInputs
from supcon_mpl.adaptation.pool_shards import POOL_DIRECTORY, REAL_DIRECTORY, find_earlier_runs, prepare_shards
from supcon_mpl.adaptation.pool_training import train_on_pool
from supcon_mpl.adaptation.record import PoolRecord
from supcon_mpl.adaptation.results import Adaptation, compute_video_scores, estimate_remembered_metrics
from supcon_mpl.adaptation.review import write_contact_sheet
from supcon_mpl.common.console import print_warning
from supcon_mpl.common.errors import UserError
from supcon_mpl.config.schema import STAGES, Config
from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.distributed.precision import resolve_precision
from supcon_mpl.methods.registry import find_method
from supcon_mpl.models.statistics import STATISTICS_FILE
from supcon_mpl.models.store import DEFAULT_THRESHOLD, find_model, load_model, load_settings, load_statistics
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.video_features import group_by_video
from supcon_mpl.training.configuration import load_config
from supcon_mpl.training.lineage import open_feature_store
from supcon_mpl.training.networks import get_spec_settings
from supcon_mpl.training.plan import is_closed_form_adaptation
from supcon_mpl.training.run_directory import MODEL, open_run_files
from supcon_mpl.training.trainer import select_training_data

RECIPE = "adapt"


@dataclass(frozen=True)
class AdaptationInputs:
    """The arguments of `supcon_mpl.adapt`."""

    run: Path
    pool: str
    labels: Sequence[Path]
    real: Sequence[str]
    labeled: Sequence[str]
    frames: int
    cropped: bool


def prepare_adaptation(
    inputs: AdaptationInputs, output_directory: Path, settings: Mapping[str, Any], progress: ProgressCallback | None
) -> tuple[Config, list[Path]]:
    """Shard the directories among `inputs`. Return the config, and the earlier runs that may hold useful features."""
    run = inputs.run
    if find_model(run).resolve() in (output_directory.resolve(), output_directory.resolve() / MODEL):
        raise UserError(f"--out {output_directory} is the input run, which adapt does not modify; pass a new directory")
    if missing := [path for path in inputs.labels if not path.is_file()]:
        raise UserError(f"--labels {missing[0]} is not a file; pass the CSV file that you filled in")
    values = _inherit_settings(inputs, settings)
    earlier_runs = find_earlier_runs(
        [*read_suggesting_runs(inputs.labels), *(path.parent for path in (*inputs.labels, Path(inputs.pool))), run],
        [output_directory.resolve().parent, run.resolve().parent],
    )
    crop = load_settings(run).crop
    margin = max(crop.margin, DEFAULT_SHARD_OPTIONS.margin)
    options = ShardOptions(
        size=crop.size, margin=margin, frames=inputs.frames, cropped=inputs.cropped, layout="unlabeled"
    )
    names = [POOL_DIRECTORY, *(f"{REAL_DIRECTORY}-{number}" for number in range(1, len(inputs.real) + 1))]
    pool, *real = (
        prepare_shards(location, name, output_directory, earlier_runs, options, progress)
        for location, name in zip((inputs.pool, *inputs.real), names, strict=True)
    )
    values |= {
        "data.unlabeled": [pool],
        "pool.real": real,
        "pool.labels": [str(path.resolve()) for path in inputs.labels],
    }
    return load_config(RECIPE, values | dict(settings)), earlier_runs


def _inherit_settings(inputs: AdaptationInputs, settings: Mapping[str, Any]) -> dict[str, Any]:
    run, model_settings = inputs.run, load_settings(inputs.run)
    values = get_spec_settings(model_settings.model_spec) | {"model.init": str(run.resolve())}
    if settings.get("model.tune", "head") == "head":  # steps on a frozen backbone add nothing to the closed form
        values["train.steps"] = 0
    config = load_config(RECIPE, values | dict(settings))
    has_steps = any(getattr(config, stage).steps for stage in STAGES)
    if not find_method(config.method.name).analyzes_pool or not (
        config.train.steps or is_closed_form_adaptation(config)
    ):
        raise UserError("these settings would skip the analysis of the pool; do not override method.name or probe.fit")
    if has_steps:
        values |= inherit_labeled_data(run, model_settings, inputs.labeled, "optimizer steps replay the labeled faces")
        model = load_model(run)
        labeled = select_training_data(load_config(RECIPE, values | dict(settings)), [model], False).labeled
        if is_held_out(labeled, model).any() and not any(key.startswith("data.labeled") for key in settings):
            raise UserError(
                f"{run} was trained on a part of its labeled shards that it does not record; "
                "repeat its data.labeled_fraction, data.labeled_groups or data.labeled_samples"
            )
    elif not (find_model(run) / STATISTICS_FILE).is_file():
        values |= inherit_labeled_data(run, model_settings, inputs.labeled, f"the model has no {STATISTICS_FILE}")
    elif inputs.labeled:
        print_warning(f"--labeled is not read, since {run} carries the statistics of its labeled data")
    return values


def run_adaptation(config: Config, output_directory: Path, earlier_runs: Sequence[Path]) -> Adaptation:
    """Train with `config`, and compare the adapted model with the initial one. Every rank must call this."""
    record: PoolRecord | None
    if is_closed_form_adaptation(config):
        record, inputs = adapt_in_closed_form(config, output_directory, earlier_runs=earlier_runs)
    else:
        record, inputs = train_on_pool(config, output_directory, summary=False)
    assert record
    return _compare_models(config, output_directory, earlier_runs, record, inputs)


def _compare_models(
    config: Config, output_directory: Path, earlier_runs: Sequence[Path], record: PoolRecord, inputs: PoolInputs
) -> Adaptation:
    distributed, paths = init_distributed(config.runtime), (Path(str(config.model.init)), output_directory)
    models = distributed.run_on_rank_zero(lambda: list(map(load_model, paths)))
    store = open_feature_store(config, output_directory, distributed, earlier_runs)
    precision, scores = resolve_precision(config.runtime, distributed), []
    for model in models:
        cache = FeatureCache(model.detector, model.settings.model_spec, store, distributed, config.data, precision)
        scores.append(compute_video_scores(model.detector.get_head(), model.settings.calibration, inputs.pool, cache))
    was_fake, is_fake = (values >= DEFAULT_THRESHOLD for values in scores)

    def summarize_changes() -> Adaptation:
        final_statistics = load_statistics(output_directory)
        statistics = load_statistics(paths[0]) or (final_statistics if config.model.tune == "head" else None)
        if statistics and statistics is final_statistics:
            statistics = replace(
                statistics, classes=[sample for sample in statistics.classes if not sample.info.pool_number]
            )
        (aucs_before, rate_before), (aucs_after, rate_after) = (
            estimate_remembered_metrics(models[0], statistics),
            estimate_remembered_metrics(models[1], statistics if config.model.tune == "head" else final_statistics),
        )
        files, videos = open_run_files(output_directory), group_by_video(inputs.pool)[0]
        return Adaptation(
            run=output_directory,
            pool=config.data.unlabeled[0],
            findings=record,
            auc={name: (auc, aucs_after[name]) for name, auc in aucs_before.items() if name in aucs_after},
            false_alarms=None if rate_before is None or rate_after is None else (rate_before, rate_after),
            videos=len(is_fake),
            now_fake=int((is_fake & ~was_fake).sum()),
            now_real=int((was_fake & ~is_fake).sum()),
            called_fake=int(is_fake.sum()),
            sheet=write_contact_sheet(files, videos, scores[1], is_fake, was_fake),
            to_label=output_directory / TO_LABEL_FILE if (output_directory / TO_LABEL_FILE).exists() else None,
            synthetic=models[1].settings.synthetic,
            threshold_dropped=bool(models[0].settings.threshold) and not models[1].settings.threshold,
        )

    return distributed.run_on_rank_zero(summarize_changes)
