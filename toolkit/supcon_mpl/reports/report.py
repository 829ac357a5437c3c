"""The files of a comparison: tables in four formats, figures, the error list and a self-contained HTML page."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader

from faceshards.filesystem.outputs import OutputDirectory
from supcon_mpl.common.tables import TextTable, escape_latex, escape_markdown, format_csv
from supcon_mpl.evaluation.metrics import describe_unavailable_metrics
from supcon_mpl.reports.comparison import Comparison, ResultRecord
from supcon_mpl.reports.figures import render_figures
from supcon_mpl.reports.main_table import build_main_table
from supcon_mpl.reports.result_tables import (
    build_detail_tables,
    build_summary_tables,
    drop_constant_case_column,
    format_caption,
    list_caveats,
)
from supcon_mpl.reports.training_data import ROLE_TITLES, describe_data_by_role
from supcon_mpl.reports.worst_errors import ErrorGallery, build_decision_table, build_gallery_rows, format_errors_csv

REPORT_FILE, ERRORS_FILE, FIGURES_DIRECTORY = "report.html", "errors.csv", "figures"
TABLE_FILES = ("results.json", "results.csv", "differences.csv", "results.md", "results.tex", "main-table.tex")
OUTPUT_FILES = (*TABLE_FILES, ERRORS_FILE, REPORT_FILE)


def serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    metadata = {key: getattr(comparison, key) for key in ("title", "split", "replicates", "synthetic", "as_published")}
    metadata |= {
        "shortcuts": comparison.shortcuts,
        "backbones": comparison.backbones,
        "sweeps": comparison.sweeps,
        "notes": comparison.notes,
    }
    return metadata | {"results": comparison.results, "differences": comparison.differences}


def _flatten_record(record: ResultRecord, comparison: Comparison) -> ResultRecord:
    flat: ResultRecord = {}
    for key, value in record.items():
        if key.endswith("_interval"):
            bound_keys = (key.replace("interval", bound) for bound in ("low", "high"))
            flat |= dict(zip(bound_keys, value or (None, None), strict=True))
        elif not isinstance(value, list):
            flat[key] = value
    flat |= {"runs": ", ".join(comparison.replicates), "synthetic": comparison.synthetic}
    return flat | {"withheld": describe_unavailable_metrics([record]), "shortcuts": "; ".join(comparison.shortcuts)}


def _build_training_table(comparison: Comparison) -> TextTable:
    rows = [
        [run.case, run.method, *describe_data_by_role(comparison.models[run.directory]).values()]
        for run in comparison.get_first_replicate()
        if run.directory
    ]
    table = TextTable(
        f"Training data{comparison.first_replicate_suffix}", ["case", "method", *ROLE_TITLES.values()], rows
    )
    return drop_constant_case_column(comparison, table)


def _render_text_files(comparison: Comparison) -> dict[str, str]:
    tables = [*build_summary_tables(comparison), *build_detail_tables(comparison)]
    notes = [format_caption(comparison), *list_caveats(comparison)]
    markdown = [f"# {escape_markdown(comparison.title)}\n", *(f"{escape_markdown(note)}\n" for note in notes)]
    latex = [*(f"{escape_latex(note)}\n" for note in notes), *(f"{table.to_latex()}\\clearpage" for table in tables)]
    return {
        "results.json": json.dumps(serialize_comparison(comparison), indent=1),
        "results.csv": format_csv([_flatten_record(record, comparison) for record in comparison.results]),
        "differences.csv": format_csv([_flatten_record(record, comparison) for record in comparison.differences]),
        "results.md": "\n".join([*markdown, *(table.to_markdown() for table in tables)]),
        "results.tex": "\n".join(latex),
        "main-table.tex": build_main_table(comparison).to_latex(),
    }


class ComparisonReport:
    def __init__(self, comparison: Comparison, run_tables: Sequence[TextTable] = ()) -> None:
        self._comparison, self._figures = comparison, render_figures(comparison)
        self._run_tables = [_build_training_table(comparison), *run_tables]

    def render_shareable_files(self) -> dict[str, bytes]:
        """Render every file except the error list, which names videos. None contains a face."""
        texts = _render_text_files(self._comparison) | {REPORT_FILE: self.render_html()}
        files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        for figure in self._figures:
            files |= {
                f"{FIGURES_DIRECTORY}/{figure.name}.svg": figure.svg,
                f"{FIGURES_DIRECTORY}/{figure.name}.pdf": figure.pdf,
            }
        return files

    def render_html(self, gallery: ErrorGallery | None = None) -> str:
        comparison, cases = self._comparison, self._comparison.cases
        template = Environment(loader=PackageLoader(__package__, "."), autoescape=True).get_template(REPORT_FILE)
        return template.render(
            comparison=comparison,
            caption=format_caption(comparison),
            caveats=list_caveats(comparison),
            main_table=build_main_table(comparison),
            summary_tables=build_summary_tables(comparison),
            detail_tables=build_detail_tables(comparison),
            decision_table=build_decision_table(comparison),
            run_tables=[table for table in self._run_tables if table.rows],
            cases=cases,
            figures=self._figures,
            gallery_rows={case: list(build_gallery_rows(comparison, case, gallery)) for case in cases}
            if gallery
            else {},
        )

    def write(self, output_directory: OutputDirectory, gallery: ErrorGallery | None = None) -> dict[str, bytes]:
        """Write every file to `output_directory` and return the shareable ones."""
        shareable = self.render_shareable_files()
        texts = {ERRORS_FILE: format_errors_csv(self._comparison)}
        if gallery:
            texts[REPORT_FILE] = self.render_html(gallery)
        files = shareable | {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        output_directory.check_writable(*files)
        output_directory.remove_files(
            *(name for name in output_directory.list_files(FIGURES_DIRECTORY) if name not in files)
        )
        for name, content in files.items():
            output_directory.write_bytes(name, content)
        return shareable
