"""Table formatting as Markdown, LaTeX or CSV, with every cell escaped."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}


def escape_formula(value: object) -> object:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def format_csv(records: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> str:
    text = io.StringIO()
    columns = columns or list(dict.fromkeys(key for record in records for key in record))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: escape_formula(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$#~])", r"\\\1", " ".join(text.split()))


def escape_latex(text: str) -> str:
    def escape_match(match: re.Match[str]) -> str:
        character = match[0]
        return (
            rf"\text{LATEX_NAMES[character]}{{}}"
            if character in LATEX_NAMES
            else "{[}"
            if character == "["
            else f"\\{character}"
        )

    return re.sub(r"[\\~^<>|&%$#_{}\[]", escape_match, " ".join(text.split()))


def format_with_interval(value: float | None, interval: Sequence[float] | None, format_spec: str = ".3f") -> str:
    if value is None:
        return "-"
    return format(value, format_spec) + (
        f" ({interval[0]:{format_spec}} to {interval[1]:{format_spec}})" if interval else ""
    )


@dataclass(frozen=True)
class TextTable:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def to_markdown(self) -> str:
        def format_row(cells: Iterable[str]) -> str:
            return f"| {' | '.join(map(escape_markdown, cells))} |"

        lines = [format_row(self.header), "|---" * len(self.header) + "|", *map(format_row, self.rows)]
        return "\n".join([f"**{escape_markdown(self.title)}**", "", *lines, ""])

    def to_latex(self) -> str:
        """Return LaTeX source that needs the booktabs package."""
        header, *rows = (" & ".join(map(escape_latex, cells)) + r" \\" for cells in (self.header, *self.rows))
        preamble = [r"\begin{table}\centering\footnotesize", rf"\caption{{{escape_latex(self.title)}}}"]
        body = [rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", r"\toprule", header, r"\midrule", *rows]
        return "\n".join([*preamble, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
