"""The MLflow artifacts of a run or an experiment. None contains a face or a video's name."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from supcon_mpl.distributed.context import init_distributed
from supcon_mpl.evaluation.evaluate import EvaluationResult
from supcon_mpl.evaluation.score_files import ScoreFiles
from supcon_mpl.models.store import find_model
from supcon_mpl.reports.card import render_model_card
from supcon_mpl.reports.compare import compare_runs
from supcon_mpl.reports.report import REPORT_FILE
from supcon_mpl.tracking.artifacts import upload_artifacts
from supcon_mpl.tracking.flavors import save_media_model
from supcon_mpl.training.run_directory import CONFIG, MODEL

MODEL_CARD_FILE = "model-card.md"
REPORT_FILES = {"test": REPORT_FILE, **{split: f"report-{split}.html" for split in ("train", "val", "all")}}


def publish_run(run: Path, splits: Iterable[str] = REPORT_FILES, with_model: bool = False) -> None:
    """Upload the config and model card of `run`, and a report for each of `splits` that it was evaluated on.

    The report of an evaluation with earlier weights states that the current weights have no results.
    """

    def write_artifacts(directory: Path) -> None:
        shutil.copyfile(run / CONFIG, directory / CONFIG)
        (directory / MODEL_CARD_FILE).write_text(render_model_card(run, with_templates=False), encoding="utf-8")
        for split in filter(ScoreFiles(run).list_names, splits):
            html = compare_runs([run], split).build_report().render_html()
            (directory / REPORT_FILES[split]).write_text(html, encoding="utf-8", errors="backslashreplace")
        if with_model:
            save_media_model(find_model(run), directory / MODEL)

    if (run / CONFIG).is_file():  # a stage directory or an export has no config
        upload_artifacts(run, write_artifacts)


def publish_after_evaluation(results: Iterable[EvaluationResult], run: Path, split: str) -> Iterator[EvaluationResult]:
    """Yield `results`, then update the artifacts of `run`. Every rank must call this."""
    yield from results
    init_distributed().run_on_rank_zero(lambda: publish_run(run, [split]))


def publish_files(experiment: Path, files: Mapping[str, bytes]) -> None:
    def write_artifacts(directory: Path) -> None:
        for name, content in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(content)

    upload_artifacts(experiment, write_artifacts)
