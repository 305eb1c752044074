"""Runs a user's file as a module, and explains its failures in terms of the user's lines."""

import inspect
import itertools
import pickle
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from agent_runtime.contracts.problem import FRAMEWORK_LABELS, Problem
from agent_runtime.errors import InputError
from gpu_runner.problem.adapter import Adapter, as_tensor
from gpu_runner.problem.backward.step import GradientError, TrainingStep
from gpu_runner.problem.backward.upstream import request_for
from gpu_runner.problem.frameworks import FRAMEWORKS
from gpu_runner.problem.frameworks.base import Framework
from gpu_runner.problem.hints import LIST_FUNCTION
from gpu_runner.problem.imports.importing import imported_file, offer_files, where_we_looked, without_scratch_paths
from gpu_runner.problem.imports.naming import is_named
from gpu_runner.problem.source import IMPORTS_FOLDER, on_cpu, quoted_line, without_encoding_line

BUILD_SEED = 0
"""Both sides import and construct with this seed, so that state outside `state_dict` is drawn alike."""
_serials = itertools.count()
_shown: dict[str, tuple[str, str]] = {}
"""For each loaded file, the name that the user knows it by and its text."""


def seed_all(number: int, framework: str) -> None:
    torch.manual_seed(number)
    FRAMEWORKS.get(framework, FRAMEWORKS["numpy"]).seed(number)


def run_module(
    source: str, filename: str, folder: str, framework: str = "torch", home: Path | None = None
) -> types.ModuleType:
    """Runs the source as a module. `home` is where the file really is, if it may look for others beside it."""
    # A real file, because Triton and torch.compile read functions' source.
    name = f"user_module_{next(_serials)}"
    path = Path(folder, "user-code", f"{name}.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(without_encoding_line(source), encoding="utf-8")
    _shown[str(path)] = filename, source
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = str(home or path)
    sys.argv = [filename]
    seed_all(BUILD_SEED, framework)
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def is_user_file(path: str) -> bool:
    return path in _shown


def is_wrapper(path: str) -> bool:
    """Whether the file was written here for a `pkg.module:name`, so that its lines mean nothing to the user."""
    return path in _shown and is_named(_shown[path][0])


def located(message: str, frames: list[traceback.FrameSummary]) -> str:
    """Returns the message, with the innermost of the user's lines among `frames`."""
    for frame in reversed(frames):
        if known := _shown.get(frame.filename) or imported_file(frame.filename):
            filename, source = known
            if is_wrapper(frame.filename):
                return f"{filename}: {message}{quoted_line(source, frame.lineno)}"
            return f"{filename}, line {frame.lineno}: {message}{quoted_line(source, frame.lineno)}"
    return message


def describe(error: BaseException, alone: bool = True) -> str:
    """Explains an error in one line, with the user's line. `alone` says that the code ran in a confined child."""
    if isinstance(error, GradientError):
        return str(error)
    if (
        isinstance(error, SyntaxError)
        and error.filename
        and (error.filename in _shown or imported_file(error.filename))
    ):
        return located(f"syntax error: {error.msg}", [traceback.FrameSummary(error.filename, error.lineno, "")])
    lines = [line for line in str(error).strip().splitlines() if line.strip()]
    if all(hasattr(error, name) for name in ("error_message", "src", "node")):
        lines = [_tritons_cause(error)]
    errors = [line for line in lines[1:] if "error" in line.lower()]
    details = (errors[:1] or lines[1:3]) if lines and lines[0].endswith(":") else []
    text = " ".join(line.strip() for line in lines[:1] + details)
    text = without_scratch_paths(text)[:600]
    if alone and isinstance(error, ModuleNotFoundError):
        text += f" ({where_we_looked(error.name)})"
    elif alone and isinstance(error, FileNotFoundError) and IMPORTS_FOLDER in str(error.filename):
        text += " (only Python files come with a problem; give data a full path, and name it in FUSEWRIGHT_READABLE)"
    elif alone and isinstance(error, PermissionError) and error.filename:
        text += " (it is confined: it can write in tempfile.gettempdir(), and FUSEWRIGHT_READABLE lets it read more)"
    return located(f"{type(error).__name__}: {text}".rstrip(": "), traceback.extract_tb(error.__traceback__))


def _tritons_cause(error: Any) -> str:
    """Finds the reason in a Triton error, which starts with pages of source and may wrap another exception."""
    lines, number = str(error.src or "").split("\n"), getattr(error.node, "lineno", 0)
    place = f" in `{lines[number - 1].strip()}`" if 0 < number <= len(lines) else ""
    while error.__cause__:
        error = error.__cause__
    return " ".join(str(getattr(error, "error_message", None) or error).split())[:400] + place


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def unpacked(packed: torch.Tensor) -> list[Any]:
    return list(cloudpickle.loads(packed.cpu().numpy().tobytes()))


def construct(factory: Any, args: list[Any], device: str, problem: Problem) -> Any:
    seed_all(BUILD_SEED, problem.framework)
    with torch.device(device):
        model = factory(*args)
    if framework := FRAMEWORKS.get(problem.framework):
        framework.adopt(model, problem.eval)
        return Adapter(framework, model)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
    if device != "cpu":
        model.to(device)
    return model.eval() if problem.eval else model


def as_judged(model: Any, problem: Problem) -> Any:
    """Returns the model as the gates call it. Under `backward`, a call runs both passes."""
    return TrainingStep(model) if problem.backward else model


@dataclass
class Loaded:
    """A problem, ready to build models and draw inputs."""

    problem: Problem
    module: types.ModuleType
    device: str

    def init_args(self) -> list[Any]:
        seed_all(BUILD_SEED, self.problem.framework)
        with torch.device(self.device):
            given: Any = getattr(self.module, "get_init_inputs", list)()
        if given is None:
            return []
        return list(given) if isinstance(given, list | tuple) else [given]

    def packed_init_args(self) -> torch.Tensor:
        """Pickles the constructor's arguments, classes included, for the kernel's process. No other unpickles them."""
        registered = self.module.__name__ in sys.modules
        if registered:
            cloudpickle.register_pickle_by_value(self.module)
        try:
            return torch.frombuffer(bytearray(cloudpickle.dumps(self.init_args())), dtype=torch.uint8)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            raise InputError(
                f"{self.problem.filename}: get_init_inputs() gives what cannot be pickled: {error}"
            ) from None
        finally:
            if registered:
                cloudpickle.unregister_pickle_by_value(self.module)

    def model(self) -> Any:
        return construct(self.module.Model, self.init_args(), self.device, self.problem)

    def judged_model(self) -> Any:
        return as_judged(self.model(), self.problem)

    def judged_inputs(self, seed: int) -> list[Any]:
        """Draws the arguments of `judged_model()` and of a loaded kernel. Under `backward` they end in a `Request`."""
        if not self.problem.backward:
            return self.inputs(seed)
        if self.problem.framework in FRAMEWORKS:
            label = FRAMEWORK_LABELS[self.problem.framework]
            raise InputError(f"--backward needs a PyTorch problem, and {self.problem.filename} is written in {label}")
        request = request_for(self.judged_model(), self.inputs(seed), self.problem.filename)
        return [*self.inputs(seed), request]

    def parameter_names(self) -> list[str]:
        framework = FRAMEWORKS.get(self.problem.framework)
        method = getattr(self.module.Model, framework.method if framework else "forward")
        return list(inspect.signature(method).parameters)

    def inputs(self, seed: int) -> list[Any]:
        """Draws the inputs. Without `get_inputs()`, they are the largest listed case."""
        if not hasattr(self.module, "get_inputs"):
            return max(self.listed_inputs(seed), key=lambda case: sum(t.numel() for t in tensors_in(case)))
        seed_all(seed, self.problem.framework)
        with torch.device(self.device):
            return self._arguments(self.module.get_inputs(), "get_inputs", "a list of forward's arguments")

    def listed_inputs(self, seed: int) -> list[list[Any]]:
        if not hasattr(self.module, LIST_FUNCTION):
            return []
        seed_all(seed, self.problem.framework)
        with torch.device(self.device):
            given = getattr(self.module, LIST_FUNCTION)()
            cases = list(given) if isinstance(given, list | tuple | types.GeneratorType) else [None]
        wanted = "a list of cases, each a list of forward's arguments"
        return [self._arguments(case, LIST_FUNCTION, wanted) for case in cases or [None]]

    def _arguments(self, given: Any, maker: str, wanted: str) -> list[Any]:
        if framework := FRAMEWORKS.get(self.problem.framework):
            given = tree_map(lambda x: _argument_of(framework, x), given)
        if not isinstance(given, list | tuple | torch.Tensor):
            line = getattr(self.module, maker).__code__.co_firstlineno
            found = "" if maker == LIST_FUNCTION else f", not {type(given).__name__}"
            raise InputError(f"{self.problem.filename}, line {line}: {maker}() must return {wanted}{found}")
        arguments = [given] if isinstance(given, torch.Tensor) else list(given)
        return list(tree_map_only(torch.Tensor, lambda t: t.detach().to(self.device), arguments))


def _argument_of(framework: Framework, value: Any) -> Any:
    """Converts a framework's tensor to torch's, and a NumPy scalar to a Python number."""
    if isinstance(value, numpy.generic):
        return value.item()
    return value if (array := framework.unwrap(value)) is None else as_tensor(array)


def run_problem(problem: Problem, device: str, folder: str) -> types.ModuleType:
    offer_files(problem, device, folder)
    with torch.device(device):
        source = on_cpu(problem.source, problem.filename) if device == "cpu" else problem.source
        return run_module(source, problem.filename, folder, problem.framework)


def load_problem(problem: Problem, device: str, folder: str) -> Loaded:
    if problem.live:
        return Loaded(problem, _live_module(problem.live.path, problem.live.call), device)
    module = run_problem(problem, device, folder)
    if not hasattr(module, "Model"):
        classes = [name for name, c in vars(module).items() if inspect.isclass(c) and c.__module__ == module.__name__]
        found = f" (it defines {', '.join(classes)})" if classes else ""
        raise InputError(
            f"{problem.filename} has no class `Model`{found}; a problem needs `Model` and `get_inputs()`. "
            f"For a function or another class, give the command {problem.filename}:NAME"
        )
    if not callable(getattr(module, "get_inputs", getattr(module, LIST_FUNCTION, None))):
        raise InputError(f"{problem.filename} has no `get_inputs()`, which must return a list of forward's arguments")
    return Loaded(problem, module, device)


def load_kernel(source: str, filename: str, init_args: torch.Tensor, problem: Problem, device: str, folder: str) -> Any:
    return kernel_factory(source, filename, problem, device, folder)(init_args)


def kernel_factory(
    source: str, filename: str, problem: Problem, device: str, folder: str
) -> Callable[[torch.Tensor], Any]:
    offer_files(problem, device, folder, to_kernel=True)
    with torch.device(device):
        module = run_module(source, filename, folder, problem.framework)
    if not hasattr(module, "ModelNew"):
        raise AttributeError(f"{filename} defines no `ModelNew`")
    if problem.live:
        return lambda _: as_judged(adopt(module.ModelNew, load_problem(problem, device, folder).model()), problem)
    return lambda init_args: as_judged(construct(module.ModelNew, unpacked(init_args), device, problem), problem)


def adopt(mixin: type, module: torch.nn.Module, members: dict[str, Any] | None = None) -> torch.nn.Module:
    """Returns a shallow copy of `module` with the kernel's forward. The two share attributes, parameters and layers."""
    shallow = blank_instance(mixin, type(module), members or {})
    object.__setattr__(shallow, "__dict__", vars(module))
    return shallow


def blank_instance(mixin: type, base: type, members: dict[str, Any]) -> torch.nn.Module:
    shallow: torch.nn.Module = object.__new__(type(base.__name__, (mixin, base), members))
    return shallow


def _live_module(path: str, call: int) -> types.ModuleType:
    """Loads a live module from its pickle, which is safe because the Python API's trusted caller wrote it."""
    with open(path, "rb") as file:
        search_path, model, example = cloudpickle.load(file)
        others = file.read() if call else b""
    sys.path += [entry for entry in search_path if entry not in sys.path]
    module = types.ModuleType("live")
    vars(module).update(
        Model=lambda: cloudpickle.loads(model),
        get_inputs=lambda: cloudpickle.loads(others)[call - 1] if call else cloudpickle.loads(example),
    )
    return module
