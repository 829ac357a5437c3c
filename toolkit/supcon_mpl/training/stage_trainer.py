"""The training loop of one stage, which is the same for every method."""

from collections.abc import Mapping
from copy import deepcopy

from torch import Tensor

from supcon_mpl.common.console import create_progress_bar, print_warning, stderr_console
from supcon_mpl.common.errors import StoppedBySignal
from supcon_mpl.common.signals import is_stop_requested
from supcon_mpl.data.loading.loader import FaceLoader
from supcon_mpl.data.selection.samples import Samples
from supcon_mpl.models.detector import Detector
from supcon_mpl.models.store import SETTINGS_FILE, WEIGHTS_FILE, load_settings
from supcon_mpl.training.checkpoints import Checkpoint, write_checkpoint
from supcon_mpl.training.context import TrainingContext
from supcon_mpl.training.health_monitor import HealthMonitor
from supcon_mpl.training.metrics_meter import MetricsMeter
from supcon_mpl.training.model_selection import can_select_teacher
from supcon_mpl.training.plan import Stage
from supcon_mpl.training.provenance import ValidationResult
from supcon_mpl.training.run_directory import TEACHER
from supcon_mpl.training.step_runner import StepRunner
from supcon_mpl.training.trace import trace_steps
from supcon_mpl.training.validation import can_validate
from supcon_mpl.training.weight_averaging import WeightAverage
from supcon_mpl.training.weights import AVERAGE, gather_checkpoint_tensors, load_synchronized_weights, restore_weights

PROGRESS_FORMATS = {"images_per_second": "{:.0f} img/s", "accepted": "accepted {:.0%}", "val_auc": "val AUC {:.3f}"}


class StageTrainer:
    def __init__(
        self,
        context: TrainingContext,
        stage: Stage,
        networks: dict[str, Detector],
        checkpoint: Checkpoint | None,
        method_state: Mapping[str, Tensor],
    ) -> None:
        """Prepare `stage`, resuming from `checkpoint` if there is one. `method_state` initializes `Method.state`."""
        self._context, self._stage, self._networks = context, stage, networks
        config, distributed = context.config, context.distributed
        self._output_network = networks[stage.networks[-1]]
        # No averaging or best-step selection for a teacher: it continues from its last weights, shared or not.
        trains_student = stage.networks[-1] == "student"
        self._validation_network = context.batch_source.create_validation_network(self._output_network)
        self._average: WeightAverage | None = None
        online_network = self._output_network
        if trains_student and config.optimizer.average:
            average = deepcopy(self._output_network).to(distributed.device)
            if checkpoint:
                average.load_state_dict(restore_weights(checkpoint, distributed)[AVERAGE])
            self._output_network, self._networks = average, networks | {AVERAGE: average}
        self._loader = FaceLoader(config.model.size, distributed.device, distributed.core_count, config.data.cache_gb)
        start_step = checkpoint.record.step if checkpoint else 0
        self._step_runner = StepRunner(
            stage, networks, context.data, self._loader, context.batch_source, config, distributed, start_step
        )
        self._step_runner.method.state |= {name: tensor.to(distributed.device) for name, tensor in method_state.items()}
        if trains_student and config.optimizer.average:
            self._average = WeightAverage(online_network, self._output_network, config.optimizer.average)
        if checkpoint:
            self._step_runner.restore_state(checkpoint)
        self._meter = MetricsMeter(sum(stage.batch_sizes.values()), self._loader, self._step_runner.backend)
        self._health_monitor = HealthMonitor(stage.steps)
        self._keeps_best = trains_student and config.validation.keep == "best" and can_validate(context.data.validation)
        self._best_auc = distributed.run_on_rank_zero(self._read_best_auc) if checkpoint and self._keeps_best else -1
        self._latest_metrics: dict[str, float] = {}
        self._pending_metrics = checkpoint.record.pending_metrics if checkpoint else None

    def run_steps(self) -> None:
        context = self._context
        trace_path = context.run_directory.path / "traces" / f"{self._stage.name}.json"
        if context.config.log.trace and context.distributed.is_main:
            context.run_directory.files.reserve_file(f"traces/{trace_path.name}")
        trace_step_count = context.config.log.trace if context.distributed.is_main else 0
        try:
            with (
                create_progress_bar(context.distributed.is_main) as progress_bar,
                trace_steps(trace_step_count, trace_path) as step_profiler,
            ):
                task = progress_bar.add_task(
                    f"{self._stage.name:8}", total=self._stage.steps, completed=self._step_runner.step, note=""
                )
                if self._pending_metrics is not None:
                    self._log_metrics(self._step_runner.step, self._pending_metrics, should_validate=True)
                    self._save_checkpoint(self._step_runner.step)
                    self._meter.reset_window()
                while self._step_runner.step < self._stage.steps:
                    self._meter.add_step(self._step_runner.train_step())
                    if self._average:
                        self._average.update_average(self._step_runner.step)
                    self._finish_step(self._step_runner.step)
                    step_profiler()
                    progress_bar.update(task, advance=1, note=self._format_progress())
        finally:
            self._loader.close()

    def _format_progress(self) -> str:
        return ", ".join(
            template.format(self._latest_metrics[name])
            for name, template in PROGRESS_FORMATS.items()
            if name in self._latest_metrics
        )

    def _finish_step(self, step: int) -> None:
        context, config = self._context, self._context.config
        is_last_step, should_stop = step == self._stage.steps, context.distributed.any_rank(is_stop_requested())
        should_validate = is_last_step or step % config.validation.every == 0
        should_log = should_validate or step % config.log.every == 0
        if should_log:
            self._log_metrics(
                step, self._meter.compute_means() | {"lr": self._stage.compute_lr(step - 1)}, should_validate
            )
        if is_last_step or should_stop or step % config.checkpoint.every == 0:
            with self._meter.pause_timer():
                self._save_checkpoint(step)
        if should_log:
            self._meter.reset_window()
        if should_stop:
            raise self._create_stop_error(step)

    def _create_stop_error(self, step: int) -> StoppedBySignal:
        return StoppedBySignal(f"stopped after step {step} of {self._stage.name}; run the same command to resume")

    def _log_metrics(self, step: int, metrics: dict[str, float], should_validate: bool) -> None:
        context = self._context
        if should_validate:
            try:
                metrics = metrics | self._validate_and_save(step)
            except StoppedBySignal:
                self._save_checkpoint(step, pending_metrics=metrics)
                raise self._create_stop_error(step) from None
        self._latest_metrics |= metrics
        if context.distributed.is_main:
            context.run_directory.metrics_log.log_metrics(self._stage.name, step, metrics)
            # A log file has no progress bar.
            if should_validate and step < self._stage.steps and not stderr_console.is_terminal:
                stderr_console.print(f"{self._stage.name:8} {step}/{self._stage.steps} {self._format_progress()}")
        for warning in self._health_monitor.check_metrics(metrics, len(self._meter)):
            if context.distributed.is_main:
                print_warning(warning)

    def _validate_and_save(self, step: int) -> dict[str, float]:
        """Validate and save the stage's model. Call this before the checkpoint: a resumed run skips completed steps."""
        context, name = self._context, self._stage.name
        detector = load_synchronized_weights(self._output_network, self._validation_network, context.distributed)
        result = self._validate_network(detector)
        if (result.auc or 0) >= self._best_auc if self._keeps_best else step == self._stage.steps:
            self._best_auc = result.auc or 0
            self._save_model(detector, name, step, result)
        if step == self._stage.steps and "teacher" in self._stage.networks[:-1] and can_select_teacher(context):
            teacher = load_synchronized_weights(
                self._networks["teacher"], self._validation_network, context.distributed
            )
            self._save_model(teacher, TEACHER, step, self._validate_network(teacher))
        return {} if result.auc is None else {"val_auc": result.auc}

    def _validate_network(self, network: Detector) -> ValidationResult:
        context = self._context
        return context.batch_source.validate_network(
            network, context.data.validation, self._loader, self._select_calibration_fakes()
        )

    def _select_calibration_fakes(self) -> Samples | None:
        """Return the unlabeled samples that the method counts as fakes, at most as many as validation has."""
        is_fake, data = self._step_runner.method.get_pseudo_fake_mask(), self._context.data
        if is_fake is None:
            return None
        return data.unlabeled[is_fake.cpu().numpy()][: int(data.validation.get_column("label").sum())]

    def _save_model(self, network: Detector, name: str, step: int, result: ValidationResult) -> None:
        self._context.save_model(self._context.batch_source.assemble_detector(network), name, step, result)

    def _read_best_auc(self) -> float:
        directory = self._context.run_directory.get_stage_model_path(self._stage.name)
        is_complete = (directory / WEIGHTS_FILE).exists() and (directory / SETTINGS_FILE).exists()
        return (load_settings(directory).val_auc or 0) if is_complete else -1

    def _save_checkpoint(self, step: int, pending_metrics: dict[str, float] | None = None) -> None:
        context = self._context
        tensors = gather_checkpoint_tensors(self._networks, context.distributed) | self._step_runner.gather_state()
        record = context.create_checkpoint_record(self._stage.name, step, pending_metrics)
        context.distributed.run_on_rank_zero(
            lambda: write_checkpoint(context.run_directory.files, Checkpoint(record, tensors))
        )
