"""What lets a stored study continue under a later release, and what must stop it."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from jaxlc.model.functions import replace
from jaxlc.studies import resuming
from jaxlc.studies.identity import is_library_class
from jaxlc.studies.stated import stated, stated_digest, stated_fields
from jaxlc.studies.task import task_of
from tests.studies.small import KEY, LEARNER, A, assert_same_runs, counting, problem, study

JUMPS = lc.CompoundPoisson(2.0, lc.marks.Laplace(0.1, 0.3))
DITHERING = lc.Learner(
    np.zeros((2, 2)),
    [0.5, 0.5],
    schedule=lc.schedules.Geometric(4, 2.0),
    estimator=lc.estimators.Ridge(0.1),
    exploration=lc.exploration.Dither(0.5, 0.25),
)


def _explicit(scheme, jumps=None):
    dynamics = lc.Dynamics(A, [1.0, 0.3], 1.0, jumps=jumps)
    return lc.Problem(dynamics, lc.Cost(Q=1.0, R=0.5), 1.0, [1.0, 0.0], steps=10, scheme=scheme)


def _identity(problem, learner=LEARNER, draw=None, double=False):
    with jax.enable_x64(double):
        return resuming.identity_of(task_of(problem, learner, 60, 20, KEY, "auto", None, draw))


def _differences(first, second):
    return [name for name in first | second if first.get(name) != second.get(name)]


# If these runs change, stored ones no longer match new ones: raise NUMERICS_VERSION, then pin both again.
# Each is the last regret and the final B of run 1. Normal draws have float32's digits, which vary between CPUs.
PINNED_VERSION = 1
PINNED = {
    "collapsed, euler": (_explicit("euler"), LEARNER, "collapsed", [35.57919, 1.140776, -0.1941118]),
    "paths, exact": (_explicit("exact"), LEARNER, "paths", [6.994866, 1.574855, 1.452501]),
    "jumps, euler": (_explicit("euler", JUMPS), LEARNER, "paths", [12.91678, 0.8416972, 0.9625006]),
    "jumps, exact, dither": (_explicit("exact", JUMPS), DITHERING, "paths", [12.02026, 1.044149, 0.5727684]),
    "collapsed, exact, dither": (_explicit("exact"), DITHERING, "collapsed", [5.365525, 1.057184, 0.1987397]),
}


@pytest.mark.parametrize("name", PINNED)
def test_the_version_of_the_numerics_fixes_the_runs(name):
    problem, learner, engine, pinned = PINNED[name]
    result = study(problem, learner, engine=engine, runs=2, chunk=1)
    assert resuming.NUMERICS_VERSION == PINNED_VERSION
    np.testing.assert_allclose([result.regret[1, -1], *result.final_B[1, :, 0]], pinned, rtol=1e-4)


def test_identities_are_those_that_stored_studies_have():
    identity = _identity(_explicit("euler", JUMPS), DITHERING)
    assert identity == {
        "problem": "a0dfd1a8264cdb351369",
        "learner": "feb6d90280a0ff55d084",
        "draw": "2dcd2b66853bd8626204",
        "episodes or schedule": "c9cb3b1f5d1238e3fbac",
        "record": "33e146ec6e1e2b973a65",
        "engine": "auto",
        "seed": "3b5fbe1ced9ee44e4910",
        "precision": "float32",
        "numerics": "1",
    }


def test_a_study_extends_after_the_source_is_edited(tmp_path):
    root = Path(__file__).parents[2]
    shutil.copytree(root / "jaxlc", tmp_path / "jaxlc", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "jaxlc" / "learning" / "loop.py").open("a") as source:
        source.write("# A comment.\n")
    first = study(out=tmp_path / "out", runs=8)
    code = (
        f"import sys, jaxlc; print(jaxlc.__file__); sys.path.append({str(root)!r});"
        "from tests.studies.small import study; study(out='out', runs=12, progress=print)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(tmp_path / "jaxlc" / "__init__.py"), "8 12", "12 12"], done.stderr
    assert_same_runs(lc.load(tmp_path / "out"), first, slice(8))


def test_other_numerics_are_refused(tmp_path, monkeypatch):
    first = study(out=tmp_path)
    monkeypatch.setattr(resuming, "NUMERICS_VERSION", resuming.NUMERICS_VERSION + 1)
    with pytest.raises(FileExistsError, match="release of jaxlc that computes other numbers"):
        study(out=tmp_path, runs=24)
    assert_same_runs(lc.load(tmp_path), first)


def test_identity_does_not_depend_on_how_a_class_is_laid_out():
    class Ball(eqx.Module):
        __module__ = "jaxlc.moved"
        diameter: float
        centre: None
        radius: float = eqx.field(static=True)

        def __init__(self, radius, centre=None):
            self.diameter, self.centre, self.radius = 2 * radius, centre, radius

    own = stated_digest(stated(lc.penalties.Ball(2.0)))
    assert stated_digest(stated(Ball(2.0))) == own != stated_digest(stated(Ball(3.0)))


# The fields that identities leave out. Each must follow from its class's arguments.
DERIVED = {
    "Problem": {"automatic", "intervals", "resolution", "timeline"},
    "Dynamics": {"n", "k"},
    "Entropy": {"reference"},
    "Lasso": {"centre", "prior"},
}


def _with_subclasses(kind):
    return [kind, *(below for child in kind.__subclasses__() for below in _with_subclasses(child))]


def test_identity_leaves_out_only_derived_fields():
    parts = lc.estimators.Estimator, lc.exploration.Exploration, lc.penalties.Penalty, lc.marks.Marks
    bases = lc.Problem, lc.Dynamics, lc.Cost, lc.Learner, lc.ControlledDiffusion, *parts
    bases += lc.CompoundPoisson, lc.VarianceGamma, lc.LQPlanner, lc.GridPlanner, lc.NeuralPlanner
    for kind in filter(is_library_class, (kind for base in bases for kind in _with_subclasses(base))):
        left_out = {field.name for field in dataclasses.fields(kind)} - set(stated_fields(kind))
        assert left_out <= DERIVED.get(kind.__name__, set()), kind


@pytest.mark.parametrize(
    "part",
    [
        lambda c: lc.estimators.Ridge(centre=(c * np.eye(2), np.ones(2))),
        lambda c: lc.VarianceGamma(1.0, theta=c),
        lambda c: lc.exploration.Phased(episodes=int(c)),
    ],
)
def test_identity_covers_arguments_however_they_are_kept(part):
    assert stated_digest(stated(part(1.0))) != stated_digest(stated(part(2.0)))


def _sloped(slope):
    """A function whose value does not show its derivative."""
    function = jax.custom_jvp(lambda x: x @ x)
    function.defjvps(lambda step, _, x: slope * x @ step)
    return lambda x: function(x)


def _from_long_table(value):
    table = np.zeros(5000)
    table[2500] = value
    return lambda t: jnp.asarray(table)[(4999 * t).astype(int)] * jnp.ones(2)


def _jumping(scale):
    marks = lc.marks.Custom(lambda key: scale * jax.random.normal(key, (2,)), 0.0, 1.0)
    return _explicit("euler", lc.CompoundPoisson(1.0, marks))


def _drawing(scale, matrix="A"):
    def draw(key, problem, learner):
        noise = scale * jax.random.uniform(key) * getattr(problem.dynamics, matrix)[0, 0]
        return problem.with_drift(problem.dynamics.A + noise, problem.dynamics.B), learner

    return draw


def _drawing_a_function(scale):
    def draw(key, given, learner):
        return problem(target=lambda t: scale * t * jnp.ones(2)), learner

    return draw


def _shrinking(share):
    class Shrunk(lc.estimators.Ridge):
        def fit(self, state, latest):
            return share * super().fit(state, latest)

    return replace(LEARNER, estimator=Shrunk())


USERS_CODE = {
    "target": lambda c: {"problem": problem(target=lambda t: t * np.array([c, 0.0]))},
    "long table": lambda c: {"problem": problem(target=_from_long_table(c))},
    "running": lambda c: {"problem": problem(running=lambda t, x, a: jax.nn.relu(x[0] - 100 * c) ** 2)},
    "derivative": lambda c: {"problem": problem(terminal=_sloped(c))},
    "set": lambda c: {"problem": problem(penalty=lc.penalties.ConvexSet(lambda a: jnp.clip(a, -c, c)))},
    "marks": lambda c: {"problem": _jumping(c)},
    "draw": lambda c: {"problem": problem(), "draw": _drawing(c)},
    "what a draw reads": lambda c: {"problem": problem(), "draw": _drawing(1.0, "A" if c == 1 else "B")},
    "drawn function": lambda c: {"problem": problem(), "draw": _drawing_a_function(c)},
    "estimator": lambda c: {"problem": problem(), "learner": _shrinking(c)},
}


@pytest.mark.parametrize("name", USERS_CODE)
def test_identity_covers_what_users_code_computes(name):
    first, again, changed = (_identity(**USERS_CODE[name](c)) for c in (1.0, 1.0, 1.000001))
    assert again == first
    assert _differences(first, changed) == ["functions"]


@pytest.mark.parametrize("name", ["target", "running", "set", "marks", "draw"])
def test_a_users_function_is_known_without_tracing_a_run(name, monkeypatch):
    first = _identity(**USERS_CODE[name](1.0))
    monkeypatch.delattr("jaxlc.studies.chunks.run")
    assert _identity(**USERS_CODE[name](1.0)) == first


def test_a_global_that_a_users_part_reads_is_read_again(tmp_path):
    knobs = {"share": 1.0}

    class Timid(lc.exploration.Greedy):
        def policy(self, state, plan, *rest):
            return super().policy(state, lambda theta: plan(knobs["share"] * theta), *rest)

    learner = replace(LEARNER, exploration=Timid())
    greedy = study(learner=learner, out=tmp_path, runs=4)
    with counting() as compiled:
        assert_same_runs(study(learner=learner, out=tmp_path, runs=8), greedy, slice(4))
    assert not compiled
    knobs["share"] = 0.5
    assert (study(learner=learner, runs=4).gap != greedy.gap).all()
    with pytest.raises(FileExistsError, match="differs in: functions"):
        study(learner=learner, out=tmp_path, runs=12)


def test_identity_covers_the_precision_and_the_schedule():
    first, other = _identity(problem()), replace(LEARNER, schedule=lc.schedules.Constant(15))
    assert _differences(first, _identity(problem(), double=True)) == ["precision"]
    assert _differences(first, _identity(problem(), other)) == ["episodes or schedule"]
