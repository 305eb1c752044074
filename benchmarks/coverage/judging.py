"""Runs one case in eager and through the back end, compares the two, and counts the operators that PyTorch ran.

Neither the comparison nor the count uses the back end's own check or its records.
"""

import contextlib
import copy
import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusewright.backend.checking import FIRST_CALLS
from fusewright.backend.entry import compile_with
from fusewright.backend.options import Options

TOLERANCE = 1e-4
"""The error that an element may have, as a share of its own size plus the root mean square of its tensor."""
_FREE = ("empty", "new_empty", "_unsafe_view", "unsafe_split", "_local_scalar_dense", "sym_", "is_", "set_", "_assert")
"""Besides views, the operators whose names start with these compute nothing."""

Use = Callable[[Callable[..., Any]], Any]
"""Calls a model, once or more, and returns what is to be compared."""


class Case(NamedTuple):
    group: str
    name: str
    make: Callable[[], tuple[nn.Module, Use]]


@dataclass
class Outcome:
    group: str
    name: str
    fault: str = ""
    operators: int = 0
    """How many eager runs."""
    left: dict[str, int] = field(default_factory=dict)
    """Those that PyTorch still runs in a compiled call, whether inside a graph or between graphs."""
    seconds: float = 0.0

    @property
    def ours(self) -> int:
        """A decomposition can leave more operators than eager has. A failure counts for nothing."""
        return 0 if self.fault else max(self.operators - sum(self.left.values()), 0)


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts = Counter[str]()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, Dynamo would run the whole model in eager."""
        return True

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return counted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_view = func.overloadpacket.__name__, func.is_view or torch.Tag.inplace_view in func.tags
        if not is_view and not name.startswith(_FREE):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))


def judge(case: Case, options: Options) -> Outcome:
    outcome, start = Outcome(case.group, case.name), time.process_time()
    try:
        with torch.no_grad(), _device(options):
            _run(case, options, outcome)
    except Exception as error:  # noqa: BLE001  One case must not end the sweep.
        outcome.fault = f"{type(error).__name__}: {error}".strip()[:600]
    outcome.seconds = time.process_time() - start
    return outcome


def _device(options: Options) -> contextlib.AbstractContextManager[Any]:
    if not options.triton:
        return contextlib.nullcontext()
    from tests.support.triton_on_cpu import emulating

    return emulating()


def _run(case: Case, options: Options, outcome: Outcome) -> None:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, use = case.make()
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=functools.partial(compile_with, options))
    # The back end's first calls run eager too, so only the call after those is counted.
    for call in range(FIRST_CALLS + 1):
        results, counts = [], []
        for owner, forward in ((reference, reference), (model, compiled)):
            torch.manual_seed(call)
            counting = _Counting()
            made = use(counting.around(forward) if call == FIRST_CALLS else forward)
            results.append(tree_leaves([made, list(owner.buffers())]))
            counts.append(counting.counts)
        outcome.operators, outcome.left = counts[0].total(), dict(counts[1])
        for wanted, found in zip(*results, strict=True):
            _require_same(found, wanted)


def _require_same(found: Any, wanted: Any) -> None:
    if not isinstance(wanted, Tensor):
        assert type(found) is type(wanted), f"a {type(found).__name__} in place of a {type(wanted).__name__}"
        return
    size = float(wanted.nan_to_num(0, 0, 0).double().square().mean().sqrt()) if wanted.numel() else 0
    share = TOLERANCE if wanted.is_floating_point() else 0
    # Statistics that cancel, such as the mean of normalised values, are rounding errors alone.
    torch.testing.assert_close(found, wanted, rtol=share, atol=share * max(size, 0.01), equal_nan=True)
    steps = [[step for step, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in (found, wanted)]
    assert steps[0] == steps[1] or not wanted.numel(), f"strides of {found.stride()}, and eager's are {wanted.stride()}"
