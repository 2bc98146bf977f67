"""When stored runs may be continued: a case's identity, and how two identities differ."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlc.studies.identity import digest
from jaxlc.studies.stated import stated, stated_digest
from jaxlc.studies.task import Task
from jaxlc.studies.users_code import users_code_digest

# Raise this in any release that changes the runs of some study by more than rounding: its draws, its scheme, a
# learner, a planner, or what a default stands for. tests/studies/test_resuming.py pins some runs to it.
NUMERICS_VERSION = 1

Identity = dict[str, str]


def identity_of(task: Task) -> Identity:
    """A digest of each thing that changes a run's numbers. The number of runs is not one of them."""
    identity = {
        "problem": stated_digest(stated(task.problem)),
        "learner": stated_digest(stated(task.learner)),
        "draw": stated_digest(stated(task.draw)),
        "episodes or schedule": digest(task.course.batches),
        "record": digest(task.course.recorded),
        "engine": task.course.engine,
        "seed": digest(task.key.tolist(), task.generator, task.settings.caller.threefry_partitionable),
        "precision": task.precision,
        "numerics": str(NUMERICS_VERSION),
    }
    if code := users_code_digest(task):
        identity["functions"] = code
    return identity


def obstacle(stored: Identity, wanted: Sequence[Identity]) -> str:
    """Why runs with the `stored` identity belong to none of the `wanted` cases, and what to do."""
    if stored.get("numerics") != str(NUMERICS_VERSION):
        return (
            "holds runs from a release of jaxlc that computes other numbers, so only that release can add to them. "
            "jaxlc.load and `jaxlc report` still read its result.nc. Choose another folder for new runs"
        )
    differences = [[name for name in own | stored if own.get(name) != stored.get(name)] for own in wanted]
    fewest = min(differences, key=len)
    return f"holds another study, which differs in: {', '.join(fewest)}. Choose another folder"
