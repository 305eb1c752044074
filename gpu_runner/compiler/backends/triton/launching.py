"""Prints the definition of a Triton kernel around its body, and the call that launches it."""

import json
from collections.abc import Mapping, Sequence
from typing import Protocol

from gpu_runner.compiler.backends.scopes import INDENT, indented
from gpu_runner.compiler.ir.index import Index, of, print_index, product
from gpu_runner.compiler.ir.nest import Nest, size

Config = tuple[Mapping[str, int | str], str]
"""An autotuning config is the tile's sizes and the compiler's options."""


class Kernel(Protocol):
    def function(self) -> str:
        """Prints the kernel's definition."""

    def launch(self) -> str:
        """Prints the Python expression that launches it."""


def definition(
    name: str,
    nest: Nest,
    configs: Sequence[Config],
    body: list[str],
    constants: Sequence[str] = (),
    extras: Sequence[str] = (),
    prune: str = "",
) -> str:
    """Prints a kernel. Its autotuner measures again whenever the work has about doubled or halved."""
    head, key = [], ["bucket"] if configs and _varies(nest) else []
    if configs:
        listed = [f"{INDENT * 2}triton.Config({sizes}, {options}),".replace("'", '"') for sizes, options in configs]
        head = [
            "@triton.autotune(",
            f"{INDENT}configs=[",
            *listed,
            f"{INDENT}],",
            f"{INDENT}key={json.dumps(key)},",
            ")",
        ]
        if prune:
            head.insert(-1, f'{INDENT}prune_configs_by={{"early_config_prune": {prune}}},')
    fixed = [f"{constant}: tl.constexpr" for constant in ("INDEX", *constants, *(configs[0][0] if configs else ()))]
    fixed[1:1] = extras  # `call` passes these, and then the constants, as its first `options`.
    head.append('@triton.jit(do_not_specialize=["bucket"])' if key else "@triton.jit")
    head.append(f"def {name}({', '.join([*parameters([nest]), *key, *fixed])}):")
    return "\n".join(head + indented([f'"""{nest.summary()}"""', *body]))


def call(
    name: str,
    nest: Nest,
    counts: Sequence[str],
    options: Sequence[str],
    tuned: bool = True,
    others: Sequence[Nest] = (),
) -> str:
    """Prints a launch, of `nest` and any `others`. The grid's size is the product of `counts`, which may read the
    autotuner's `tile`."""
    nests = [nest, *others]
    spans = [buffer.span for each in nests for buffer in (*each.reads, *each.writes)]
    spans += [size(each.outer) * loop.length for each in nests for loop in each.inner_loops]
    largest = {tuple(m for m, _ in s.terms if m): s for s in sorted(spans, key=lambda s: s.example)}
    bucket = [f"({print_index(_work(nest))}).bit_length()"] if tuned and _varies(nest) else []
    given = [*arguments(nests), *bucket, f"_index_type({', '.join(map(print_index, largest.values()))})", *options]
    if any(each.can_fail for each in nests):
        given += ["debug=True", "sanitize_overflow=False"]
    grid = f"({' * '.join(count for count in counts if count != '1') or 1},)"
    if "tile[" in grid:
        grid = f"lambda tile: {grid}"
    return f"{name}[{grid}]({', '.join(given)})"


def arguments(nests: Sequence[Nest]) -> list[str]:
    buffers = [buffer.name for nest in nests for buffer in (*nest.reads, *nest.writes)]
    return list(dict.fromkeys(buffers + [symbol.name for nest in nests for symbol in nest.symbols]))


def parameters(nests: Sequence[Nest]) -> list[str]:
    pinned = {symbol.name for nest in nests for symbol in nest.symbols if symbol.pinned}
    return [f"{name}: tl.constexpr" if name in pinned else name for name in arguments(nests)]


def _varies(nest: Nest) -> bool:
    return _work(nest).fixed is None


def _work(nest: Nest) -> Index:
    """Returns the product of the sizes that can change from call to call."""
    return product(of(symbol) for symbol in nest.symbols if not symbol.pinned)
