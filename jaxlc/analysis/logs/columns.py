"""Columns that pandas could not read as numbers: local ways to write a number, timestamps, and labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

_COMMA_NUMBER = re.compile(r"[-+\N{MINUS SIGN}(]?[\d. \N{NO-BREAK SPACE}]*,\d+([eE][-+]?\d+)?[-)]?")
_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2},\d{3}\D?")


def has_decimal_comma(cells: Iterable[str]) -> bool:
    """Whether some cell can only be a number with a decimal comma, as 0,5 can and 1,500 cannot."""
    return any(_COMMA_NUMBER.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in map(str.strip, cells))


def numbers(column: pd.Series, decimal: str, certain: bool) -> np.ndarray:
    """The column as numbers, or NaN. A cell such as 1,500 is NaN too, unless the `decimal` mark is `certain`."""
    if column.dtype.kind in "if":
        return column.to_numpy()
    cells = column.to_numpy(object)
    written = np.array([isinstance(cell, str) for cell in cells], bool)
    values = np.full(len(cells), np.nan)
    values[~written] = cells[~written]
    text = pd.Series(cells[written], dtype=object)
    if decimal == ".":
        values[written] = pd.to_numeric(text, errors="coerce")
    if (rest := written & np.isnan(values)).any():
        values[rest] = pd.to_numeric(
            _respelled(pd.Series(cells[rest], dtype=object), decimal, certain), errors="coerce"
        )
    return values


def _respelled(text: pd.Series, decimal: str, certain: bool) -> pd.Series:
    text = text.str.normalize("NFKC").str.strip().str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(r"^(?:\(([\d.,' ]+)\)|([\d.,' ]+)-)$", r"-\1\2", regex=True)  # accountants' negatives
    other = "," if decimal == "." else "."
    fraction = rf"(?:[{decimal}]\d*)"
    grouped = text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+{fraction}?")
    if not certain:
        grouped &= ~text.str.fullmatch(rf"[-+]?\d+[{other}]\d{{3}}")
    text = text.mask(grouped, text[grouped].str.replace(rf"[{other} ']", "", regex=True))
    return text.mask(text.str.contains(other, regex=False), "").str.replace(decimal, ".")


def seconds(column: pd.Series, time_format: str | None) -> np.ndarray | None:
    """Timestamps, or times of day, as seconds since the earliest. None if the column starts with something else."""
    first = column.first_valid_index()
    if first is None or (time_format is None and column.dtype.kind in "if"):
        return None
    start = str(column[first]).strip()
    if time_format is not None:
        stamps = pd.to_datetime(_text(column).str.strip(), format=time_format, utc=True, errors="coerce")
    elif re.match(r"\d{4}[-/]\d\d?[-/]\d", start):
        text = _text(column).str.replace(",", ".") if "," in start else column
        stamps = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    elif re.fullmatch(r"(\d+ days? )?\d+:\d\d:\d\d([.,]\d+)?", start):
        text = _text(column).str.replace(",", ".")
        stamps = pd.to_timedelta(text.where(text.str.count(":") == 2), errors="coerce")
    else:
        return None
    return (stamps - stamps.min()).dt.total_seconds().to_numpy(float)


def _text(column: pd.Series) -> pd.Series:
    return column.convert_dtypes().astype("string").fillna("")


def labels(column: pd.Series) -> np.ndarray:
    """A code for each row's label, in the labels' order, or -1 where it is empty."""
    values = column.to_numpy()
    if column.dtype.kind == "i" and column.is_monotonic_increasing:  # the usual case, without hashing
        return np.append(False, values[1:] != values[:-1]).cumsum()
    codes, names = pd.factorize(values, sort=column.dtype.kind in "if")
    if column.dtype.kind in "if":
        return codes
    cleaned = (unicodedata.normalize("NFC", str(name)).strip() for name in names)
    whole = [name[:-2] if name[-2:] in (".0", ",0") and name[:-2].isdigit() else name or None for name in cleaned]
    return pd.factorize(np.array([*whole, None], object), sort=True)[0][codes]
