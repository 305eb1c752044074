"""Adds gradients to an export: says which inputs need them, and what else a kernel that trains must guard."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from agent_runtime.contracts.graph import Input
from agent_runtime.errors import NoKernelError
from gpu_runner.compiler.frontend.encode import Encoder
from gpu_runner.compiler.frontend.guards.printer import Guards
from gpu_runner.compiler.frontend.joint.tracing import Halves, Primal, trace_halves
from gpu_runner.compiler.frontend.sizes.lifting import called_with, held_by
from gpu_runner.compiler.frontend.sizes.moving import Instance
from gpu_runner.problem.loading import tensors_in
from gpu_runner.problem.memory import memory_of


def needing_gradients(inputs: list[Any]) -> list[Any]:
    """Copies the arguments, and has the floats require gradients. They are no leaves, so `forward` may update them."""

    def copy(tensor: Tensor) -> Tensor:
        memory = memory_of(tensor).requires_grad_(tensor.is_floating_point()).clone()
        return memory.as_strided(tensor.shape, tensor.stride())

    return list(tree_map_only(Tensor, copy, inputs))


class Differentiation:
    """An export's inputs as the tensors that they are in the module, where tied weights are one."""

    def __init__(self, own: Instance, settings: Guards, inputs: Sequence[Input]) -> None:
        self._own, self._settings, scope = own, settings, own.scope()
        held = {id(each.tensor): each.paths for each in held_by(own.model, settings.tensors)}
        self.inputs: list[Input] = []
        """The inputs, marked. Literals are left out, since each half has its own."""
        self._paths: dict[str, list[str]] = {}
        """Everywhere that each distinct tensor is kept, by the name of the first input that it is."""
        self._firsts: dict[str, Input] = {}
        by_tensor: dict[int, Input] = {}
        for given in (given for given in inputs if not given.access.startswith("torch.tensor(")):
            tensor, name = eval(given.access, scope), given.value.name
            self._firsts[name] = given if given.is_argument else by_tensor.setdefault(id(tensor), given)
            if self._firsts[name] is given:
                self._paths[name] = [] if given.is_argument else held.get(id(tensor), [given.access])
            wanted = tensor.is_floating_point() if given.is_argument else tensor.requires_grad
            self.inputs.append(given.model_copy(update={"requires_grad": wanted}))

    def trace(self, encoder: Encoder, fields: dict[str, Any]) -> tuple[Halves, list[str]]:
        """Returns the halves, and the names of their primals."""
        updated = {self._firsts[name].value.name for name in fields["updates"]}
        primals = [
            Primal(name, encoder.fakes[name], given.requires_grad, name in updated)
            for given in self.inputs
            if (name := given.value.name) in self._paths
        ]
        primals += [Primal(path, fake, False, False) for path, fake in encoder.numbers.items()]

        def call(given: list[Tensor]) -> list[Tensor]:
            named = {primal.name: tensor for primal, tensor in zip(primals, given, strict=True)}
            arguments = (named[each.value.name] for each in self.inputs if each.is_argument)
            inputs = tree_map_only(Tensor, lambda _: next(arguments), self._own.inputs)
            tensors = [(path, named[name]) for name, paths in self._paths.items() for path in paths]
            numbers = [(path, named[path].shape[0] - encoder.shift) for path in encoder.numbers]
            outputs = tensors_in(called_with(self._own._replace(inputs=inputs), tensors, numbers))
            if len(outputs) != len(fields["outputs"]):
                raise NoKernelError("forward returns other tensors when gradients are on than when they are off")
            return outputs

        aliases = {
            k: alias.model_copy(update={"base": self._firsts[alias.base].value.name})
            if isinstance(alias.base, str)
            else alias
            for k, alias in fields["aliases"].items()
        }
        with _attributes_restored(self._own.model):
            return trace_halves(call, primals, aliases), [primal.name for primal in primals]

    def conditions(self) -> Iterator[str]:
        """Guards what a backward pass depends on, beyond what a forward pass does."""
        for given in self.inputs:
            if (first := self._firsts[given.value.name]).access != given.access:
                yield f"{given.access} is {first.access}"
            if self._settings.reads_attribute("requires_grad"):
                yield f"{given.access}.requires_grad is {given.requires_grad}"
        for name, layer in self._own.model.named_modules():
            if name and (layer._backward_hooks or layer._backward_pre_hooks):
                raise NoKernelError(f"self.{name} has a backward hook, which a kernel would not run; remove it")
        yield from has_no_backward_hooks(self._own.model)


@contextlib.contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """Weight norm, pruning and recurrent layers keep what they derive from their weights, which here would be fake."""
    tables = [(vars(layer), dict(vars(layer))) for layer in model.modules()]
    try:
        yield
    finally:
        for table, before in tables:
            table.clear()
            table.update(before)


def has_no_backward_hooks(model: nn.Module) -> Iterator[str]:
    """Guards the layers. The model's own hooks run around the kernel."""
    names = [name.split(".") for name, _ in model.named_modules() if name]
    if layers := ["self" + "".join(f"._modules[{part!r}]" for part in parts) for parts in names]:
        yield f"_has_no_backward_hooks({', '.join(layers)})"
