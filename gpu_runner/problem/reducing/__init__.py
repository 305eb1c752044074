"""Makes smaller forms of a problem, for an emulator that is far slower than the hardware."""

from gpu_runner.problem.reducing.dimensions import Dimension, smaller
from gpu_runner.problem.reducing.forms import QUICK_BYTES, SLOW_BYTES, Form, Reducer, Step

__all__ = ["QUICK_BYTES", "SLOW_BYTES", "Dimension", "Form", "Reducer", "Step", "smaller"]
