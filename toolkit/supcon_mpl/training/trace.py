"""A profiler trace of a few steps, for chrome://tracing or Perfetto."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile, schedule

WARMUP_STEPS = 3


@contextmanager
def trace_steps(step_count: int, path: Path) -> Iterator[Callable[[], None]]:
    """Write a trace of `step_count` steps to `path`. Call the yielded function after each step."""
    if not step_count:
        yield lambda: None
        return
    path.parent.mkdir(exist_ok=True)
    profiler_schedule = schedule(wait=WARMUP_STEPS - 1, warmup=1, active=step_count, repeat=1)
    with profile(
        schedule=profiler_schedule,
        on_trace_ready=lambda finished_profiler: finished_profiler.export_chrome_trace(str(path)),
    ) as profiler:
        yield profiler.step
