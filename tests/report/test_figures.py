import jax.numpy as jnp
import numpy as np
import pytest

import jaxlc as lc
from tests.report.results import made_up

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def test_the_regret_figure_shows_the_median_the_mean_the_band_and_the_slope():
    scales = np.arange(1.0, 201) ** 2
    result = made_up(scales, floor=20.0)
    axes = lc.report.regret_figure(result).axes
    median, mean, fit = axes[3].lines
    root = np.sqrt(result.episodes)
    np.testing.assert_allclose(median.get_xydata(), np.c_[result.episodes, np.median(scales) * root])
    np.testing.assert_allclose([mean.get_ydata(), fit.get_ydata()], [scales.mean() * root] * 2)
    assert axes[3].collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(195**2 * root[-1])
    assert "slope 0.50" in fit.get_label() and axes[2].lines[-1].get_ydata()[0] == 10


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (made_up([1.0, 2, 3], failed=[0], stalled=[1]), "3 runs: 1 failed (1 states overflowed), 1 stalled"),
        (made_up([1.0, 2], failed=[0, 1]), "2 failed"),
        (made_up([0.0], (5,), optimal_cost=0.0), "0 failed"),
        (made_up([1e-200, 1, 1e300], (1,) * 5000, optimal_cost=-1.0), "0 failed"),
    ],
)
def test_awkward_results_are_drawn(result, said):
    figure = lc.report.regret_figure(result)
    assert figure._repr_png_().startswith(b"\x89PNG") and said in figure.get_suptitle()


def test_names_stay_text():
    figure = lc.report.regret_figure({"_a": made_up([1.0]), r"$\nonsense$": made_up([2.0])}, title=r"$\worse$")
    figure.png()
    assert [text.get_text()[-2:] for text in figure.axes[3].get_legend().texts] == ["_a", r"\$"]


def test_a_sweep_is_drawn_in_the_order_of_its_values():
    figure = lc.report.sweep_figure("sigma", {"mine": {value: made_up([value], (36, 64)) for value in (3.0, 1.0, 2.0)}})
    np.testing.assert_allclose(figure.axes[3].lines[0].get_xydata(), [[1, 10], [2, 20], [3, 30]])


@pytest.mark.parametrize(("n", "k", "labels"), [(1, 1, ("t", "x1")), (7, 5, ("x3", "x7"))])
def test_a_policys_map_covers_the_states_that_it_answers(n, k, labels):
    def policy(t, x):
        return jnp.full(k, -jnp.maximum(x[-1] + x[n // 3], 0))

    problem = lc.Problem(lc.Dynamics(np.zeros((n, n)), np.ones((n, k)), 1.0), steps=5)
    ax = lc.report.policy_figure(problem, policy).axes[0]
    values = ax.collections[0].get_array()
    assert (ax.get_xlabel(), ax.get_ylabel()) == labels
    assert values.mask[0, 0] and values[-1, -1] == values.min() < 0
