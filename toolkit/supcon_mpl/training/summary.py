"""The console output at the start and the end of a run."""

import shlex
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

from supcon_mpl.common.console import print_table, print_warning, stderr_console, stdout_console
from supcon_mpl.config.schema import Config
from supcon_mpl.distributed.context import DistributedContext
from supcon_mpl.evaluation.shortcuts import SHORTCUT_WARNING, describe_shortcuts
from supcon_mpl.inference.significance import get_undecided_reason
from supcon_mpl.models.store import StoredModel
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.metrics_log import read_history
from supcon_mpl.tracking.store import format_ui_hint
from supcon_mpl.training.checkpoints import Checkpoint
from supcon_mpl.training.context import TrainingContext
from supcon_mpl.training.plan import Stage
from supcon_mpl.training.run_directory import RunDirectory
from supcon_mpl.training.validation import can_validate

SUMMARY_COLUMNS: dict[str, tuple[str, Callable[[list[float]], float], str]] = {
    "steps": ("step", max, "d"),
    "images/s": ("images_per_second", harmonic_mean, ",.0f"),
    "data wait": ("data_wait", fmean, ".1%"),
    "accepted": ("accepted", fmean, ".0%"),
    "val AUC": ("val_auc", itemgetter(-1), ".3f"),
}


def create_run_tags(config: Config, distributed: DistributedContext, run_directory: RunDirectory) -> dict[str, Any]:
    """Return MLflow tags. Unlike its parameters, they may differ when a run resumes."""
    return {
        "method": config.method.name,
        "backbone": config.model.backbone,
        "seed": config.seed,
        "ranks": distributed.world_size,
        "device": distributed.device_name,
        "folder": run_directory.path.resolve(),
    }


def report_start(context: TrainingContext, stages: list[Stage], precision: str, checkpoint: Checkpoint | None) -> None:
    config, distributed, data = context.config, context.distributed, context.data
    tags = create_run_tags(config, distributed, context.run_directory) | {
        "precision": precision,
        "reader": context.reader.name,
        "synthetic": context.provenance.synthetic,
        "as_published": context.provenance.as_published,
    }
    context.run_directory.write_shard_list([shards.location for shards in data.labeled.sets if not shards.remote])
    samples_by_role = {"labeled": data.labeled, "pool": data.unlabeled}
    datasets = [
        DatasetUsage.from_shards(shards, role)
        for role in samples_by_role
        for shards, rows in samples_by_role[role].iter_set_rows()
        if len(rows)
    ]
    context.run_directory.start_logging(config, checkpoint is not None, tags, datasets)
    stderr_console.print(
        f"{config.method.name}, {config.model.backbone} at {config.model.size} px, seed {config.seed}; "
        f"{distributed.world_size} x {distributed.device_name}, {precision}, "
        f"ZeRO {config.runtime.zero or 0}; {context.reader.name}\n"
        f"{len(data.labeled):,} labeled, {len(data.unlabeled):,} unlabeled and {len(data.validation):,} "
        f"validation faces{_format_data_caveats(context)}"
    )
    descriptions = [_describe_stage(stage) for stage in stages]
    if config.probe.fit:
        descriptions.insert(0, f"probe: a closed-form head on {config.data.views} view(s) of each face")
    stderr_console.print("; ".join(descriptions))
    if any(shards.crop.margin > data.crop.margin for shards in data.sets):
        stderr_console.print(
            f"The shard sets have different crop margins, so all are cropped to a margin of {data.crop.margin:g}"
        )
    if data.excluded_count:
        stderr_console.print(
            f"{data.excluded_count:,} faces are excluded, because another shard set holds out their groups"
        )
    if not can_validate(data.validation):
        print_warning(
            "the validation split lacks one or both classes, so there is no validation AUC and no calibration"
        )
    if checkpoint and checkpoint.record.step:
        stderr_console.print(f"Resuming after step {checkpoint.record.step} of {checkpoint.record.stage}")


def _describe_stage(stage: Stage) -> str:
    sizes = " + ".join(f"{size:,} {stream}" for stream, size in stage.batch_sizes.items())
    return f"{stage.name}: {stage.steps:,} steps of {sizes} faces"


def summarize_stages(run: Path) -> dict[str, dict[str, str]]:
    return {
        stage: {
            title: format(reduce([value for _, value in history[name]]), format_spec) if history[name] else "-"
            for title, (name, reduce, format_spec) in SUMMARY_COLUMNS.items()
        }
        for stage, history in read_history(run).items()
    }


def print_run_summary(context: TrainingContext, final_model: StoredModel) -> None:
    stages = summarize_stages(context.run_directory.path)
    print_table(["stage", *SUMMARY_COLUMNS], [(stage, *row.values()) for stage, row in stages.items()])
    settings = final_model.settings
    if student := settings.instead_of:
        stdout_console.print(
            f"The teacher is the final model ({context.run_directory.get_stage_model_path(settings.stage)}, "
            f"validation AUC {settings.val_auc:.3f}), because the student's is significantly lower "
            f"({student.val_auc:.3f}). The student is in {context.run_directory.get_stage_model_path(student.stage)}."
        )
    if reason := get_undecided_reason(final_model):
        stdout_console.print(
            f"Validation does not show that this model is better than chance: {reason}. `predict` will return the "
            "verdict `undecided`. Train for longer, or on more videos."
        )
    if settings.shortcuts:
        stdout_console.print("\n- ".join([SHORTCUT_WARNING, *describe_shortcuts((), settings.shortcuts)]))
    stdout_console.print(f"Model: {context.run_directory.model_path}{_format_data_caveats(context)}")
    stdout_console.print(
        f"Next:  supcon-mpl evaluate {shlex.join([str(context.run_directory.path), context.config.data.labeled[0]])}"
    )
    if context.run_directory.uploader and context.run_directory.uploader.public_uri:
        stdout_console.print(f"Plots: {format_ui_hint(context.run_directory.uploader.public_uri)}")


def _format_data_caveats(context: TrainingContext) -> str:
    caveats = ""
    if context.provenance.synthetic:
        caveats += " (synthetic data)"
    if context.provenance.as_published:
        caveats += " (splits as published)"
    return caveats
