"""Lets a kernel keep the reference's parameters under other names, as KernelBench's solutions often do: one that
replaces an `nn.Conv2d` called `conv` has `weight` where the reference has `conv.weight`."""

from typing import Any

import torch
from torch import Tensor

STATE_DIFFERS = "its state_dict cannot take the reference's"


def adopt_names(model: torch.nn.Module, state: dict[str, Tensor]) -> list[str]:
    """Makes the model's `state_dict` and `load_state_dict` use the names in `state`, and describes each renaming."""
    own = model.state_dict()
    spare, wanted = [name for name in own if name not in state], [name for name in state if name not in own]
    if not wanted:
        return []
    public: dict[str, str] = {}
    for by_last_part in (True, False):  # Parameters of one shape that still cannot be told apart are paired in order.
        for name in [each for each in wanted if each not in public.values()]:
            alike = [each for each in spare if each not in public and own[each].shape == state[name].shape]
            if alike := [each for each in alike if not by_last_part or each.endswith(name.rpartition(".")[2])]:
                public[alike[0]] = name
    lacking = [f"it lacks {name} {list(state[name].shape)}" for name in wanted if name not in public.values()]
    lacking += [f"the reference lacks {name} {list(own[name].shape)}" for name in spare if name not in public]
    if lacking:
        raise ValueError(f"{STATE_DIFFERS}: {'; '.join(lacking[:4])}")
    private = {name: each for each, name in public.items()}
    model._register_state_dict_hook(lambda _, entries, *__: _rename(entries, public))
    model.register_load_state_dict_pre_hook(lambda _, entries, *__: _rename(entries, private))
    return [f"{each} for {name}" for each, name in public.items()]


def _rename(entries: dict[str, Any], names: dict[str, str]) -> None:
    for old, new in names.items():
        if old in entries:
            entries[new] = entries.pop(old)
