"""The summary, the figures and the table that the command makes of a study's results."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxlc import report
from jaxlc.cli.cases import described
from jaxlc.cli.studyfile import StudyFile
from jaxlc.model.policies import Plan
from jaxlc.studies.files import replacing, write_atomically
from jaxlc.studies.result import StudyResult

Planning = Callable[[], Plan]

TABLE = "result.csv"
NAMES = ("regret.png", "sweep.png", "policy.png", TABLE)


def _settings(result: StudyResult) -> dict[str, float]:
    return json.loads(result.attrs.get("sweep", "{}"))


def summaries(results: Sequence[StudyResult], study: StudyFile | None) -> str:
    """Each case's summary, and the comparison of the learners at each point of the sweep."""
    beside = {}
    if study is not None and (published := study.published) is not None:
        beside = {published.source: (published.error_A, published.error_B, published.relative_gap)}
    if len(results) == 1:
        return report.summary(results[0], beside)
    points: dict[str, dict[str, StudyResult]] = defaultdict(dict)
    for result in results:
        points[described(_settings(result))][result.attrs["learner"]] = result
    blocks = []
    for point, learners in points.items():
        blocks += [f"== {result.attrs['label']}\n{report.summary(result, beside)}" for result in learners.values()]
        if len(learners) > 1:
            common = min(result.runs for result in learners.values())  # a learner added later may have fewer
            comparison = report.Comparison({name: result.first(common) for name, result in learners.items()})
            blocks.append(f"== comparison{f' at {point}' if point else ''}\n{comparison}")
    return "\n\n".join(blocks)


def write(
    folder: Path, results: Sequence[StudyResult], study: StudyFile | None, optimal: Planning | None, table: bool
) -> list[str]:
    """Write the figures, and the table if asked, and return their names. `optimal` gives the first case's plan."""
    written = []
    for name, figure in _figures(results, study, optimal):
        write_atomically(folder / name, figure.png())
        written.append(name)
    if table:
        with replacing(folder / TABLE) as file:
            for index, result in enumerate(results):
                frame = result.to_pandas()
                for column, value in reversed(({"learner": result.attrs.get("learner")} | _settings(result)).items()):
                    frame.insert(0, _as_text(column if column not in frame else f"sweep.{column}"), _as_text(value))
                frame.to_csv(file, index=False, header=not index)
        written.append(TABLE)
    return written


def _as_text(cell: Any) -> Any:
    """`cell`, marked so that a spreadsheet does not take it for a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _figures(
    results: Sequence[StudyResult], study: StudyFile | None, optimal: Planning | None
) -> Iterator[tuple[str, Any]]:
    title = "" if study is None else study.outline.description
    yield "regret.png", report.regret_figure({result.attrs.get("label", ""): result for result in results}, title)
    if swept := next(iter(_settings(results[0])), None):
        series: dict[str, dict[float, StudyResult]] = defaultdict(dict)
        for result in results:
            others = _settings(result)
            value = others.pop(swept)
            series[", ".join(filter(None, [result.attrs["learner"], described(others)]))][value] = result
        yield "sweep.png", report.sweep_figure(swept, series)
    if study is not None and (
        (first := study.cases[0]).problem.dynamics.controlled or not first.problem.cost.quadratic
    ):
        policy = (optimal or first.optimal_policy)()
        yield "policy.png", report.policy_figure(first.problem, policy, title=f"{title}\n{first.point}".strip())
