"""A picture of a feedback policy, for any numbers of states and actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from matplotlib import colormaps
from matplotlib.axes import Axes

from jaxlc.model.callables import as_policy
from jaxlc.model.policies import Policy
from jaxlc.model.problem import Problem, require_problem
from jaxlc.planning.dispatch import plan
from jaxlc.report.canvas import Picture, canvas, heading
from jaxlc.simulation.paths import simulate

_EPISODES = 128  # simulated to find where the state goes
_PIXELS = 121
_MAPPED = 4  # no more actions than this get a map
_TRACED = 6  # no more coordinates than this get a line


def policy_figure(
    problem: Problem,
    policy: Policy | Callable[[Any, Any], Any] | None = None,
    *,
    key: Array | None = None,
    title: str = "",
) -> Picture:
    """A map of each action, and one episode's states and actions.

    With one state the map covers time and the state. With more, it covers the two states that the action answers
    most, a third of the way through the horizon, with the others at their means. Grey is an action of exactly 0.

    Args:
        problem: the system.
        policy: by default, the optimal one.
        key: seeds the episodes.
        title: of the figure.
    """
    require_problem(problem)
    policy = as_policy(plan(problem) if policy is None else policy, problem)
    paths = simulate(problem, policy, key=key, episodes=_EPISODES)
    t, x, a = (np.asarray(values, float) for values in (paths.t, paths.x, paths.a))
    mapped = min(problem.k, _MAPPED)
    figure, axes = canvas(*{1: (1, 3), 2: (2, 2)}.get(mapped, (2, 3)))
    low, high = np.quantile(x, [0.005, 0.995], axis=(0, 1))
    margin = np.where(high > low, 0.15 * (high - low), 1.0)
    ranges = np.linspace(low - margin, high + margin, _PIXELS).T
    if problem.n == 1:
        times = np.linspace(0, t[-2], min(problem.steps, _PIXELS) + 1)
        actions = np.stack([np.asarray(policy(time, ranges.T)) for time in times], axis=1)
        for action, ax in enumerate(axes[:mapped]):
            _draw_map(ax, times, ranges[0], actions[..., action], ("t", "x1"), f"a{action + 1}")
    else:
        step = problem.steps // 3
        _draw_slices(axes[:mapped], policy, t[step], x[:, step].mean(0), ranges)
    episode = int(np.argsort(np.abs(a).sum((1, 2)))[3 * _EPISODES // 4])  # a fairly eventful one
    _draw_episode(axes[mapped], t, x[episode], "x", "states in one episode", "default")
    _draw_episode(axes[mapped + 1], t, a[episode][[*range(problem.steps), -1]], "a", "its actions", "steps-post")
    for ax in axes[mapped + 2 :]:
        ax.remove()
    heading(figure, *title.splitlines(), "the policy; grey is an action of exactly 0")
    return figure


def _draw_slices(axes: list[Axes], policy: Policy, t: float, centre: np.ndarray, ranges: np.ndarray) -> None:
    n = len(centre)
    lines = np.where(np.eye(n, dtype=bool)[:, None, :], ranges[:, ::10, None], centre)  # along each state in turn
    answers = np.ptp(np.asarray(policy(t, lines)), axis=1)
    for action, ax in enumerate(axes):
        across, up = np.sort(np.argsort(-answers[:, action], kind="stable")[:2])
        states = np.tile(centre, (_PIXELS, _PIXELS, 1))
        states[..., across], states[..., up] = np.meshgrid(ranges[across], ranges[up])
        labels, values = (f"x{across + 1}", f"x{up + 1}"), np.asarray(policy(t, states))[..., action]
        _draw_map(ax, ranges[across], ranges[up], values, labels, f"a{action + 1} at t = {t:.3g}")


def _draw_map(
    ax: Axes, across: np.ndarray, up: np.ndarray, values: np.ndarray, labels: tuple[str, str], title: str
) -> None:
    size, signed = float(np.abs(values).max()) or 1.0, bool((values < 0).any())
    colours = colormaps["RdBu_r" if signed else "viridis"].with_extremes(bad="0.75")
    image = ax.pcolormesh(across, up, np.ma.masked_equal(values, 0), cmap=colours, vmin=-size * signed, vmax=size)
    ax.figure.colorbar(image, ax=ax)
    ax.grid(False)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    ax.set_title(title, fontsize=10)


def _draw_episode(ax: Axes, t: np.ndarray, values: np.ndarray, letter: str, title: str, style: str) -> None:
    count = values.shape[1]
    for index in range(min(count, _TRACED)):
        ax.plot(t, values[:, index], drawstyle=style, linewidth=1.2, label=f"{letter}{index + 1}")
    ax.legend(fontsize=8, frameon=False, ncols=3)
    ax.set_xlabel("t")
    ax.set_title(title + (f" (the first {_TRACED} of {count})" if count > _TRACED else ""), fontsize=10)
