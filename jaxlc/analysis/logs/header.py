"""Find a log's header: its row, its separator, and which columns hold what."""

from __future__ import annotations

import csv
import fnmatch
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

SEPARATORS = (",", ";", "\t", "|", " ")
_INDEX = r"[ _]?[\[(]?(?P<index>\d*)[\])]?"
DEFAULTS = {  # each role's pattern for a name in lower case, and its description
    "time": (r"t|time|times|time[ _]?stamp|date[ _]?time|(t|time)_(s|sec|ms|min|h)", "t, time or timestamp"),
    "states": (rf"(?P<family>x|state){_INDEX}", "x1, x2, ... or state1, state2, ..."),
    "actions": (rf"(?P<family>a|u|action|control|input){_INDEX}", "a1, a2, ... or u1, u2, ..."),
    "episode": (r"(episode|ep|run|trial|trajectory|traj|experiment)([ _]?(id|no|number))?", "episode, run or trial"),
}
Wanted = dict[str, Sequence[str] | None]  # the names given for each role; None asks for the defaults


class Header(NamedTuple):
    """Where the table starts, and the columns' positions for each role."""

    row: int  # counted from 0
    separator: str
    names: list[str]
    columns: dict[str, list[int]]
    below: list[list[str]]  # the cells of the first rows under it


def find_header(lines: Sequence[str], wanted: Wanted) -> Header:
    """The last of the first run of rows that name a time and a state. Titles and group names may stand above it."""
    lines = [line.lstrip("#%") for line in lines]
    tables = {
        separator: list(csv.reader(lines, delimiter=separator, skipinitialspace=True)) for separator in SEPARATORS
    }
    found, nearest = None, (0, 0, 0, [""])
    for number in range(len(lines)):
        here = None
        for separator, rows in tables.items():
            if number >= len(rows) or (separator == " " and not _spaced(rows[number:])):
                continue
            names = ["".join(c if c.isprintable() else " " for c in cell).strip() for cell in rows[number]]
            columns = {role: _matches(role, wanted[role], names) for role in DEFAULTS}
            nearest = max(nearest, (sum(map(bool, columns.values())), _words(names), -number, names))
            if columns["time"] and columns["states"]:
                here = here or Header(number, separator, names, columns, rows[number + 1 :])
        if found and not here:
            break
        found = here
    if found is None:
        names = nearest[-1]
        raise ValueError(_missing("states" if _matches("time", wanted["time"], names) else "time", wanted, names))
    return _checked(found, wanted)


def _spaced(rows: list[list[str]]) -> bool:
    """Whether the first of these rows, split at spaces, heads as many numbers, unlike a sentence in a title."""
    names, below = ([cell for cell in row if cell] for row in [*rows, []][:2])
    return len(names) == len(below) and all(re.fullmatch(r"[-+\w.:]+(,\d+)?", cell) for cell in below)


def _words(names: list[str]) -> int:
    return sum(name[:1].isalpha() for name in names)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _without_unit(name: str) -> str:
    """ "time (s)", "time [s]" and "time / s" are all "time", but the brackets of "x[0]" hold no unit."""
    return re.sub(r"\s*(\((?!\d+\)).*\)|\[(?!\d+\]).*\]|/.*)$", "", _plain(name))


def _matches(role: str, given: Sequence[str] | None, names: list[str]) -> list[int]:
    if given is not None:
        return [i for name in given for i in _named(name, names)]
    found = {
        i: match for i, name in enumerate(names) if (match := re.fullmatch(DEFAULTS[role][0], _without_unit(name)))
    }
    return sorted(found, key=lambda i: int(found[i].groupdict().get("index") or -1))


def _named(wanted: str, names: list[str]) -> list[int]:
    """The columns with this name, read ever more loosely until one has it, and lastly as a pattern such as "temp*"."""
    for form in str.strip, _plain:
        if found := [i for i, name in enumerate(names) if form(name) == form(wanted)]:
            return found
    found = [i for i, name in enumerate(names) if _without_unit(name) == _plain(wanted)]
    return found or [i for i, name in enumerate(names) if name and fnmatch.fnmatchcase(_plain(name), _plain(wanted))]


def _missing(role: str, wanted: Wanted, names: list[str], name: str | None = None) -> str:
    given = wanted[role]
    expected = DEFAULTS[role][1] if given is None else repr(name or ", ".join(given))
    seen = f"The columns are {_quoted(names)}" if _words(names) else "No row holds the names of columns"
    return f"found no {role} column named {expected}. {seen}. Choose with the option '{role}'"


def _quoted(names: Sequence[str]) -> str:
    shown = [f"{name!r:.40}" for name in names if name]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "")


def _checked(header: Header, wanted: Wanted) -> Header:
    """The header, if every name given was found and no default is ambiguous. Names given win over defaults."""
    names, columns = header.names, dict(header.columns)
    claimed = [i for role, given in wanted.items() if given is not None for i in columns[role]]
    if twice := {names[i] for i in claimed if claimed.count(i) > 1}:
        raise ValueError(f"the column {_quoted(sorted(twice))} was chosen twice")
    for role, given in wanted.items():
        if given is None:
            columns[role] = [i for i in columns[role] if i not in claimed]
        for name in given or ():
            if not _named(name, names):
                raise ValueError(_missing(role, wanted, names, name))
        chosen = [names[i] for i in columns[role]]
        if role in ("time", "states") and not chosen:
            raise ValueError(_missing(role, wanted, names))
        keys, families = chosen, set()
        if given is None and role in ("states", "actions"):
            matches = [match for name in chosen if (match := re.fullmatch(DEFAULTS[role][0], _without_unit(name)))]
            keys, families = [match["index"] for match in matches], {match["family"] for match in matches}
        if len(set(keys)) < len(keys) or len(families) > 1 or (role in ("time", "episode") and len(chosen) > 1):
            raise ValueError(
                f"it is unclear which of the columns {_quoted(chosen)} in row {header.row + 1} to take as {role}. "
                f"Give them distinct names, and choose with the option '{role}'"
            )
    return header._replace(columns=columns)
