"""Run each test in a separate process with a timeout, so that a hang or a CUDA error does not affect other tests."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "timeout"]
TIMEOUT_BANNER = re.compile(r"^\++ Timeout \++$", re.MULTILINE)
"""pytest-timeout prints this around the thread stacks. Its exit status is 1, the same as for a failed test."""


def run_test(directory: Path, test: str, log: Path, timeout_seconds: float, deadline: float) -> str:
    """Run `test` and return its outcome: passed, FAILED, HUNG, skipped or NOT RUN.

    `timeout_seconds` covers the test and its fixtures. `deadline`, a `time.monotonic()` value, also ends a process
    that hangs where pytest-timeout cannot act: in an import, at exit, or while it holds the GIL.
    """
    remaining_seconds = deadline - time.monotonic()
    if remaining_seconds <= 0:
        return "NOT RUN"
    # The default method raises from a signal handler, which cannot run during a hung CUDA call.
    command = [*PYTEST, "-q", "--tb=short", f"--timeout={timeout_seconds}", "--timeout-method=thread"]
    command += ["-o", f"faulthandler_timeout={0.8 * remaining_seconds}", test]  # log the stacks before the deadline
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=directory, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(remaining_seconds)
        except subprocess.TimeoutExpired:
            return "HUNG"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # including any ranks that the test started
    log_text = log.read_text(errors="replace")
    if status:
        return "HUNG" if TIMEOUT_BANNER.search(log_text) else "FAILED"
    return "passed" if "1 passed" in log_text else "skipped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--each", type=float, required=True, help="timeout for one test, in seconds")
    parser.add_argument("--all", type=float, required=True, help="timeout for all tests, in seconds")
    parser.add_argument("--at-once", type=int, default=max(3, min(6, len(os.sched_getaffinity(0)) // 3)))
    parser.add_argument("-k", default="test", help="run only the tests that match this pytest expression")
    args = parser.parse_args()
    os.environ.pop("PYTEST_ADDOPTS", None)  # an option such as -v would change the output that is parsed here
    deadline, directory = time.monotonic() + args.all, args.directory.resolve()
    collect_command = [*PYTEST, "--collect-only", "-q", "--rootdir", ".", "-k", args.k, "."]
    lines = subprocess.check_output(collect_command, cwd=directory, text=True, timeout=args.all).splitlines()

    def run_and_record(index: int, test: str) -> bool:
        log = args.out / f"test-{index:02d}.txt"
        outcome = run_test(directory, test, log, args.each, deadline)
        line = f"{outcome:8} {test} ({log.name})"
        print(line, flush=True)
        with (args.out / "tests.txt").open("a") as summary:
            summary.write(f"{line}\n")
        return outcome in ("passed", "skipped")

    tests = [line for line in lines if "::" in line]
    with ThreadPoolExecutor(args.at_once) as executor:
        outcomes = list(executor.map(run_and_record, range(len(tests)), tests))
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
