"""Made-up results, for testing what is said and drawn of them."""

import numpy as np

import jaxlc as lc
from jaxlc.learning.course import Course


def made_up(scales, batches=(4, 8, 16, 32), failed=(), stalled=(), optimal_cost=2.0, floor=0.0):
    """Run i has the regret scales[i] sqrt(N), and errors of scales[i] / sqrt(N). A failure comes in phase 1."""
    runs, ends = len(scales), np.cumsum(batches)
    regret = np.outer(scales, np.sqrt(ends))
    gap, error, code = np.diff(regret, prepend=0) / batches, regret / ends, np.isin(np.arange(runs), failed)
    for values in regret, gap, error:
        values[code, 1:] = np.inf
    kept, final = np.zeros((runs, 0, 1, 1)), np.zeros((runs, 1, 1))
    scalars = np.float64(optimal_cost), np.float64(floor), 2 * code.astype(np.int32), np.isin(np.arange(runs), stalled)
    course = Course(tuple(batches), (), "paths")
    return lc.StudyResult(gap, regret, error, 2 * error, kept, kept, final, final, *scalars, course)
