import copy
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxlc as lc
from jaxlc.cli.catalogue import examples
from jaxlc.cli.studyfile import read_study, study_of
from jaxlc.studies.identity import fingerprint
from tests import paper

BASE = {
    "episodes": 60,
    "dynamics": {"A": [[0.3, 0.2], [-0.1, 0.4]], "B": 1.0, "sigma": 1.0},
    "cost": {"Q": 1.0, "R": 0.5},
    "guess": {"A0": 0.0, "B0": 1.0},
}


def merged(base, change):
    both = base | {
        key: merged(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in change.items()
    }
    return {key: value for key, value in both.items() if value != "omit"}


@pytest.fixture
def read(tmp_path):
    """The cases of the base study, with the changes in some lines of TOML."""

    def cases(text="", **overrides):
        (tmp_path / "mine.toml").write_text(tomli_w.dumps(merged(BASE, tomllib.loads(text))))
        return read_study(tmp_path / "mine.toml", **overrides).cases

    return cases


def same(first, second):
    return fingerprint(first) == fingerprint(second)


@pytest.mark.parametrize("name", examples())
def test_every_bundled_study_is_valid(name):
    study = read_study(name)
    assert study.cases and study.outline.description


def test_the_manuals_example_is_valid():
    text = (Path(__file__).parents[2] / "docs" / "studies.md").read_text().split("```toml")[1].split("```")[0]
    assert study_of(tomllib.loads(text)).cases[0].label == "greedy, dynamics.jumps.rate=0.5"


def test_the_paper_studies_have_the_papers_settings():
    for name, jumps, m0 in ("paper", None, 4), ("paper-m1", None, 1), ("paper-jumps", paper.JUMPS, 4):
        (case,) = read_study(name).cases
        assert same(case.problem, paper.paper(jumps)) and same(case.learner, lc.gls(paper.A0, paper.B0, m0))
        assert (case.episodes, case.runs) == (m0 * 2047, 100)
    assert read_study("paper", runs=3).published and not read_study("paper", episodes=60).published


def test_tables_build_what_the_constructors_do(read):
    (case,) = read("""
        problem = { horizon = 2, steps = 30, scheme = "exact", x0 = { kind = "Gaussian", mean = [1, 0], cov = 0.1 } }
        dynamics.b = [0, 1]
        dynamics.jumps = { kind = "CompoundPoisson", rate = 3, marks = { kind = "Discrete", values = [-1, 2] } }
        cost.G = 2
        cost.target = [1, 1]
        cost.penalty = [{ kind = "L1", weight = [0.3, 0] }, { kind = "Box", low = -inf, high = 1 }]
        planner = { kind = "GridPlanner", nodes = 21 }
        [learners.mine]
        B0 = 0
        schedule = { kind = "Explicit", sizes = [10, 50] }
        estimator = { kind = "JumpRobust", estimator = { kind = "Lasso", adaptive = false } }
        exploration = { kind = "Dither", decay = 0.5 }
    """)
    jumps = lc.CompoundPoisson(3, lc.marks.Discrete([-1, 2]))
    penalty = lc.penalties.L1([0.3, 0]) + lc.penalties.Box(high=1)
    dynamics = lc.Dynamics(**BASE["dynamics"], b=[0, 1], jumps=jumps)
    cost = lc.Cost(1, 0.5, 2, target=[1, 1], penalty=penalty)
    assert same(case.problem, lc.Problem(dynamics, cost, 2, lc.Gaussian([1, 0], 0.1), 30, "exact"))
    parts = {
        "schedule": lc.schedules.Explicit([10, 50]),
        "estimator": lc.estimators.JumpRobust(lc.estimators.Lasso(adaptive=False)),
        "exploration": lc.exploration.Dither(decay=0.5),
    }
    assert same(case.learner, lc.Learner(*np.zeros((2, 2, 2)), **parts, planner=lc.GridPlanner(nodes=21)))


@pytest.mark.parametrize("kind", sorted(set(lc.penalties.__all__) - {"Penalty", "Sum", "Custom", "ConvexSet"}))
def test_every_built_in_penalty(read, kind):
    (case,) = read(f'cost.penalty.kind = "{kind}"')
    assert type(case.problem.cost.penalty) is getattr(lc.penalties, kind)


def test_other_noise(read):
    (case,) = read('dynamics.jumps = { kind = "VarianceGamma", nu = 0.2, theta = [0, 1] }')
    assert same(case.problem.dynamics.jumps, lc.VarianceGamma(0.2, theta=[0, 1]).sized(2))
    (case,) = read(
        'dynamics.sigma = { kind = "ControlledDiffusion", sigmas = [0.5, 1] }\ncost.penalty.kind = "Entropy"'
    )
    assert case.problem.dynamics.controlled


def test_tables_over_time(read, precision):
    (case,) = read("""
        problem.steps = 10
        cost.target = { times = [0, 0.5], values = [[0, 0], [1, 2]] }
        cost.Q = { times = [0, 0.3, 0.7], values = [1, 2, 3], hold = true }
    """)
    problem = case.problem
    np.testing.assert_allclose(problem.on_grid(problem.cost.target)[:, 1], np.minimum(4 * problem.times, 2), 1e-6)
    np.testing.assert_array_equal(problem.on_grid(problem.cost.Q)[:, 0, 0], [1] * 3 + [2] * 4 + [3] * 4)


def test_dt_gives_the_nearest_number_of_steps(read):
    assert read("problem = { horizon = 0.07, dt = 0.01 }")[0].problem.steps == 7


def test_matrix_files_are_found_beside_the_study_and_inlined(read, tmp_path):
    np.save(tmp_path / "A.npy", BASE["dynamics"]["A"])
    (tmp_path / "B.csv").write_text("1,0\n0,1\n")
    clean = read()
    assert same(read('dynamics.A = "A.npy"\ndynamics.B = "B.csv"'), clean)
    assert same(study_of(tomllib.loads(tomli_w.dumps(read_study(tmp_path / "mine.toml").document))).cases, clean)


def test_a_sweep_is_the_product_of_its_lists_and_the_learners(read):
    cases = read("""
        cost.penalty = [{ kind = "L1" }, { kind = "Ball" }]
        learners = { a = { kind = "gls" }, b = {} }
        [sweep]
        "cost.penalty.1.radius" = [2, 3, 4]
        learners.a.m0 = [1, 8]
    """)
    found = [(case.name, case.problem.cost.penalty.parts[1].radius, next(case.learner.batches())) for case in cases]
    assert found == [(name, r, m0 if name == "a" else 1) for r in (2, 3, 4) for m0 in (1, 8) for name in "ab"]
    assert cases[2].label == "a, cost.penalty.1.radius=2, learners.a.m0=8"
    assert [case.seed for case in read("sweep.seed = [1, 2]", seed=5)] == [5]


def generated(read, system, more=""):
    return read(f'dynamics = {{ A = "omit", B = "omit", system = {{ {system} }} }}\nguess.B0 = 0\n{more}')


def test_generated_systems(read):
    np.testing.assert_allclose(generated(read, 'kind = "chain", n = 3')[0].problem.dynamics.A, paper.A)
    cases = generated(read, 'kind = "spring_chain", damping = 0, k = 2', 'sweep."dynamics.system.n" = [4, 200]')
    assert [case.problem.dynamics.B.shape for case in cases] == [(4, 2), (200, 2)]
    frequencies = np.sort(np.linalg.eigvals(cases[1].problem.dynamics.A).imag)[100:]
    np.testing.assert_allclose(frequencies, 2 * np.sin(np.arange(1, 101) * np.pi / 202), atol=1e-9)
    (case,) = generated(read, 'kind = "random", n = 100, shift = -3, radius = 2')
    assert case.draw is None
    assert np.abs(np.linalg.eigvals(case.problem.dynamics.A) + 3).max() == pytest.approx(2, rel=0.15)


def test_each_run_draws_its_system_and_a_guess_about_it(read):
    (case,) = read("""
        dynamics.A = { kind = "random", mean = [[1, 0], [0, 1]], std = 0.5, each_run = true }
        guess.A0 = { kind = "random", mean = "truth", std = 0.1, each_run = true }
        guess.B0 = "truth"
    """)
    keys = jax.random.split(jax.random.key(0), 4000)
    problems, learners = jax.jit(jax.vmap(case.draw, (0, None, None)))(keys, case.problem, case.learner)
    A, error = np.asarray(problems.dynamics.A), np.asarray(learners.A0) - np.asarray(problems.dynamics.A)
    np.testing.assert_allclose(A.mean(0), np.eye(2), atol=0.04)
    both = np.hstack([A.reshape(-1, 4) / 0.5, error.reshape(-1, 4) / 0.1])
    np.testing.assert_allclose(np.cov(both.T), np.eye(8), atol=0.08)
    np.testing.assert_array_equal(learners.B0, problems.dynamics.B)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('episodes = "omit"\nepisods = 5', "episods: unknown key; did you mean 'episodes'?"),
        ("dynamics.sigam = 1", "dynamics.sigam: unknown key; did you mean 'sigma'?"),
        ("cost.q = 1", "cost.q: unknown key; did you mean 'Q'?"),
        ('cost.running = "__import__(1)"', "cost.running: unknown key"),
        ('cost.penalty.kind = "Custom"', "cost.penalty.kind: unknown kind 'Custom'; use one of L1"),
        ('cost.penalty.kind = "l1"', "cost.penalty.kind: unknown kind 'l1'; did you mean 'L1'?"),
        ("cost.penalty.weight = 1", "cost.penalty.kind: is missing"),
        ('cost.penalty = "L1"', "cost.penalty: must be a table"),
        ('cost.penalty = [{ kind = "Box", low = 2, high = 1 }]', "cost.penalty.0.low: low must not exceed high"),
        ("cost.Q = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]", "cost.Q: Q must have shape (2, 2), but has shape (3, 3)"),
        ("cost.R = -1", "cost.R: R must be positive definite"),
        ("cost = 3", "cost: must be a table, but got 3"),
        ("dynamics.A = [[1, 2], [3]]", "dynamics.A: A must be a rectangular array"),
        ("dynamics.A = [[1, true], [3, 4]]", "dynamics.A: cannot hold true or false"),
        ('dynamics.A = "gone.csv"', "dynamics.A: there is no file"),
        ('dynamics.A = "A.txt"', "dynamics.A: A must hold real numbers"),
        ("dynamics.A = { times = [0, 1], values = [1, 2] }", "dynamics.A: must be constant to be learned"),
        ("dynamics.sigma = true", "dynamics.sigma: cannot hold true or false"),
        ('dynamics.system = { kind = "chain", n = 2 }', "dynamics.system: sets A and B"),
        ('dynamics.jumps = { kind = "CompoundPoisson", rate = 1 }', "dynamics.jumps.marks: is missing"),
        ("cost.Q = { times = [0, 1], values = [1] }", "cost.Q.values: values must have an entry for each"),
        ("problem.dt = 0.3", "problem.dt: dt must divide the horizon"),
        ("problem = { dt = 0.5, steps = 2 }", "problem.dt: sets the steps"),
        ("problem.x0 = [1, 2, 3]", "problem.x0: x0 must have shape (2,)"),
        ('guess.B0 = "omit"', "guess.B0: is missing"),
        ("guess.A0 = [1, 2]", "guess.A0: A0 must have shape (2, 2)"),
        ('learners.kind = "gls"', "learners.kind: must be in a named learner's table"),
        ('learners.a = { kind = "gls", m0 = 0.5 }', "learners.a.m0: m0 must be a whole number"),
        ('learners.a.estimator = { kind = "Ridge", pooled = "no" }', "learners.a.estimator.pooled: must be a boolean"),
        ("runs = 0", "runs: runs must be at least 1"),
        ('precision = "double"', "precision: must be 'float64' or 'float32'"),
        ('sweep."dynamics.sigam" = [1, 2]', "dynamics.sigam: unknown key; did you mean 'sigma'?"),
        ('sweep."dynamic.sigma" = [1, 2]', "sweep.dynamic.sigma: there is no 'dynamic'; did you mean 'dynamics'?"),
        ('sweep."dynamics.sigma" = 1', "sweep.dynamics.sigma: must be a list of numbers"),
        ('sweep."cost.R" = [1, -1]', "(where the sweep sets cost.R=-1)"),
        (f"sweep = {{ seed = {list(range(200))}, runs = {list(range(200))} }}", "sweep: makes 40,000 cases"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(read, text, message):
    with pytest.raises(ValueError) as caught:
        read(text)
    assert "mine.toml: " in str(caught.value) and message in str(caught.value)


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else ():
        yield node, key
        yield from _places(value)


DOCUMENTS = [tomllib.loads(examples()[name].read_text()) for name in ("paper-jumps", "learners", "spring-chain")]
JUNK = [
    -1,
    0,
    1e300,
    float("nan"),
    True,
    "",
    "truth",
    [],
    [[]],
    [1, "a"],
    [[[1]]],
    [{}],
    {},
    {"kind": []},
    {"times": 1},
]


@settings(max_examples=400)
@given(st.sampled_from(DOCUMENTS), st.sampled_from(JUNK), st.data())
def test_any_wrong_value_is_accepted_or_placed(document, junk, data):
    document = copy.deepcopy(document)
    table, key = data.draw(st.sampled_from(list(_places(document))))
    table[key] = junk
    try:
        assert study_of(document).cases
    except ValueError as error:
        assert str(error).split(":")[0].split(".")[0] in {*document, key}
