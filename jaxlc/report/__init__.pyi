from .comparison import Comparison as Comparison
from .curves import comparison_figure as comparison_figure
from .curves import regret_figure as regret_figure
from .curves import sweep_figure as sweep_figure
from .policies import policy_figure as policy_figure
from .summaries import summary as summary
