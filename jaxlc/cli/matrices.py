"""Matrices in .npy and .csv files beside a study file."""

from __future__ import annotations

import csv
import re
from pathlib import Path

import numpy as np

SUFFIXES = (".npy", ".csv")
MAX_BYTES = 64 * 2**20
_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
_MISSING = ("na", "n/a", "none", "null")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]  # a line's number, and its cells


def read_bytes(path: Path) -> bytes:
    """The contents of a study file or a matrix file, unless it is too large to be one."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path.name} has {size / 2**20:,.0f} MiB, but the limit is {MAX_BYTES // 2**20} MiB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """The text of a UTF-8 file."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text: save it again as UTF-8") from None


def read_matrix(path: Path) -> np.ndarray:
    """The array in a .npy file, or the matrix in a .csv file. A single column is a vector."""
    if path.suffix.lower() == ".csv":
        matrix = _read_csv(path)
        return matrix[:, 0] if matrix.shape[1] == 1 else matrix
    read_bytes(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # reads no pickle, and trusts no size in the header
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path.name} is not an array of numbers ({error}): write it with numpy.save") from None
    if array.dtype.kind not in "iufb":
        raise ValueError(f"{path.name} must hold real numbers, but holds {array.dtype}")
    return np.array(array, np.float64)


def _read_csv(path: Path) -> np.ndarray:
    lines = ["" if line.lstrip().startswith(("# ", "sep=")) else line for line in read_text(path).splitlines()]
    delimiter = next((mark for mark in ";\t," if any(mark in line for line in lines if _is_data(line))), " ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path.name}, line {reader.line_num}: {error}") from None
    rows = _without_labels(_without_blanks(rows))
    if not rows:
        raise ValueError(f"{path.name} holds no numbers")
    return np.array([[_number(cell, f"{path.name}, line {line}") for cell in cells] for line, cells in rows])


def _is_data(line: str) -> bool:
    """Whether a line ends in a number, as a title or a header seldom does."""
    return bool(_NUMBER.fullmatch(re.split(r"[\s,;\"]+", line.rstrip(' \t,;"'))[-1]))


def _without_blanks(rows: list[Row]) -> list[Row]:
    """The rows and columns that hold anything, as a rectangle."""
    rows = [(line, cells) for line, cells in rows if any(cells)]
    columns = sorted({j for _, cells in rows for j, cell in enumerate(cells) if cell})
    return [(line, [cells[j] if j < len(cells) else "" for j in columns]) for line, cells in rows]


def _without_labels(rows: list[Row]) -> list[Row]:
    """The rows under any title and header, less a first column of names, or of row numbers under an empty corner."""

    def text(cell: str) -> bool:
        return bool(re.match(r"[^\W\d]", cell)) and not _NUMBER.fullmatch(cell) and cell.lower() not in _MISSING

    corner = False
    while rows:
        cells = rows[0][1]
        numbered = len(cells) > 1 and not cells[0] and cells[1:] == [str(j) for j in range(len(cells) - 1)]
        if not numbered and not all(text(cell) for cell in cells if cell):
            break
        corner, rows = not cells[0], rows[1:]
    first = [cells[0] for _, cells in rows]
    counted = corner and any(first == [str(start + i) for i in range(len(rows))] for start in (0, 1))
    if counted or all(map(text, first)):
        rows = [(line, cells[1:]) for line, cells in rows]
    return _without_blanks(rows)


def _number(cell: str, place: str) -> float:
    if _GROUPED.fullmatch(cell):
        plain = f"{cell.replace(',', '.')} or {cell.replace(',', '')}"
        raise ValueError(f"{place}: {cell!r} could mean {plain}: write it as one of them")
    if not _NUMBER.fullmatch(number := cell.replace(",", ".")):
        found = f"{cell!r:.40} is not a number" if cell else "a number is missing"
        raise ValueError(f"{place}: {found}; every cell must hold a plain number, such as -1.5")
    return float(number)
