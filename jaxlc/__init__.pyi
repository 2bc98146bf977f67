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

__version__: str
