"""The cases from PyTorch's `module_db`: each module of `torch.nn`, on its own sample inputs, in float32."""

import copy
import functools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.coverage.judging import Case, Use


def module_cases(most: int | None, seed: int) -> Iterator[Case]:
    """Yields `most` samples of each module, or all. A module that trains differently is sampled in both modes."""
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (False, True) if info.train_and_eval_differ else (False,):
            name = f"{info.name.removeprefix('nn.')}{'.train' if training else ''}"
            torch.manual_seed(seed)
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=training
            )
            usable = [k for k, sample in enumerate(samples) if sample.forward_input is not None]
            chosen = random.Random(f"{seed} {name}").sample(usable, min(most or len(usable), len(usable)))
            for k in sorted(chosen):
                yield Case("module_db", f"{name}/{k}", functools.partial(_made, info.module_cls, samples[k], training))


def _made(kind: type[nn.Module], sample: Any, training: bool) -> tuple[nn.Module, Use]:
    made, given = copy.deepcopy(sample.constructor_input), sample.forward_input
    module = kind(*made.args, **made.kwargs).float().train(training)

    def use(forward: Any) -> Any:
        args, kwargs = copy.deepcopy((given.args, given.kwargs))  # A module may work in place.
        return forward(*args, **kwargs), args

    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        use(module)
    return module, use
