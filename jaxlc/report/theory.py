"""A figure for each of the measurements in `jaxlc.analysis`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from jaxlc.analysis.deviations import Concentration
from jaxlc.analysis.excitation import THRESHOLD, SelfExploration
from jaxlc.analysis.perturbation import Stability
from jaxlc.analysis.slopes import RegretSlope, power_law
from jaxlc.report.canvas import canvas, literal, log_axes


def stability_figure(measured: Stability) -> Figure:
    """The gap and the policy's change against the model's error: each direction, their mean, and the fitted power."""
    figure, axes = canvas(1, 2)
    panels = ("gap", measured.gap, measured.gap_exponent), ("policy change", measured.change, measured.change_exponent)
    for ax, (name, values, exponent) in zip(axes, panels):
        sizes, mean = measured.sizes, values.mean(0)
        ax.plot(sizes, values.T, color="C0", alpha=0.25, linewidth=1)
        ax.plot(sizes, mean, "o", color="C0", label=f"mean of {len(values)} directions")
        ax.plot(sizes, power_law(sizes, mean, exponent), "k--", linewidth=1, label=f"exponent {exponent:.2f}")
        ax.set(xlabel="relative error of A and B", ylabel=name)
        log_axes(ax, "xy" if np.any(np.isfinite(values) & (values > 0)) else "")
        ax.legend()
    return figure


def self_exploration_figure(measured: SelfExploration) -> Figure:
    """The unit-free eigenvalues of E int Z Z' dt, and the direction of Z that has the least."""
    figure, (spectrum, weakest) = canvas(1, 2)
    ranks, floor = np.arange(1, len(measured.spectrum) + 1), THRESHOLD / 100
    spectrum.bar(ranks, np.maximum(measured.spectrum, 2 * floor))
    spectrum.axhline(THRESHOLD, color="k", linestyle="--", linewidth=1, label="indistinguishable from 0")
    verdict = "explores by itself" if measured.explores else "does not explore by itself"
    spectrum.set(xlabel="direction", ylabel="unit-free eigenvalue", title=verdict, yscale="log", ylim=(floor, None))
    spectrum.locator_params("x", integer=True)
    spectrum.legend(loc="lower right", frameon=True)
    n = measured.states
    names = [f"x{i + 1}" if i < n else f"a{i - n + 1}" for i in range(len(ranks))]
    weakest.bar(names, measured.direction, color=["C0" if i < n else "C1" for i in range(len(ranks))])
    weakest.set(ylabel="weight", title="the combination that is excited least")
    weakest.set_xticks(range(0, len(names), -(-len(names) // 12)))
    return figure


def concentration_figure(measured: Concentration | Mapping[str, Concentration]) -> Figure:
    """Quantiles of the estimator's error against the batch, and its tail at the first, for one or several laws."""
    figure, (quantiles, tail) = canvas(1, 2)
    laws = measured if isinstance(measured, Mapping) else {"errors": measured}
    finite = any(np.isfinite(one.quantile(0.5)).any() for one in laws.values())
    for i, (name, one) in enumerate(laws.items()):
        for level, style in (0.5, "-"), (0.9, "--"), (0.99, ":"):
            label = f"{level:.0%} quantile" if i == 0 else None
            quantiles.plot(one.batches, one.quantile(level), style, marker=".", color=f"C{i}", label=label)
        runs, overflowed = len(one.errors), np.isinf(one.errors).any(1).sum()
        label = literal(str(name)) + (f" ({overflowed} runs overflowed)" if overflowed else "")
        tail.step(np.sort(one.errors[:, 0]), np.arange(runs, 0, -1) / runs, color=f"C{i}", label=label)
    quantiles.set(xlabel="episodes in the batch", ylabel="error of (A, B)")
    tail.set(xlabel="error of (A, B) in the smallest batch", ylabel="share of runs with as much or more")
    for ax in quantiles, tail:
        log_axes(ax, "xy" if finite else "")
        ax.legend()
    return figure


def regret_slope_figure(measured: RegretSlope) -> Figure:
    """The mean regret against N, with the fitted power and the paper's bound. Failed runs are named in the title."""
    figure, (ax,) = canvas(1, 1)
    if measured.failed:
        ax.set_title(f"{measured.failed:,} of {measured.runs:,} runs failed, so the mean regret is infinite")
    shown = measured.survivors or measured
    episodes, regret = shown.episodes.astype(float), shown.regret
    ax.plot(episodes, regret, "o", label=f"mean of {shown.runs:,} runs" + " that finished" * (shown is not measured))
    if np.isfinite(shown.slope):
        interval = f" ({shown.low:.2f} to {shown.high:.2f})" if np.isfinite(shown.low) else ""
        fitted, bound = power_law(episodes, regret, shown.slope), np.sqrt(episodes * np.log(episodes + 1))
        ax.plot(episodes, fitted, "k--", linewidth=1, label=f"slope {shown.slope:.2f}{interval}")
        ax.plot(episodes, regret[0] * bound / bound[0], ":", color="grey", label=r"$\propto \sqrt{N \ln N}$")
        log_axes(ax, "xy")
    ax.set(xlabel="episodes N", ylabel="regret")
    ax.legend()
    return figure
