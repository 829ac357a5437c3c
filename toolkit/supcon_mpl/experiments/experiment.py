"""Execution of a protocol. Each run is trained and scored once, however often the command is interrupted."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import yaml

from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors
from faceshards.shardset import ShardSet
from faceshards.store.legacy import read_json_with_keys
from supcon_mpl.adaptation.pool_training import train_recipe
from supcon_mpl.common.console import stderr_console
from supcon_mpl.common.errors import StoppedBySignal, UserError
from supcon_mpl.common.files import slugify_name
from supcon_mpl.common.legacy import list_experiment_files
from supcon_mpl.common.signals import handle_stop_signals, is_stop_requested
from supcon_mpl.config.yaml_files import flatten_dict
from supcon_mpl.data.selection.subsets import match_domains
from supcon_mpl.distributed.context import DistributedContext, init_distributed
from supcon_mpl.evaluation.evaluate import load_on_every_rank
from supcon_mpl.evaluation.predictions import Predictions
from supcon_mpl.evaluation.score_files import ScoreFiles
from supcon_mpl.evaluation.splits import UnseenSplit, format_evaluation_name, format_split_name
from supcon_mpl.experiments.checks import open_checked_sets
from supcon_mpl.experiments.protocol import EvaluationSpec, ExperimentProtocol
from supcon_mpl.experiments.run_specs import RunSpec, normalize_init_path, plan_runs
from supcon_mpl.experiments.sweeps import load_validation_aucs
from supcon_mpl.models.store import StoredModel
from supcon_mpl.probing.feature_cache import FeatureCache
from supcon_mpl.probing.feature_store import FeatureStore
from supcon_mpl.reports.comparison import Comparison, ResultRecord, RunResult
from supcon_mpl.reports.publish import publish_files, publish_run
from supcon_mpl.reports.report import OUTPUT_FILES, ComparisonReport
from supcon_mpl.reports.worst_errors import ErrorGallery
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.tracking.metrics_log import EVALUATIONS_FILE
from supcon_mpl.tracking.records import add_results, record_evaluation
from supcon_mpl.tracking.uploader import (
    TRACKING_STATE_FILE,
    MlflowRunInfo,
    MlflowUploader,
    get_tracking_files,
    resolve_store_uri,
)
from supcon_mpl.training.checkpoints import CHECKPOINTS
from supcon_mpl.training.resume import select_immutable_settings
from supcon_mpl.training.run_directory import RunDirectory, open_run_files

PROTOCOL_FILE, TRAINED_FILE = "protocol.yaml", "trained.json"
DISPOSABLE_DIRECTORIES = CHECKPOINTS, "stages/probe", "stages/pretrain", "stages/finetune"
"""Deleted after training, since the run's model is a copy of the last stage's."""


def is_trained(run_spec: RunSpec) -> bool:
    return (run_spec.directory / TRAINED_FILE).exists() and open_run_files(run_spec.directory).is_managed


def run_experiment(protocol: ExperimentProtocol, output_directory: Path, gallery: int = 0) -> Comparison | None:
    """Train, score and compare the runs of `protocol`. Every rank must call this; only rank 0 gets the result.

    Raises `StoppedBySignal` after a stop signal.
    """
    with handle_stop_signals():
        run_specs = plan_runs(protocol, output_directory.resolve())
        distributed = init_distributed(run_specs[0].config.runtime)
        experiment = _ExperimentRunner(protocol, output_directory.resolve(), run_specs, distributed)
        with translate_write_errors(output_directory):
            return experiment.run(gallery)


def _is_scored(files: ScoreFiles, name: str) -> bool:
    """Return whether the evaluation `name` is current. Old files without a weights digest and shortcuts are not."""
    files.check_writable(name)
    predictions = files.load_if_current(name)
    return predictions is not None and len(predictions.weights) > 0


class _ExperimentRunner:
    def __init__(
        self,
        protocol: ExperimentProtocol,
        output_directory: Path,
        run_specs: list[RunSpec],
        distributed: DistributedContext,
    ) -> None:
        self._protocol, self._output_directory, self._run_specs, self._distributed = (
            protocol,
            output_directory,
            run_specs,
            distributed,
        )
        self._sets = open_checked_sets(protocol, run_specs, distributed.world_size)
        self._files = OutputDirectory(output_directory, "experiment", list_experiment_files)
        self._parent_uploader: MlflowUploader | None = None
        self._scored_runs: list[RunSpec] = []
        self._sweeps: list[ResultRecord] = []
        self._artifacts: dict[str, bytes] = {}

    def run(self, gallery: int) -> Comparison | None:
        token = self._distributed.run_on_rank_zero(self._start_experiment)
        sweeps = defaultdict(list)
        for run_spec in self._run_specs:
            if run_spec.tests:
                sweeps[run_spec.row, run_spec.method, run_spec.replicate].append(run_spec)
        with self._distributed.synchronized_exit(self._close_parent):
            for number, run_spec in enumerate(self._run_specs, 1):
                if self._distributed.any_rank(is_stop_requested()):
                    raise StoppedBySignal(f"stopped before {run_spec.name}; run the same command to resume")
                self._train_run(run_spec, f"Run {number} of {len(self._run_specs)}", token)
                variants = sweeps[run_spec.row, run_spec.method, run_spec.replicate] if run_spec.tests else [run_spec]
                if run_spec is variants[-1]:
                    self._score_run(self._select_best_variant(variants))
            comparisons: list[Comparison] = []  # stays on rank 0
            self._distributed.run_on_rank_zero(lambda: comparisons.append(self._write_report(gallery)))
        self._distributed.run_on_rank_zero(lambda: publish_files(self._output_directory, self._artifacts))
        return comparisons[0] if comparisons else None

    def _close_parent(self, status: str) -> None:
        if self._parent_uploader:
            self._parent_uploader.close(status)

    def _start_experiment(self) -> str:
        protocol, output_directory = self._protocol, self._output_directory
        if open_run_files(output_directory).is_managed:
            raise UserError(
                f"{output_directory} contains a run, whose files an experiment would overwrite; "
                "pass a new directory as --out"
            )
        self._files.check_writable(*OUTPUT_FILES, PROTOCOL_FILE)
        get_tracking_files(output_directory).check_writable(TRACKING_STATE_FILE, EVALUATIONS_FILE)
        for run_spec in self._run_specs:
            RunDirectory(run_spec.directory, MlflowRunInfo()).check_no_conflicts(run_spec.config)
            open_run_files(run_spec.directory).check_writable(TRAINED_FILE)
        for run_spec in filter(is_trained, self._run_specs):
            stored = read_json_with_keys(run_spec.directory / TRAINED_FILE, "seed")
            if stored is None:
                raise UserError(
                    f"{run_spec.directory / TRAINED_FILE} is corrupt; restore it, or remove that run to train it again"
                )
            current = self._get_run_identity(run_spec)
            if changes := [
                f"{key} was {stored[key]}, now {current[key]}"
                for key in current
                if stored.get(key, current[key]) != current[key]
            ]:
                raise UserError(
                    f"{run_spec.directory} was trained with different settings: {'; '.join(changes)}; "
                    "restore them, or pass a new --out"
                )
        self._files.ensure_marker().write_text(
            PROTOCOL_FILE, yaml.safe_dump(protocol.model_dump(mode="json"), sort_keys=False)
        )
        tracking = self._run_specs[0].config.tracking
        params = flatten_dict(protocol.model_dump(include={"seeds", "folds", "split", "shards", "domains", "settings"}))
        run_info = MlflowRunInfo(
            name=output_directory.name,
            tags={"protocol": protocol.name, "role": "experiment", "folder": str(output_directory)},
        )
        params = {slugify_name(key): value for key, value in params.items()}
        self._parent_uploader = MlflowUploader(
            output_directory, resolve_store_uri(output_directory, tracking.uri), tracking.experiment, params, run_info
        )
        return self._parent_uploader.token

    def _get_run_identity(self, run_spec: RunSpec) -> dict[str, Any]:
        """Return the settings and shard fingerprints that a trained run must still match. Directories may move."""
        data = run_spec.config.data
        settings = normalize_init_path(
            select_immutable_settings(flatten_dict(run_spec.config.model_dump())), self._output_directory
        )
        teacher = run_spec.config.model.teacher_init
        return settings | {
            "model.teacher_init": teacher and Path(teacher).name,
            "the shards": [
                self._sets[location].manifest.fingerprint[:12] for location in (*data.labeled, *data.unlabeled)
            ],
        }

    def _train_run(self, run_spec: RunSpec, title: str, parent_token: str) -> None:
        distributed = self._distributed
        if not distributed.run_on_rank_zero(lambda: is_trained(run_spec)):
            distributed.run_on_rank_zero(lambda: stderr_console.print(f"\n{title}: {run_spec.name}", style="bold"))
            tags = {"protocol": self._protocol.name, "case": run_spec.row, "method": run_spec.method}
            tags |= {"replicate": run_spec.replicate, "role": "cell" if run_spec.tests else "teacher"}
            train_recipe(
                run_spec.config,
                run_spec.directory,
                MlflowRunInfo(name=run_spec.name, tags=tags, parent=(parent_token, self._output_directory.name)),
                summary=False,
            )
            identity = json.dumps(self._get_run_identity(run_spec), indent=1)
            distributed.run_on_rank_zero(lambda: open_run_files(run_spec.directory).write_text(TRAINED_FILE, identity))
        disposable = (
            DISPOSABLE_DIRECTORIES if run_spec.config.finetune.steps else (*DISPOSABLE_DIRECTORIES, "stages/train")
        )
        distributed.run_on_rank_zero(
            lambda: open_run_files(run_spec.directory).ensure_marker().remove_files(*disposable)
        )

    def _select_best_variant(self, variants: list[RunSpec]) -> RunSpec:
        """Return the variant with the highest validation AUC. The others are never scored on test data."""
        if not variants[0].variant:
            return variants[0]
        aucs = self._distributed.run_on_rank_zero(
            lambda: load_validation_aucs([run_spec.directory for run_spec in variants])
        )
        best = variants[aucs.index(max(aucs))]
        self._sweeps += [
            {
                "case": run_spec.row,
                "method": run_spec.method,
                "replicate": run_spec.replicate,
                "settings": run_spec.variant,
            }
            | {"val_auc": auc, "chosen": run_spec is best}
            for run_spec, auc in zip(variants, aucs, strict=True)
        ]
        return best

    def _score_run(self, run_spec: RunSpec) -> None:
        distributed = self._distributed
        self._scored_runs.append(run_spec)
        roles = [role for test in run_spec.tests.values() for role in (*test.shards, *test.reals)]
        test_sets = [self._sets[location] for location in self._protocol.get_locations(roles)]
        load_model = cache(lambda: load_on_every_rank(run_spec.directory, distributed, run_spec.ost))
        files = ScoreFiles(run_spec.directory)
        for shards in test_sets:
            name = format_evaluation_name(shards, self._protocol.split, run_spec.ost)
            if not distributed.run_on_rank_zero(partial(_is_scored, files, name)):
                model, adapter = load_model()
                unseen = UnseenSplit.from_model(model, shards, self._protocol.split)
                predictions = unseen.compute_predictions(
                    distributed, adapter, cache=self._create_feature_cache(run_spec, model)
                )
                distributed.run_on_rank_zero(partial(files.save, name, unseen, predictions))
        distributed.run_on_rank_zero(lambda: self._record_run(run_spec, test_sets))

    def _create_feature_cache(self, run_spec: RunSpec, model: StoredModel) -> FeatureCache | None:
        """Return a cache through which runs on one frozen backbone share test features, or None if there is none."""
        data = run_spec.config.data
        if run_spec.config.model.tune != "head" or not data.feature_cache:
            return None
        store = FeatureStore(Path(data.feature_cache))
        return FeatureCache(model.detector, model.settings.model_spec, store, self._distributed, data)

    def _record_run(self, run_spec: RunSpec, test_sets: list[ShardSet]) -> None:
        split, tests = format_split_name(self._protocol.split, run_spec.ost), self._load_all_predictions(run_spec)
        metrics = {
            f"{split}/{slugify_name(name)}": predictions.compute_flat_metrics() for name, predictions in tests.items()
        }
        record_evaluation(
            run_spec.directory,
            metrics,
            [DatasetUsage.from_shards(shards, self._protocol.split) for shards in test_sets],
        )
        publish_run(run_spec.directory, splits=(), with_model=run_spec.config.tracking.log_model)

    def _load_all_predictions(self, run_spec: RunSpec) -> Mapping[str, Predictions]:
        return {name: self._load_test_predictions(run_spec, test) for name, test in run_spec.tests.items()}

    def _load_test_predictions(self, run_spec: RunSpec, test: EvaluationSpec) -> Predictions:
        protocol = self._protocol
        parts: dict[str, Predictions] = {}
        for location in protocol.get_locations([*test.shards, *test.reals]):
            shards = self._sets[location]
            predictions = ScoreFiles(run_spec.directory).load(
                format_evaluation_name(shards, protocol.split, run_spec.ost)
            )
            provides_fakes = location in protocol.get_locations(test.shards)
            domain_mask = match_domains(predictions.domains, protocol.get_domain_names(test)) & provides_fakes
            parts.setdefault(
                shards.manifest.fingerprint, predictions.filter_fakes(domain_mask)[: protocol.test_samples]
            )
        return Predictions.from_concatenation(list(parts.values()))

    def _write_report(self, gallery: int) -> Comparison:
        protocol = self._protocol
        run_results = [
            RunResult(
                run_spec.row,
                run_spec.method,
                run_spec.replicate,
                run_spec.directory,
                self._load_all_predictions(run_spec),
                self._get_paper_results(run_spec),
            )
            for run_spec in self._scored_runs
            if run_spec.tests
        ]
        comparison = Comparison(protocol.name, protocol.description, run_results, protocol.split, self._sweeps)
        error_gallery = ErrorGallery(gallery, list(self._sets.values())) if gallery else None
        shareable = ComparisonReport(comparison).write(self._files, error_gallery)
        self._artifacts = shareable | {PROTOCOL_FILE: (self._output_directory / PROTOCOL_FILE).read_bytes()}
        add_results(self._output_directory, comparison.get_summary_metrics())
        return comparison

    def _get_paper_results(self, run_spec: RunSpec) -> dict[str, tuple[float, float | None]]:
        tests = self._protocol.paper.get(run_spec.config.model.backbone.partition(".")[0], {}).get(run_spec.case, {})
        return {test: methods[run_spec.method] for test, methods in tests.items() if run_spec.method in methods}
