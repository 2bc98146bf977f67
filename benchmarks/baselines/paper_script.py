"""The paper's study and its figure as a whole process, in NumPy. The arguments are RUNS, CORES and a new FOLDER."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.baselines import lq, with_numpy


def main(runs: int, cores: int, folder: Path) -> None:
    chain, batches = lq.Chain(), lq.doubling(4, 11)
    found, episodes = lq.study(chain, with_numpy.rollout(chain, cores), batches, runs), np.cumsum(batches)
    folder.mkdir(parents=True)
    np.savez(folder / "result.npz", allow_pickle=False, **found)
    curves = found["error_A"], found["error_B"], found["gap"] / found["optimal_cost"], found["regret"]
    figure = Figure(figsize=(9.2, 7.2))
    for ax, title, values in zip(
        figure.subplots(2, 2).flat, ("error of A", "error of B", "gap / J*", "regret"), curves
    ):
        ax.loglog(episodes, np.median(values, axis=0), episodes, values.mean(0), "--")
        ax.fill_between(episodes, *np.quantile(values, [0.025, 0.975], axis=0), alpha=0.15)
        ax.set(title=title, xlabel="episodes")
    fit = np.polyfit(np.log(episodes), np.log(values.mean(0)), 1)
    ax.plot(episodes, np.exp(np.polyval(fit, np.log(episodes))), label=f"slope {fit[0]:.2f}")
    ax.legend()
    figure.savefig(folder / "regret.png", dpi=130)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
