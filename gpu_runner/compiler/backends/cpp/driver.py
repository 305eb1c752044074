"""Prints the C++ function that runs consecutive nests on one team of threads, and the Python that calls it.

Every thread of the team calls every nest. A nest shares its work out with `omp for ... nowait`, and the driver has the
barriers.
"""

from collections.abc import Sequence

from gpu_runner.compiler.backends.base import Launch, Run
from gpu_runner.compiler.backends.cpp.access import chunk_mask
from gpu_runner.compiler.backends.cpp.values import STORED
from gpu_runner.compiler.backends.scopes import indented
from gpu_runner.compiler.ir.expr import Buffer
from gpu_runner.compiler.ir.index import ONE, ZERO, Index, Sym, from_terms, print_index
from gpu_runner.compiler.ir.nest import Nest, size
from gpu_runner.compiler.passes.memory import ARENA, created_by, phases_of, plan_memory

SERIAL_WORK = 16384
"""Below this many elements, waking a second thread costs more than it saves."""
MULTIPLY_ADDS_PER_ELEMENT = 12


class Driver:
    def __init__(self, run: Run, kernels: Sequence[str]) -> None:
        """`kernels` has the name of each nest's function."""
        self.nests, self._kernels = run.nests, dict(zip(map(id, run.nests), kernels, strict=True))
        self._phases = phases_of(run.nests)
        self._places, arena_bytes = plan_memory(self._phases, run.kept)
        self._buffers = {b.name: b for nest in run.nests for b in (*nest.reads, *nest.writes)}
        self._allocated = [buffer for buffer in created_by(run.nests) if buffer.name not in self._places]
        if arena_bytes != ZERO:
            self._buffers[ARENA] = Buffer(ARENA, "uint8", (arena_bytes,), (ONE,))
            self._allocated.append(self._buffers[ARENA])
        self._tensors = [name for name in self._buffers if name not in self._places]
        self._work = from_terms(term for nest in run.nests for term in _work(nest).terms)
        symbols = (*self._work.atoms(), *(symbol for nest in run.nests for symbol in nest.symbols))
        self._symbols = sorted({symbol.name for symbol in symbols if isinstance(symbol, Sym)})

    @property
    def names(self) -> list[str]:
        return list(self._buffers)

    def function(self, name: str) -> str:
        written = {ARENA, *(buffer.name for nest in self.nests for buffer in nest.writes)}

        def pointer(own: str, address: str) -> str:
            kind = ("" if own in written else "const ") + STORED[self._buffers[own].dtype]
            return f"const auto {own} = ({kind}*){address};"

        lines = [pointer(own, f"given[{k}]") for k, own in enumerate(self._tensors)]
        sizes = enumerate([*self._symbols, "threads"], len(self._tensors))
        lines += [f"const int64_t {own} = given[{k}];" for k, own in sizes]
        for own, (base, start) in self._places.items():
            lines.append(pointer(own, base if start == ZERO else f"((char*){base} + {print_index(start, divide='/')})"))
        team = f"#pragma omp parallel num_threads(threads) if({print_index(self._work, divide='/')} > {SERIAL_WORK})"
        body = indented(line for k in range(len(self._phases)) for line in self._phase(k))
        if self._can_fail:
            lines += ["int failed = 0;", team, "do {", *body, "} while (false);", "return failed;"]
        else:
            lines += [team, "{", *body, "}", "return 0;"]
        return "\n".join([f'extern "C" int {name}(const int64_t* given) {{', *indented(lines), "}"])

    def launch(self, name: str) -> Launch:
        given = [*(f"{own}.data_ptr()" for own in self._tensors), *self._symbols, "torch.get_num_threads()"]
        code = f'_lib.{name}(_pack("{len(given)}q", {", ".join(given)}))'
        return Launch(code, self._allocated, self._tensors, self._can_fail)

    @property
    def _can_fail(self) -> bool:
        return any(nest.can_fail for nest in self.nests)

    def _phase(self, k: int) -> list[str]:
        lines = []
        for nest in self._phases[k]:
            arguments = [*(b.name for b in (*nest.reads, *nest.writes)), *(symbol.name for symbol in nest.symbols)]
            call = f"{self._kernels[id(nest)]}({', '.join(arguments)})"
            # The flag holds the phase, or a slow thread could leave for a later one's failure and miss a barrier.
            failing = f"if ({call}) __atomic_store_n(&failed, {k + 1}, __ATOMIC_RELAXED);"
            lines.append(failing if nest.can_fail else f"{call};")
        if k + 1 < len(self._phases):
            lines.append("#pragma omp barrier")
            if any(nest.can_fail for nest in self._phases[k]):
                lines.append(f"if (__atomic_load_n(&failed, __ATOMIC_RELAXED) == {k + 1}) break;")
        return lines


def _work(nest: Nest) -> Index:
    """Counts the elements that a nest visits, or as many as would take as long as its template does."""
    if any(chunk_mask(loop, var, frozenset(nest.outer)) for loop in nest.inner_loops for var in loop.over):
        return sum((buffer.span for buffer in nest.reads), ZERO)  # A chunk may be nearly all masked tail.
    if not nest.template:
        return size(nest.outer) * sum((loop.length for loop in nest.inner_loops), ZERO)
    moved = sum((view.buffer.span for view in nest.operands), ZERO)
    return moved + size(nest.outer) * (nest.template.depth // MULTIPLY_ADDS_PER_ELEMENT + 1)
