"""Estimates of theta = (A, B) from sufficient statistics."""

from jaxlc.learning.estimators.base import Estimator
from jaxlc.learning.estimators.lasso import Lasso
from jaxlc.learning.estimators.ridge import Ridge
from jaxlc.learning.estimators.robust import JumpRobust

__all__ = ["Estimator", "JumpRobust", "Lasso", "Ridge"]
