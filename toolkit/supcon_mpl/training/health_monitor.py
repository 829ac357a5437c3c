"""Detect training that runs but does not learn."""

from collections.abc import Iterator, Mapping

from supcon_mpl.common.errors import UserError

MAX_CONSECUTIVE_BAD_STEPS = 50
MIN_CLASS_FRACTION = 0.01


class HealthMonitor:
    """Counters of the consecutive steps for which each failure condition has held."""

    def __init__(self, stage_steps: int) -> None:
        self._warn_after_steps = min(MAX_CONSECUTIVE_BAD_STEPS, stage_steps)
        self._consecutive_steps = dict.fromkeys(("overflow", "none_accepted", "single_class"), 0)

    def check_metrics(self, metrics: Mapping[str, float], step_count: int) -> Iterator[str]:
        """Yield new warnings for `metrics`, the means over the last `step_count` steps. Raise on lasting overflow."""
        conditions = {
            "overflow": metrics["skipped"] == 1,
            "none_accepted": metrics.get("accepted") == 0,
            "single_class": abs(metrics.get("pseudo_fake_share", 0.5) - 0.5) >= 0.5 - MIN_CLASS_FRACTION,
        }
        previous_counts = self._consecutive_steps
        self._consecutive_steps = {
            name: previous_counts[name] + step_count if is_met else 0 for name, is_met in conditions.items()
        }
        triggered = {
            name
            for name, count in self._consecutive_steps.items()
            if previous_counts[name] < self._warn_after_steps <= count
        }
        if self._consecutive_steps["overflow"] >= MAX_CONSECUTIVE_BAD_STEPS:
            raise UserError(
                f"the loss or its gradient has not been finite for {self._consecutive_steps['overflow']} steps, "
                "which were skipped; lower optimizer.lr in a new run, or set runtime.precision=fp32"
            )
        if "overflow" in triggered:
            yield "every step so far had a loss or gradient that was not finite, and was skipped; lower optimizer.lr"
        if "none_accepted" in triggered:
            yield (
                f"no pseudo label has been accepted for {self._consecutive_steps['none_accepted']} steps, "
                "so the student is not learning; raise pretrain.steps or lower method.threshold"
            )
        if "single_class" in triggered:
            majority_class = "fake" if metrics["pseudo_fake_share"] > 0.5 else "real"
            yield (
                f"for {self._consecutive_steps['single_class']} steps nearly every accepted pseudo label has been "
                f"'{majority_class}'; check that the unlabeled data contains both classes, or raise pretrain.steps"
            )
