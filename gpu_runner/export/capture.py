"""Exports a module with dynamic leading dimensions where that is provably safe, and with fixed ones otherwise."""

import contextlib
import copy
import inspect
import itertools
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from agent_runtime.contracts.graph import Graph
from agent_runtime.errors import NoKernelError
from gpu_runner.child.cases import copied, resized
from gpu_runner.child.loading import describe, tensors_in
from gpu_runner.export.assumptions import argument_paths, literal, scalar_assumptions, signature_of
from gpu_runner.export.decompositions import decompositions
from gpu_runner.export.encode import Encoder, NeedsFixedShapesError
from gpu_runner.export.settings import settings_read


def capture(
    model: torch.nn.Module,
    inputs: list[Any],
    device: str,
    init_args: Sequence[Any] | None = None,
    module_globals: Mapping[str, Any] | None = None,
) -> Graph:
    """`model` is left as it was. Without `init_args`, the kernel will not check its constructor's arguments."""
    parameters = signature_of(model.forward, len(inputs))
    paths = argument_paths(inputs, parameters)
    with torch.no_grad(), quiet(), without_own_hooks(model):
        with _state_restored(model):
            settings = settings_read(model, tree_map_only(Tensor, copied, inputs), module_globals or {})
        try:
            encoded = _dynamic(model, inputs, paths, module_globals or {})
        except Exception:  # noqa: BLE001  Export has no one error type; fixed shapes get their own try and report.
            encoded = None
        try:
            encoded = (
                encoded or Encoder(_export(model, inputs, dynamic=False), inputs, paths, module_globals or {}).fields()
            )
        except NoKernelError:
            raise
        except Exception as error:  # noqa: BLE001
            raise NoKernelError(f"torch.export cannot capture forward as one graph: {describe(error)}") from None
    return Graph(
        device=device,
        parameters=parameters,
        assumptions=(*scalar_assumptions(inputs, parameters), *settings),
        init_args=None if init_args is None else bound_arguments(model, init_args),
        **encoded,
    )


def bound_arguments(model: Any, init_args: Sequence[Any]) -> str | None:
    given = inspect.signature(model.__init__).bind(*init_args)
    given.apply_defaults()
    # Tensors and objects are left out: what forward reads of them is checked on every call.
    plain = {name: text for name, value in given.arguments.items() if (text := literal(value))}
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in plain.items()) + "}" if plain else None


@contextlib.contextmanager
def without_own_hooks(model: torch.nn.Module) -> Iterator[None]:
    """They run around whichever forward the model has, so they must not be inside it as well."""
    hooks = {name: vars(model)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    vars(model).update({name: type(kept)() for name, kept in hooks.items()})
    try:
        yield
    finally:
        vars(model).update(hooks)


def _export(model: torch.nn.Module, inputs: list[Any], dynamic: bool) -> ExportedProgram:
    # Export takes a size of 1 for a constant, so a batch of one is traced as a batch of two.
    first = next((t for t in tensors_in(inputs) if t.dim()), None)
    grow = dynamic and first is not None and len(first) == 1 and first.dim() > 1
    # Copies, since export would also take one tensor passed twice for one input.
    example = tuple(
        tree_map_only(Tensor, lambda t: resized(t, 2) if grow and t.dim() and len(t) == 1 else copied(t), inputs)
    )
    shapes: Any = ShapesCollection()
    for tensor in tensors_in(example):
        if dynamic and tensor.dim():
            shapes[tensor] = {0: Dim.AUTO}
    # cuDNN's and oneDNN's fused forms hide the arithmetic.
    with _state_restored(model), torch.backends.cudnn.flags(enabled=False):
        program = torch.export.export(model, example, dynamic_shapes=shapes if dynamic else None)
        return cast(ExportedProgram, program.run_decompositions(decompositions()))


def _dynamic(model: torch.nn.Module, inputs: list[Any], paths: list[str], names: Mapping[str, Any]) -> dict[str, Any]:
    program = _export(model, inputs, dynamic=True)
    encoder = Encoder(program, inputs, paths, names)
    fields = encoder.fields()
    # Export assumed, without saying so, that no dynamic size is 1. Try each way that could be false.
    open_at_two = [s.name for s in fields["symbols"] if s.least == 2]
    trials = [ones for n in range(len(open_at_two)) for ones in itertools.combinations(open_at_two, n + 1)]
    if len(open_at_two) <= 3 and all(
        _agrees(model, program, encoder.resized_inputs(dict.fromkeys(ones, 1))) for ones in trials
    ):
        fields["symbols"] = tuple(s.model_copy(update={"least": 1}) if s.least == 2 else s for s in fields["symbols"])
    if any(s.example < s.least for s in fields["symbols"]):
        raise NeedsFixedShapesError("the problem's own batch size is a special case")
    return fields


def _agrees(model: torch.nn.Module, program: ExportedProgram, inputs: list[Any]) -> bool:
    """Whether the graph and the module give the same results on these inputs."""
    known = {**program.state_dict, **program.constants}
    given = iter(tree_leaves(tree_map_only(Tensor, copied, inputs)))
    signature = program.graph_signature
    flat = [
        next(given) if s.kind == InputKind.USER_INPUT else known[str(s.target)].clone() for s in signature.input_specs
    ]
    try:
        with _state_restored(model):
            wanted = tensors_in(model(*tree_map_only(Tensor, copied, inputs)))
        results = zip(signature.output_specs, torch.fx.Interpreter(program.graph_module).run(*flat), strict=True)
        got = tensors_in([value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT])
        for a, b in zip(got, wanted, strict=True):
            scale = float(b.double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
            slack = 0 if not b.is_floating_point() else 1e-4 if b.element_size() > 2 else 2e-2
            torch.testing.assert_close(a, b, rtol=slack, atol=slack * scale, equal_nan=True)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return True


@contextlib.contextmanager
def _state_restored(model: torch.nn.Module) -> Iterator[None]:
    """A forward pass in training mode moves running statistics."""
    saved = [(buffer, copy.deepcopy(buffer)) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            if not torch.equal(buffer, value):
                buffer.copy_(value)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
