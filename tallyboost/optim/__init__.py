"""First-order optimizers and a parameter server, on NumPy or CuPy arrays."""

from tallyboost.optim.optimizer import Optimizer
from tallyboost.optim.parameter_server import ParameterServer

__all__ = ["Optimizer", "ParameterServer"]
