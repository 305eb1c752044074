"""The C++ backend. Each distinct nest is one function, and one native call runs a whole stretch of them."""

import re
from collections.abc import Sequence
from functools import cache

from agent_runtime.contracts.schedule import Schedule
from gpu_runner.compiler.backends.base import RUNTIME, Backend, Launch, Rendered, Run, Support, copied_from
from gpu_runner.compiler.backends.cpp.driver import Driver
from gpu_runner.compiler.backends.cpp.loops import CppNest
from gpu_runner.compiler.backends.cpp.pieces import CppPieces
from gpu_runner.compiler.backends.cpp.templates import EMITTERS
from gpu_runner.compiler.backends.sharing import NAME, Distinct, digest_of, names_in
from gpu_runner.compiler.ir.nest import Nest

_DEFINES = re.compile(
    r"^(?! )(?:template <.*?> )?(?:struct (\w+) \{|enum class (\w+)|.*?INLINE \w+ (\w+)\()", re.MULTILINE
)
_HELPERS = ("simd.h", "float8.h", "memory.h", "maths.h", "special.h", "reductions.h")
_PACK = "from struct import pack as _pack"


def render(runs: Sequence[Run], schedule: Schedule, separately: bool) -> Rendered:
    kernels, drivers = Distinct("nest", by_content=separately), Distinct("run", by_content=separately)
    headers: dict[str, tuple[str, ...]] = {}
    launches: list[list[Launch]] = []
    for run in runs:
        called = []
        for nest in run.nests:
            emitter = _emitter(nest, schedule)
            called.append(kernels.add(emitter.function(NAME), names_in([nest]), plainly=separately))
            headers[called[-1]] = emitter.headers
        driver = Driver(run, called)
        launches.append([driver.launch(drivers.add(driver.function(NAME), driver.names))])
    code = "\n\n".join([*kernels.texts.values(), *drivers.texts.values()])
    needed = dict.fromkeys(name for names in headers.values() for name in names)
    library = {name: (RUNTIME / name).read_text().strip() for name in needed}
    if separately:
        imports, definitions = _by_units(kernels.texts, drivers.texts, headers, library)
    else:
        imports, definitions = _as_one(code, library)
    written = f'_lib = build_cpp(r"""\nusing namespace fw;\n\n{code}\n""")'
    return Rendered((*imports, _PACK), definitions, launches, code, Support((_PACK,), written) if code else Support())


def identify(nest: Nest, schedule: Schedule) -> str:
    return digest_of(_emitter(nest, schedule).function(NAME), names_in([nest]))


def _emitter(nest: Nest, schedule: Schedule) -> CppNest:
    return (EMITTERS[type(nest.template)] if nest.template else CppPieces)(nest, nest.schedule or schedule)


Texts = dict[str, str]


def _as_one(code: str, library: Texts) -> tuple[tuple[str, ...], str]:
    """Prints the code as one translation unit, with only the helpers that it uses."""
    builder = copied_from(RUNTIME / "build.py")
    ordered = sorted(library, key=lambda name: name.endswith(".cpp"))
    shared = "".join(f"\n\n{library[name]}" for name in ordered)
    parts = [
        f'_KERNELS = r"""\n{code}\n"""',
        f'_SIMD = r"""\n{helpers_for(code + shared)}{shared}\n"""\n',
        builder.definitions + "\n",
        "_lib = _build(_SIMD + _KERNELS)",
    ]
    return builder.imports, "\n\n".join(parts)


def _by_units(
    kernels: Texts, drivers: Texts, headers: dict[str, tuple[str, ...]], library: Texts
) -> tuple[tuple[str, ...], str]:
    """Prints each kernel as a translation unit, which other graphs find in the cache. So is each .cpp of runtime/,
    after the headers that come before it in a template's list."""
    units: dict[tuple[str, ...], None] = {}
    for names in headers.values():
        for k, name in enumerate(names):
            if name.endswith(".cpp"):
                units["helpers", *(header for header in names[:k] if header.endswith(".h")), name] = None
    units |= {("helpers", *(h for h in names if h.endswith(".h")), name): None for name, names in headers.items()}
    units["drivers",] = None
    declarations = [re.findall(r'^extern "C" .*\)', text, re.MULTILINE)[0] + ";" for text in kernels.values()]
    # A driver only makes calls, and optimising a long one would take longer than all the kernels do.
    head = ['#pragma GCC optimize("O0")', "#include <cstdint>", *re.findall(r"(?m)^enum class .*", _all_helpers())]
    calls = "\n".join([*head, *declarations, "", "\n\n".join(drivers.values())])
    helpers = f"#ifndef HELPERS\n#define HELPERS\n{_all_helpers()}\n#endif"
    sources = {**kernels, "drivers": calls, **library, "helpers": helpers}
    builder = copied_from(RUNTIME / "units.py")
    parts = [
        "\n".join(["_SOURCES = {", *(f'"{name}": r"""\n{text}\n""",' for name, text in sources.items()), "}"]),
        "\n".join(["_UNITS = [", *(f"    {unit}," for unit in units), "]\n"]),
        (first := copied_from(RUNTIME / "build.py")).definitions + "\n",
        builder.definitions + "\n",
        '_lib = _build_units(["".join(_SOURCES[name] for name in unit) for unit in _UNITS], _SOURCES["helpers"])',
    ]
    return (*first.imports, *builder.imports), "\n\n".join(parts)


@cache
def _blocks() -> list[str]:
    return [block for name in _HELPERS for block in (RUNTIME / name).read_text().strip().split("\n\n")[1:]]


def _all_helpers() -> str:
    return "\n\n".join(_blocks())


def helpers_for(code: str) -> str:
    return "\n\n".join(helper_blocks(code))


def helper_blocks(code: str) -> list[str]:
    """Returns the blocks of the headers that `code` needs. A block uses only those before it."""
    base, *blocks = _blocks()
    used, needed = _words(code), list[str]()
    for block in reversed(blocks):
        if used & {name for groups in _DEFINES.findall(block) for name in groups if name}:
            needed.insert(0, block)
            used |= _words(block)
    return [base, *needed]


def _words(code: str) -> set[str]:
    return set(re.findall(r"\w+", re.sub(r"//.*", "", code)))


CPP = Backend(render, identify, templates=tuple(EMITTERS), rivals_the_library=True)
