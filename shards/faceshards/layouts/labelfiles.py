"""Tolerant parsers for label files: JSON, text lists and CSV."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from faceshards.errors import UserError

DELIMITERS = ",;\t|"
MAX_HEADER_SEARCH_ROWS = 50


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); make the file readable or remove it") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}); download it again") from error


def read_list(path: Path, entry_pattern: str, example: str) -> list[re.Match[str]]:
    """Return the match of `entry_pattern` on each line.

    Title lines are skipped. A line with a filename but no match raises a `UserError` that shows `example`.
    """
    pattern, filename_pattern = re.compile(entry_pattern), re.compile(r"\d\.(mp4|jpg|png)")
    matches = []
    for line_number, line in enumerate(read_text(path).lower().splitlines(), 1):
        line_matches = list(pattern.finditer(line[:1000]))
        if len(line_matches) > 1 or (not line_matches and filename_pattern.search(line)):
            raise UserError(
                f"{path}, line {line_number}, does not match the format `{example}`; download the file again"
            )
        matches += line_matches
    if not matches:
        raise UserError(f"{path} has no line in the format `{example}`; download it again")
    return matches


def read_table(path: Path, key_columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield `(line_number, row)` for the rows below the header, which must name one of `key_columns`.

    Column names are lowercased and stripped of spaces and punctuation, so `File name` becomes `filename`.
    """
    text = read_text(path)
    try:
        headers = [header for delimiter in DELIMITERS if (header := _find_header(text, delimiter, key_columns))]
        if not headers:
            raise UserError(f"{path} has no column named {next(iter(key_columns))}; add a header row that has one")
        _, delimiter, header_line, columns = max(headers)
        if repeated := [name for name in columns if name and columns.count(name) > 1]:
            raise UserError(f"{path} has two columns named {repeated[0]}; rename or remove one")
        for line, values in _iterate_rows(text, delimiter):
            if line <= header_line or not any(values) or list(map(_normalize_column_name, values)) == columns:
                continue
            if any(values[len(columns) :]):
                raise UserError(
                    f"{path}, line {line}, has more fields than the header; quote values containing {delimiter!r}"
                )
            yield line, dict.fromkeys(columns, "") | dict(zip(columns, values, strict=False))
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV file ({error}); save it as CSV UTF-8") from error


def _find_header(text: str, delimiter: str, key_columns: Collection[str]) -> tuple[int, str, int, list[str]] | None:
    """Return `(column_count, delimiter, line_number, columns)` of the widest early row with a key column."""
    candidates = []
    for _, (line, values) in zip(range(MAX_HEADER_SEARCH_ROWS), _iterate_rows(text, delimiter), strict=False):
        columns = list(map(_normalize_column_name, values))
        # A row that names a file is data, even if one of its fields is "video".
        if any(name in key_columns for name in columns) and not any(
            re.search(r"\w[./\\]\w", value) for value in values
        ):
            candidates.append((sum(map(bool, columns)), delimiter, line, columns))
    return max(candidates, key=lambda header: header[0], default=None)


def _iterate_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, [value.strip() for value in values]) for values in reader)


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())
