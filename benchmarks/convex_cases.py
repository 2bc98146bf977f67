"""Nonsmooth problems whose optimal costs are known, for the benchmarks and the tests.

Each `value` is a Richardson-extrapolated finite-difference solution of the HJB equation, good to about 0.05%.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

import jaxlc as lc


@dataclass(frozen=True, eq=False)
class Case:
    """Q = q I, R = r I and G = g I, with noise sigma I, or one sigma for each action, and jumps N(mean 1, std^2 I).

    The penalty is l1 |a|_1 + l2 |a|_2 on |a_i| <= box and |a|_2 <= ball, or entropy * sum a ln a on the simplex.
    """

    A: Any
    B: Any
    sigma: Any
    q: float
    r: float
    g: float
    horizon: float
    x0: Any
    value: float = np.nan
    l1: float = 0.0
    l2: float = 0.0
    box: float = np.inf
    ball: float = np.inf
    entropy: float = 0.0
    jump_rate: float = 0.0
    jump_mean: float = 0.0
    jump_std: float = 0.0

    @property
    def n(self) -> int:
        return len(self.A)

    @property
    def k(self) -> int:
        return len(self.B[0])

    def problem(self, steps: int = 100) -> lc.Problem:
        """The case as jaxlc states it."""
        terms = [
            *([lc.penalties.L1(self.l1)] if self.l1 else []),
            *([lc.penalties.L2(self.l2)] if self.l2 else []),
            *([lc.penalties.Box(-self.box, self.box)] if self.box < np.inf else []),
            *([lc.penalties.Ball(self.ball)] if self.ball < np.inf else []),
            *([lc.penalties.Entropy(self.entropy)] if self.entropy else []),
        ]
        marks = lc.marks.Normal(self.jump_mean, self.jump_std**2)
        dynamics = lc.Dynamics(
            A=self.A,
            B=self.B,
            sigma=lc.ControlledDiffusion(self.sigma) if np.ndim(self.sigma) else self.sigma,
            jumps=lc.CompoundPoisson(self.jump_rate, marks) if self.jump_rate else None,
        )
        cost = lc.Cost(Q=self.q, R=self.r, G=self.g, penalty=functools.reduce(operator.add, terms) if terms else None)
        return lc.Problem(dynamics, cost, horizon=self.horizon, x0=self.x0, steps=steps, scheme="euler")


# fmt: off
CASES = {  # A, B, sigma, q, r, g, horizon, x0, value
    "lq_check": Case([[1.0]], [[1.0]], 0.5, 1.0, 1.0, 1.0, 1.5, [0.5], 1.032378,
                     jump_rate=1.0, jump_mean=0.3, jump_std=0.4),
    "box": Case([[1.0]], [[1.0]], 0.7, 0.2, 1.0, 0.5, 2.0, [0.0], 0.942334, box=0.8),
    "sparse": Case([[0.8]], [[1.0]], 0.5, 0.5, 0.2, 0.5, 2.0, [0.5], 1.086076, l1=1.0),
    "fuel_jumps": Case([[0.8]], [[1.0]], 0.4, 0.5, 0.2, 0.5, 2.0, [0.0], 0.937278,
                       l1=0.5, box=1.0, jump_rate=1.0, jump_mean=0.4, jump_std=0.4),
    "entropy": Case([[0.5]], [[-1.0, 0.2, 1.5]], 0.6, 1.0, 0.0, 1.0, 1.5, [1.0], 0.693046, entropy=0.3),
    "cart_jumps": Case([[0.0, 1.0], [0.5, 0.0]], [[0.0], [1.0]], 0.5, 0.5, 0.2, 1.0, 1.5, [0.5, 0.0], 1.149475,
                       l1=0.5, box=1.5, jump_rate=1.0, jump_std=0.4),
    "thruster": Case([[0.6, 0.5], [-0.5, 0.6]], [[1.0, 0.3], [0.0, 0.8]], 0.6, 0.5, 0.3, 0.5, 1.5, [1.0, 0.0], 1.842174,
                     l2=0.8, ball=1.5),
    "entropy_2d": Case([[0.3, 0.4], [0.0, 0.3]], [[1.0, -0.5, -0.5, 0.1], [0.0, 1.0, -1.0, 0.1]], 0.6, 1.0, 0.0, 1.0,
                       1.0, [1.0, -0.5], 1.087276, entropy=0.3, jump_rate=1.0, jump_mean=0.2, jump_std=0.3),
    "controlled_diffusion": Case([[0.3]], [[-1.0, 0.0, 1.0]], [1.0, 0.3, 0.7], 1.0, 0.0, 1.0, 1.5, [0.5], 0.273561,
                                 entropy=0.2),
}
# fmt: on


def blocks_and_rotation(n: int, seed: int = 0) -> tuple[list[Case], np.ndarray]:
    """n one-state cases that cycle through `box`, `sparse` and `fuel_jumps`, and a random rotation [n, n]."""
    blocks = [CASES[("box", "sparse", "fuel_jumps")[i % 3]] for i in range(n)]
    return blocks, np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n)))[0]


def stacked(blocks: Sequence[Case], rotation: np.ndarray, steps: int = 100) -> lc.Problem:
    """One-state L1 + Box cases side by side, in the coordinates rotation @ x. Its optimal cost is the sum of theirs.

    The blocks that jump must share one law, and each jumps at its own times.
    """

    def column(name: str) -> np.ndarray:
        return np.array([np.ravel(getattr(block, name))[0] for block in blocks], float)

    def rotated(name: str) -> np.ndarray:
        return rotation @ np.diag(column(name)) @ rotation.T

    jumps, axes = None, rotation.T[column("jump_rate") > 0]
    if len(axes):
        law = next(block for block in blocks if block.jump_rate)
        mean, moment = law.jump_mean * axes.mean(0), (law.jump_mean**2 + law.jump_std**2) * axes.T @ axes / len(axes)

        def sample(key: jax.Array) -> jax.Array:
            which, size = jax.random.split(key)
            axis = jnp.asarray(axes)[jax.random.randint(which, (), 0, len(axes))]
            return axis * (law.jump_mean + law.jump_std * jax.random.normal(size))

        cov = moment - np.outer(mean, mean)
        marks = lc.marks.Normal(mean, cov) if len(axes) == 1 else lc.marks.Custom(sample, mean, cov)
        jumps = lc.CompoundPoisson(law.jump_rate * len(axes), marks)
    B = rotation @ block_diag(*(block.B for block in blocks))
    penalty = lc.penalties.L1(column("l1")) + lc.penalties.Box(-column("box"), column("box"))
    return lc.Problem(
        lc.Dynamics(A=rotated("A"), B=B, sigma=rotation * column("sigma"), jumps=jumps),
        lc.Cost(Q=rotated("q"), R=np.diag(column("r")), G=rotated("g"), penalty=penalty),
        horizon=blocks[0].horizon,
        x0=rotation @ column("x0"),
        steps=steps,
        scheme="euler",
    )
