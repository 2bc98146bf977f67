"""The cells below a log's header, as a data frame whose index is the row number that a spreadsheet shows."""

from __future__ import annotations

import csv
import itertools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from jaxlc.analysis.logs.columns import has_decimal_comma
from jaxlc.analysis.logs.header import Header, Wanted, find_header

MAX_BYTES = 2**30
HEAD_LINES, MAX_LINE = 200, 2**17  # how far the header is looked for, and the longest line there


class Table(NamedTuple):
    """The frame's columns are numbered as the header's names are."""

    header: Header
    frame: pd.DataFrame
    decimal: str


def read_table(path: Path, wanted: Wanted, decimal: str | None) -> Table:
    """Look at the first lines, then let pandas read the rest once."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(
            f"the file has {size / 2**30:.1f} GiB, but the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Load it yourself, and pass the arrays to jaxlc.identify"
        )
    if not path.is_file():
        raise ValueError("it must be a file, not a folder or a pipe")
    with path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(MAX_LINE), ""), HEAD_LINES))
    if not "".join(lines).strip():
        raise ValueError("the file is empty")
    if "\0" in lines[0] or max(map(len, lines)) == MAX_LINE:
        raise ValueError("the file is not a table in UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'")
    try:
        header = find_header(lines, wanted)
    except csv.Error as error:
        raise ValueError(f"the first {len(lines)} rows are not a table ({error}): look for a stray quote") from None
    body = header.below
    notes = sum(1 for _ in itertools.takewhile(lambda cells: _is_note(cells, header), body[:3]))
    numeric = [i for role in ("time", "states", "actions") for i in header.columns[role]]
    if decimal is None:
        comma = has_decimal_comma(cells[i] for cells in body[notes:] for i in numeric if i < len(cells))
        decimal = "," if comma else "."
    named = max(i for i, name in enumerate(header.names) if name) + 1
    width = max([named, *map(len, body[notes:])])
    padded = any(line.startswith(" ") or f"{header.separator} " in line for line in lines[header.row + 1 :])
    frame = _parse(path, header, header.row + 1 + notes, width, decimal, padded or header.separator == " ")
    for column in range(named, width):
        filled = frame[column].dropna().astype(str).str.strip() != ""
        if filled.any():
            raise ValueError(_too_wide(filled.idxmax(), column + 1, named))
    return Table(header, frame, decimal)


def _is_note(cells: list[str], header: Header) -> bool:
    """Whether a row under the header holds units or nothing. A unit may be 1, 1/s or 10^3 kg, but a time's is not."""
    time, *values = (
        cells[i].strip() if i < len(cells) else "" for i in header.columns["time"] + header.columns["states"]
    )
    numbers = [value for value in values if value != "1" and re.fullmatch(r"\W?[\d.,]+([eE][-+]?\d+)?\W?", value)]
    return not numbers and not re.match(r"\W?\d", time)


def _parse(path: Path, header: Header, skip: int, width: int, decimal: str, padded: bool) -> pd.DataFrame:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are read cell by cell later
            frame = pd.read_csv(
                path.absolute(),
                compression=None,
                sep=header.separator,
                decimal=decimal,
                header=None,
                names=range(width),
                skiprows=skip,
                skip_blank_lines=False,
                skipinitialspace=padded,
                keep_default_na=False,
                na_values=_blanks(header, width),
                encoding_errors="backslashreplace",
            )
    except pd.errors.ParserError as error:
        if wide := re.search(r"in line (\d+), saw (\d+)", str(error)):
            raise ValueError(_too_wide(int(wide[1]), int(wide[2]), width)) from None
        if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise ValueError(f"row {int(unclosed[1]) + 1} opens a quote that is never closed") from None
        raise ValueError(f"the file is not a table: {error}") from None
    frame.index += skip + 1
    return frame


def _blanks(header: Header, width: int) -> dict[int, list[str]]:
    """What stands for no value. Programs write a word where an episode's last row has no action."""
    return {i: ["", "nan", "NaN", "NA"] if i in header.columns["actions"] else [""] for i in range(width)}


def _too_wide(row: int, cells: int, columns: int) -> str:
    return (
        f"row {row} has {cells} cells, but the header names {columns} columns. "
        "If the numbers have decimal commas, separate the cells with semicolons"
    )
