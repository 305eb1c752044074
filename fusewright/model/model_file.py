"""Loads the file that `fusewright optimize-model` is given. It runs in this process, as `python FILE` would."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agent_runtime.errors import InputError
from fusewright.model.workload import Forward
from gpu_runner.problem.loading import describe, run_module
from gpu_runner.problem.source import parse, read_source


class ModelFile(NamedTuple):
    model: Any
    inputs: Any
    run: Forward | None


def load_model_file(path: Path, shown: str, scratch: str, eval: bool) -> ModelFile:
    parse(source := read_source(path), shown)
    sys.path.insert(0, str(path.resolve().parent))
    try:
        names = vars(run_module(source, shown, scratch, home=path.resolve()))
        if "get_model" not in names and "Model" not in names:
            raise InputError(f"{shown} must define get_model(), or else Model and get_init_inputs()")
        if "get_inputs" not in names:
            raise InputError(f"{shown} must define get_inputs(), which returns the example inputs")
        if "get_model" in names:
            model = names["get_model"]()
        else:
            given = names.get("get_init_inputs", list)()
            model = names["Model"](**given) if isinstance(given, Mapping) else names["Model"](*given)
        inputs = names["get_inputs"]()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{shown} failed: {describe(error, alone=False)}") from error
    is_model = isinstance(model, torch.nn.Module)
    return ModelFile(model.eval() if eval and is_model else model, inputs, names.get("run"))
