from .analysis.identification.estimator import identify as identify
from .analysis.identification.fit import Fit as Fit
from .analysis.identification.fit import IdentifiabilityWarning as IdentifiabilityWarning
from .analysis.logs.reader import read_log as read_log
from .evaluation.cost import evaluate as evaluate
from .evaluation.estimate import Estimate as Estimate
from .model import marks as marks
from .model import penalties as penalties
from .model.cost import Cost as Cost
from .model.dynamics import ControlledDiffusion as ControlledDiffusion
from .model.dynamics import Dynamics as Dynamics
from .model.jumps import CompoundPoisson as CompoundPoisson
from .model.jumps import VarianceGamma as VarianceGamma
from .model.policies import AffinePolicy as AffinePolicy
from .model.policies import Dithered as Dithered
from .model.policies import Plan as Plan
from .model.policies import Policy as Policy
from .model.problem import Gaussian as Gaussian
from .model.problem import Problem as Problem
from .planning.dispatch import plan as plan
from .planning.lq import LQPlan as LQPlan
from .planning.lq import LQPlanner as LQPlanner
from .planning.planner import Planner as Planner
from .planning.riccati_equation import riccati as riccati
from .simulation.paths import Paths as Paths
from .simulation.paths import simulate as simulate

__version__: str
