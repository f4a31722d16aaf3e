from .central_dp import NoisyMean as NoisedMean  # noqa  # shim
from .central_dp import PoissonSchedule as Poisson  # noqa  # shim
