"""Logs as spreadsheets and loggers save them give the clean file's arrays, or an error that names the row."""

import datetime
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxlc as lc
from jaxlc.analysis.logs import table
from tests.analysis.sampled import sample, times

T = times("regular", 7, 0.25)
X, U = (values.round(4) for values in sample(T, 3))
HEADER = ["episode", "time", "x1", "x2", "a1"]
ROWS = [[str(e + 1), f"{t:g}", *map(str, X[e, i]), str(U[e, min(i, 6), 0])] for e in range(3) for i, t in enumerate(T)]
START = datetime.datetime(2024, 3, 30, 23, 59, 59)


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def changed(column, change):
    return [[change(cell) if j == column else cell for j, cell in enumerate(row)] for row in ROWS]


def with_cell(row, column, cell):
    """The log with one cell replaced. Rows are numbered as in a spreadsheet."""
    return text([[cell if (i, j) == (row, column) else old for j, old in enumerate(r)] for i, r in enumerate(ROWS, 2)])


def stamped(form):
    return changed(1, lambda t: (START + datetime.timedelta(seconds=float(t))).strftime(form))


def last_actions(word):
    return [[*row[:4], word] if row[1] == "1.75" else row for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return lc.read_log(path, **options)

    return read


def assert_clean(log):
    assert_allclose(log.t, np.tile(T, 3), atol=1e-9)
    assert_allclose(log.x, X.reshape(-1, 2), rtol=1e-14)
    assert_allclose(log.a.reshape(3, 8, 1)[:, :7], U, rtol=1e-14)
    assert_array_equal(log.episode, np.repeat([0, 1, 2], 8))


QUOTED = [[f'"{cell}"' for cell in row] for row in ROWS]
SAME = {
    "clean": text(),
    "bom and crlf": "\ufeff" + text(header=HEADER).replace("\n", "\r\n"),
    "bom before a quote": "\ufeff" + text(QUOTED, [f'"{name}"' for name in HEADER]),
    "cr": text().replace("\n", "\r"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "spaces under a comment": "# " + text(separator="   "),
    "padding": text(separator=" , "),
    "semicolons and decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text(QUOTED).replace(".", ","),
    "sep line": "sep=;\n" + text(separator=";"),
    "titles": 'x against time\n"Rig 4,\nby night",,,,\n\nOperator:,A. N.\n' + text(),
    "group names": ",,State,State,Input\n" + text(),
    "blank rows": text().replace("\n2,0,", "\n\n,,,,\n   \n2,0,") + ",,,,\n\n",
    "blank rows in an episode": text().replace("\n2,1,", "\n\n2,1,"),
    "blank rows first": text([[""]] * 5 + ROWS),
    "trailing columns": text().replace("\n", ",,\n"),
    "trailing separator in one row": with_cell(9, 4, ROWS[7][4] + ","),
    "names": text(header=[" Run ", "TIME (s)", "State_1 [m]", "state 2 / m/s", "U"]),
    "wrapped names": text(header=["Episode", '"Time\n(s)"', "x[0]", "x[1]", "u[0]"]),
    "units": text([["", "s", "1", "1/s", "N"], *ROWS]),
    "units in a legacy encoding": text([["-", "µs", "°C", "°", "%"], *ROWS]).encode("cp1252"),
    "reversed columns": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "index and remarks": text([[str(i), *row] for i, row in enumerate(ROWS)], ["", *HEADER, "remarks"]),
    "interleaved": text(sorted(ROWS, key=lambda row: float(row[1]))),
    "newest first": text(ROWS[::-1]),
    "labels": text(changed(0, lambda e: {"1": "A é", "2": "NA", "3": "Z"}[e])).replace("A é,0.5", " A e\u0301 ,0.5"),
    "merged labels": text([[row[0] if row[1] == "0" else "", *row[1:]] for row in ROWS]),
    "no labels": text([row[1:] for row in ROWS], HEADER[1:]),
    "empty last actions": text(last_actions("")),
    "last actions in words": text(last_actions("#N/A")),
    "short last rows": text(last_actions("")).replace(",\n", "\n"),
    "typographic minus": text().replace("-", "\N{MINUS SIGN}"),
    "accountants' negatives": re.sub(r"-([\d.]+)", r"(\1)", text(separator=";")).replace(".", ","),
    "iso timestamps": text(stamped("%Y-%m-%dT%H:%M:%S.%fZ")),
    "timestamps with a comma": text(stamped("%Y/%m/%d %H:%M:%S,%f"), separator=";"),
    "a change of time zone": text(stamped("%Y-%m-%d %H:%M:%S.%f+01:00")).replace("00:00:00.500000+01", "01:00:00.5+02"),
    "times of day": text(changed(1, lambda t: f"13:05:{float(t):05.2f}")),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_the_same_log_saved_another_way(read, content):
    assert_clean(read(content))


REFUSED = {
    "word": (with_cell(5, 2, "about 3"), "row 5, column 'x1' must hold a finite number, but holds 'about 3'"),
    "under a title": ("Rig 4\n\n" + with_cell(5, 3, "#DIV/0!"), "row 7, column 'x2'.*'#DIV/0!'"),
    "infinity": (with_cell(3, 3, "inf"), "row 3, column 'x2'"),
    "first row": (with_cell(2, 1, "n/a"), "row 2, column 'time' must hold a time, but holds 'n/a'"),
    "empty state": (with_cell(9, 2, ""), "row 9, column 'x1' must hold a finite number, but is empty"),
    "empty action": (with_cell(4, 4, ""), "row 4, column 'a1'.*Only the last row of an episode"),
    "empty label": (with_cell(4, 0, ""), "row 4, column 'episode' must name an episode"),
    "totals": (text([*ROWS, ["Total", "", "3", "4", "5"]]), "row 26, column 'time'"),
    "repeated time": (with_cell(12, 1, "0.25"), "rows 11 and 12 have the same time, 0.25 in episode '2'"),
    "time going back": ("t,x\n0,1\n2,3\n1,2\n", "the time goes back between rows 3 and 4"),
    "unquoted decimal comma": (with_cell(6, 2, "1,5"), "row 6 has 6 cells, but the header names 5"),
    "the same, far down": (text(ROWS * 10 + [[*ROWS[0], "5"]]), "row 242 has 6 cells"),
    "mixed decimal marks": (with_cell(6, 2, '"1,5"'), "column 'time'.*use one throughout"),
    "comma or thousands": ("t;x\n0;1,500\n1;2,250\n", "row 2, column 'x'.*option 'decimal'"),
    "open quote": (with_cell(6, 2, '"1.5'), "row 6 opens a quote"),
    "day or month first": (text(stamped("%d/%m/%Y %H:%M:%S.%f")), "row 2.*option 'time_format'"),
    "bad timestamp": (text(stamped("%Y-%m-%d %H:%M:%S.%f")).replace("03-31", "13-31"), "row 6, column 'time'"),
    "unknown names": ("Rig 4\ntime,angle,torque\n0,1,2\n", "no states column.*'time', 'angle', 'torque'"),
    "no header": (text(ROWS[1:], ROWS[0]), "No row holds the names of columns"),
    "two clocks": ("t,timestamp,x\n0,0,1\n", "unclear which of the columns 't', 'timestamp'"),
    "two kinds of action": ("t,x,a,u\n0,0,1,1\n", "unclear which of the columns 'a', 'u'"),
    "a name twice": ("t,x1,x1\n0,0,1\n", "unclear which of the columns 'x1', 'x1'"),
    "header only": (text([]), "two or more rows of data, but there are none"),
    "empty": ("\n", "the file is empty"),
    "utf-16": (text().encode("utf-16"), "save it as 'CSV UTF-8'"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(ValueError, match=rf"log\.csv: .*{message}"):
        read(content)


def test_options_name_the_columns_and_settle_ambiguities(read):
    content = text(stamped("%d/%m/%Y %H:%M:%S.%f"), ["lap", "When", "Temp in [K]", "Temp out [K]", "x"])
    options = {"time": "when", "actions": "x", "episode": "lap", "time_format": "%d/%m/%Y %H:%M:%S.%f"}
    assert_clean(log := read(content, states="temp*", **options))
    assert (log.states, log.time_unit) == (("Temp in [K]", "Temp out [K]"), "second")
    assert_allclose(read(content, states=["temp out", "Temp in [K]"], **options).x, log.x[:, ::-1])
    assert read(text(), actions=[]).unused == ("a1",)
    assert_array_equal(read("t;x\n0;1,500\n1;2,250\n", decimal=",").x[:, 0], [1.5, 2.25])
    assert_array_equal(read("t;x\n0;1,500\n1;2,250\n", decimal=".").x[:, 0], [1500, 2250])
    with pytest.raises(ValueError, match="no actions column named 'force'"):
        read(text(), actions=["a1", "force"])


def test_numbers_keep_their_value(read):
    assert_array_equal(read("t;x\n0;1.234,5\n1;-2 000,25\n2;0,5\n").x[:, 0], [1234.5, -2000.25, 0.5])
    assert_array_equal(read("t,x10,x2\n0,1,2\n1,3,4\n").x, [[2, 1], [4, 3]])
    assert np.diff(read("t,x\n1700000000000000001,1\n1700000000000000004,2\n").t) == 3
    assert_array_equal(read("t,x,u\n0,1,TRUE\n1,2,FALSE\n2,2,\n").a[:2, 0], [1, 0])


def test_a_long_file_may_change_its_habits_late(read):
    rows = "".join(f"{i // 1000};{i % 1000};0;1\n" for i in range(300_000))
    log = read(f"run;t;x;u;remarks\n{rows}last;0;0,5;1\nlast;1;-1,25;\n")
    assert_array_equal(log.x[-3:, 0], [0, 0.5, -1.25])
    assert len(set(log.episode)) == 301


def test_a_file_past_the_limit_is_refused_unread(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is"):
        read(text())


@given(
    st.lists(
        st.tuples(st.integers(0, 500), st.sampled_from(["", ",", ";", '"', "\n", "x", "\0", "-", " "])), max_size=6
    )
)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path_factory, damage):
    content, path = list(text()), tmp_path_factory.getbasetemp() / "damaged.csv"
    for position, character in damage:
        content[position] = character
    path.write_text("".join(content))
    try:
        log = lc.read_log(path)
    except ValueError as error:
        assert re.search(r"row|column|UTF-8", str(error))
    else:
        assert np.isfinite(log.x).all() and len(log.t) == len(log.x) == len(log.a)


def test_a_log_gives_the_fit_of_its_arrays_without_loading_jax(read, tmp_path):
    fit = read(SAME["interleaved"]).identify()
    assert_allclose(fit.A, lc.identify(T, X, U).A, rtol=1e-10)
    assert fit.states == ("x1", "x2")
    code = "import sys, jaxlc; jaxlc.read_log('log.csv').identify(); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
