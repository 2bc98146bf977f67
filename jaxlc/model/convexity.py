"""What planning needs of a cost: convex in the state and strongly convex in the action."""

from __future__ import annotations

import numpy as np

from jaxlc.model import validation as check
from jaxlc.model.problem import Problem


def require_convex(problem: Problem) -> None:
    """Refuse a known cost that cannot be planned for, naming the weight at fault."""
    cost = problem.cost
    Q, R = problem.on_grid(cost.Q), problem.on_grid(cost.R)
    check.require_definite("Q", Q)
    check.require_definite("R", R)
    if cost.G is not None:
        check.require_definite("G", cost.G)
    if cost.N is not None and check.known(Q, R, N := problem.on_grid(cost.N)):
        Q, R, N = (np.broadcast_to(w, (max(len(Q), len(R), len(N)), *w.shape[1:])) for w in (Q, R, N))
        check.require_definite("[[Q, N], [N', R]]", np.block([[Q, N], [N.mT, R]]), advice=": N is too large")
    if cost.quadratic:
        check.require_definite("R", R, strict=True, advice=", and no penalty makes the cost strongly convex")
