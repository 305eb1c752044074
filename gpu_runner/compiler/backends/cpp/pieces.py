"""Prints a nest that reads a `cat`, or shorter rows than it writes, without taking its loads lane by lane."""

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.phases import CppPhases, phased
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.nest import Nest
from gpu_runner.compiler.passes.fusion.seams import pieces_of


class CppPieces(CppNest):
    """One function with the whole nest's parameters, and a loop for each of its pieces."""

    def __init__(self, nest: Nest, schedule: Schedule) -> None:
        super().__init__(nest, schedule)
        self._pieces = [piece for piece in pieces_of(nest) if piece is not nest]
        self._phases = None if self._pieces else phased(nest)
        if self._phases:
            self.headers = CppPhases.headers

    def body(self) -> list[str]:
        if self._phases:
            return CppPhases(self._phases, self.schedule).body()
        bodies = [CppNest(piece, self.schedule).body() for piece in self._pieces] or [super().body()]
        if len(bodies) == 1:
            return bodies[0]
        return [line for body in bodies for line in ("{", *indented(body), "}")]
