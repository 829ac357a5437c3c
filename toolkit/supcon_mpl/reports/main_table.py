"""The table for a paper: video AUC of each method on each test, with their mean, and the best in bold."""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from supcon_mpl.common.tables import escape_latex
from supcon_mpl.evaluation.exposure import LABELED, MIXED, NOT_LABELED, POSSIBLY_LABELED, UNLABELED_POOL
from supcon_mpl.reports.comparison import Comparison, ComparisonRow, ResultRecord, deduplicate_names
from supcon_mpl.reports.result_tables import list_caveats

EXPOSURE_MARKERS = {
    LABELED: ("‡", r"\ddagger", "Generators in the labeled training data"),
    MIXED: ("§", r"\mathsection", "Some generators in the labeled training data"),
    UNLABELED_POOL: ("†", r"\dagger", "Generators only in the unlabeled pool"),
    POSSIBLY_LABELED: ("¶", r"\mathparagraph", "Generators possibly among the labeled videos of a pool"),
    NOT_LABELED: ("?", "?", "Generators possibly in the unlabeled pool"),
}
"""The HTML marker, LaTeX marker and legend text. An asterisk would be read as significance."""


class AucTableEntry(NamedTuple):
    percent: str
    std: str = ""
    exposure: str | None = None
    is_best: bool = False

    @property
    def marker(self) -> str:
        return EXPOSURE_MARKERS[self.exposure][0] if self.exposure in EXPOSURE_MARKERS else ""

    def to_latex(self) -> str:
        text = rf"\textbf{{{self.percent}}}" if self.is_best else self.percent
        if self.std:
            text += rf"\,{{\scriptsize$\pm${self.std}}}"
        if self.exposure in EXPOSURE_MARKERS:
            text += f"$^{{{EXPOSURE_MARKERS[self.exposure][1]}}}$"
        return text


@dataclass(frozen=True)
class MainTable:
    caption: str
    columns: list[str]
    blocks: dict[str, dict[str, list[AucTableEntry | None]]]
    """By case and method."""
    notes: list[str]

    @property
    def legend(self) -> dict[str, tuple[str, str, str]]:
        entries = (entry for block in self.blocks.values() for row in block.values() for entry in row)
        used = {entry.exposure for entry in entries if entry}
        return {exposure: marker for exposure, marker in EXPOSURE_MARKERS.items() if exposure in used}

    def to_latex(self) -> str:
        """Return the table as LaTeX, which needs the packages booktabs and graphicx."""
        leading = ["Trained on", "Method"] if len(self.blocks) > 1 else ["Method"]
        lines = [" & ".join([*leading, *map(escape_latex, self.columns)]) + r" \\"]
        for case, block in self.blocks.items():
            lines.append(r"\midrule")
            for index, (method, entries) in enumerate(block.items()):
                names = ["" if index else escape_latex(case), escape_latex(method)][-len(leading) :]
                lines.append(" & ".join([*names, *(entry.to_latex() if entry else "--" for entry in entries)]) + r" \\")
        legend = "".join(f" $^{{{symbol}}}${meaning}." for _, symbol, meaning in self.legend.values())
        return "\n".join(
            [
                r"% Needs \usepackage{booktabs,graphicx}",
                *(f"% {' '.join(note.split())}" for note in self.notes),
                r"\begin{table}\centering",
                rf"\caption{{{escape_latex(self.caption)}{legend}}}\label{{tab:main}}",
                r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                rf"\begin{{tabular}}{{{'l' * (len(leading) + len(self.columns))}}}",
                r"\toprule",
                *lines,
                r"\bottomrule",
                r"\end{tabular}}",
                r"\end{table}",
                "",
            ]
        )


def build_main_table(comparison: Comparison) -> MainTable:
    results = {
        (result["case"], result["test"], result["method"]): result
        for result in comparison.results
        if result["level"] == "video"
        and ComparisonRow(result["case"], result["test"]) in comparison.predictions
        and None not in result["auc_of_each_run"]
    }
    tests, blocks = deduplicate_names(test for _, test, _ in results), {}
    for case in deduplicate_names(case for case, _, _ in results):
        rows = [_build_row([results.get((case, test, method)) for test in tests]) for method in comparison.methods]
        columns = [_mark_best(list(column)) for column in zip(*rows, strict=True)]
        blocks[case] = dict(zip(comparison.methods, map(list, zip(*columns, strict=True)), strict=True))
    column_names = [*tests, "Mean"] if len(tests) > 1 else tests
    return MainTable(_format_caption(comparison, len(tests)), column_names, blocks, list_caveats(comparison))


def _build_row(results: list[ResultRecord | None]) -> list[AucTableEntry | None]:
    row = [_build_entry(result["auc_of_each_run"], result["met"]) if result else None for result in results]
    if len(results) > 1:
        by_run = zip(*(result["auc_of_each_run"] for result in results if result), strict=True)
        row.append(_build_entry([fmean(aucs) for aucs in by_run], None))
    return row


def _build_entry(aucs: list[float], exposure: str | None) -> AucTableEntry:
    return AucTableEntry(f"{100 * fmean(aucs):.1f}", f"{100 * stdev(aucs):.1f}" if len(aucs) > 1 else "", exposure)


def _mark_best(column: list[AucTableEntry | None]) -> list[AucTableEntry | None]:
    """Mark the highest entries of `column`. Compare the rounded values, so that ties as printed are all marked."""
    percentages = [float(entry.percent) for entry in column if entry]
    if len(percentages) < 2:
        return column
    return [entry._replace(is_best=float(entry.percent) == max(percentages)) if entry else None for entry in column]


def _format_caption(comparison: Comparison, test_count: int) -> str:
    split = "all splits" if comparison.split == "all" else f"the {comparison.split} split"
    run_count = len(comparison.replicates)
    aggregation = f"mean and standard deviation of {run_count} runs" if run_count > 1 else "one run each"
    sentences = {
        f"Video AUC (%) on {split}, {aggregation}.": True,
        "The highest is in bold, whether or not its lead is significant.": len(comparison.methods) > 1,
        "The last column weights the tests equally.": test_count > 1,
        "Synthetic data.": comparison.synthetic,
        "Splits as published.": comparison.as_published,
        "The audit found shortcuts in the data, so the results may be inflated.": bool(comparison.shortcuts),
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)
