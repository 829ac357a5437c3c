"""On synthetic faces, train a detector and adapt it to a new generator without labels. Nothing is downloaded."""

import argparse
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from supcon_mpl.common.errors import UserError

KNOWN_GENERATORS, NEW_GENERATOR = ("swap", "lipsync"), "blur"
FRAMES_PER_VIDEO = 2
SINGLE_STAGE_OVERRIDES = "method.name=supervised", "pretrain.steps=0", "finetune.steps=0"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="(default: demo)")
    parser.add_argument(
        "--people", type=int, default=150, metavar="N", help="to generate, from 10 to 1,000 (default: 150)"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for the first training, such as seed=1")


def run_command(args: argparse.Namespace) -> None:
    from faceshards.filesystem.outputs import translate_write_errors
    from faceshards.store.manifest import MANIFEST_FILENAME
    from faceshards.synthetic import write_corpus, write_pool
    from supcon_mpl.common.console import stderr_console

    if not 10 <= args.people <= 1000:
        raise UserError(f"--people must be from 10 to 1,000, not {args.people}")
    output_directory = args.out
    corpus, shards, pool = (output_directory / f"synthetic-{name}" for name in ("videos", "shards", "pool"))
    base_run, adapted_run = output_directory / "supervised", output_directory / "adapted"

    _print_heading(
        f"1. A lab has labeled videos: real ones, and fakes of two generators, {' and '.join(KNOWN_GENERATORS)}."
    )
    with translate_write_errors(output_directory):
        has_shards, is_adapted = (shards / MANIFEST_FILENAME).exists(), adapted_run.exists()
    if not has_shards:
        _generate_videos(corpus, partial(write_corpus, people=args.people, frames=FRAMES_PER_VIDEO))
        _run_subcommand("shard", corpus, "--out", shards, "--part", "1/1")  # every input, even under a launcher
    data_overrides = f"data.labeled={shards}", f"data.labeled_domains=[{','.join(KNOWN_GENERATORS)}]"
    _run_subcommand("train", "demo", *SINGLE_STAGE_OVERRIDES, *data_overrides, *args.overrides, "--out", base_run)

    _print_heading(f"2. A new generator appears, {NEW_GENERATOR}. It made half of the videos in an unlabeled pool.")
    if not is_adapted:
        _generate_videos(
            pool, partial(write_pool, family=NEW_GENERATOR, people=4 * args.people // 3, frames=FRAMES_PER_VIDEO)
        )
    _run_subcommand("adapt", base_run, pool, "--out", adapted_run)

    _print_heading("3. Both detectors, on people that neither has seen.")
    _compare_runs(base_run, adapted_run, shards, output_directory / "report")
    example_video = corpus / f"fake/{NEW_GENERATOR}/0000_{NEW_GENERATOR}.mp4"
    stderr_console.print(f"Try:    supcon-mpl predict {shlex.join([str(adapted_run), str(example_video)])}")
    stderr_console.print("These faces are synthetic: the metrics only show that the toolkit runs.")


def _compare_runs(base_run: Path, adapted_run: Path, shards: Path, report_directory: Path) -> None:
    from contextlib import redirect_stdout

    from supcon_mpl import api
    from supcon_mpl.common.console import print_table
    from supcon_mpl.common.tables import format_with_interval

    before, after = (api.evaluate(run, shards)["domains"] for run in (base_run, adapted_run))
    exposure = dict.fromkeys(KNOWN_GENERATORS, "labeled") | {NEW_GENERATOR: "unlabeled"}
    rows = [
        (
            name,
            exposure.get(name, "unseen"),
            *(
                format_with_interval(domains[name]["video"]["auc"], domains[name]["video"]["auc_interval"])
                for domains in (before, after)
            ),
        )
        for name in sorted(before, key=lambda name: (name not in KNOWN_GENERATORS, name != NEW_GENERATOR))
    ]
    with redirect_stdout(None):
        _run_subcommand("compare", base_run, adapted_run, "--out", report_directory)
    print_table(["generator", "exposure", f"video AUC, {base_run.name}", adapted_run.name], rows)


def _print_heading(text: str) -> None:
    from supcon_mpl.common.console import stderr_console

    stderr_console.print(f"\n{text}", style="bold")


def _run_subcommand(*values: object) -> None:
    from supcon_mpl.cli import main

    arguments = list(map(str, values))
    _print_heading(f"$ supcon-mpl {shlex.join(arguments)}")
    main(arguments)


def _generate_videos(videos: Path, write_videos: Callable[[Path], None]) -> None:
    from faceshards.filesystem.outputs import OutputDirectory, translate_write_errors

    directory = OutputDirectory(videos.parent, "demo")
    with translate_write_errors(directory.path), directory.ensure_marker().create_lock():
        directory.recover_writes()
        directory.remove_files(videos.name)
        if any(path.is_file() for path in videos.rglob("*")):
            raise UserError(f"{videos} contains other files; choose another --out")
        with directory.stage_directory(videos.name) as temporary_path:
            write_videos(temporary_path)
