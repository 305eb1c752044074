"""Reads which sizes the caller lets vary: from `dynamic_shapes`, from Dynamo's marks, and from the examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import Dim, ShapesCollection

from agent_runtime.errors import InputError
from gpu_runner.compiler.frontend.guards.assumptions import parts_of
from gpu_runner.compiler.frontend.guards.binding import local_name

Arguments = Mapping[str, Any]
"""A call's values, by the names of their parameters."""


class Place(NamedTuple):
    """An axis of a tensor argument, or an integer argument."""

    path: str
    axis: int | None = None

    def __str__(self) -> str:
        return self.path if self.axis is None else f"{self.path}.shape[{self.axis}]"


class Mark(NamedTuple):
    """Says that the number at a place varies. It is `slope * size + start`, for a size from `least` to `most`."""

    is_required: bool
    """Whether it is an error if the number cannot vary."""
    name: str | None = None
    least: int = 0
    most: int | None = None
    slope: int = 1
    start: int = 0


Marks = dict[Place, Mark | None]
"""None marks a place as static."""


def numbers_in(arguments: Arguments) -> dict[Place, int]:
    found: dict[Place, int] = {}
    for path, value in parts_of(arguments):
        if isinstance(value, Tensor):
            found |= {Place(path, axis): size for axis, size in enumerate(value.shape)}
        elif type(value) is int:
            found[Place(path)] = value
    return found


def marks_of(calls: Sequence[Arguments], parameters: Sequence[str], dynamic_shapes: Any) -> Marks:
    """A mark holds for its parameter in every call. As in torch.export, what `dynamic_shapes` leaves out is static."""
    numbers = [numbers_in(call) for call in calls]
    every = dict.fromkeys(place for each in numbers for place in each)
    on_tensors = {place: mark for call in calls for place, mark in _on_tensors(call)}
    if dynamic_shapes is not None:
        return every | on_tensors | dict(_specified(calls, parameters, dynamic_shapes))
    values = {place: {each[place] for each in numbers if place in each} for place in every}
    differing: Marks = {place: Mark(False) for place, seen in values.items() if len(seen) > 1 and min(seen) >= 0}
    return differing | on_tensors


def _on_tensors(call: Arguments) -> Iterator[tuple[Place, Mark | None]]:
    """Yields what `maybe_mark_dynamic`, `mark_dynamic`, `mark_unbacked` and `mark_static` have left on the tensors."""
    for path, tensor in parts_of(call):
        if not isinstance(tensor, Tensor):
            continue
        own = vars(tensor)
        found: dict[int, Mark | None] = dict.fromkeys(own.get("_dynamo_weak_dynamic_indices", ()), Mark(False))
        found |= dict.fromkeys(own.get("_dynamo_unbacked_indices", ()), Mark(True))
        found |= {r.dim: Mark(True, None, r.min or 0, r.max) for r in own.get("_dynamo_dynamic_range", ())}
        found |= dict.fromkeys(own.get("_dynamo_static_indices", ()))
        yield from ((_axis_of(path, tensor, axis), mark) for axis, mark in found.items())


def _specified(
    calls: Sequence[Arguments], parameters: Sequence[str], given: Any
) -> Iterator[tuple[Place, Mark | None]]:
    if isinstance(given, ShapesCollection):
        for path, value in (part for call in calls for part in parts_of(call)):
            yield from _within(path, value, given[value]) if isinstance(value, Tensor) else ()
        return
    passed = [name for name in parameters if any(name in call for call in calls)]
    if isinstance(given, list | tuple):
        if len(given) != len(passed):
            raise InputError(f"dynamic_shapes has {len(given)} entries, and the examples give {', '.join(passed)}")
        given = dict(zip(passed, given, strict=True))
    if not isinstance(given, Mapping):
        raise InputError(f"dynamic_shapes must be a dict, a tuple or a ShapesCollection, not {type(given).__name__}")
    for key, entry in given.items():
        name = local_name(str(key))
        # An argument that `**kwargs` collects goes by its own name.
        values = [(name, call[name]) for call in calls if name in call] or [
            (path, value) for call in calls for path, value in parts_of(call) if path == f"{parameters[-1]}[{key!r}]"
        ]
        if not values and (entry is not None or name not in parameters):
            raise InputError(f"dynamic_shapes names `{key}`, and the examples give only {', '.join(passed)}")
        for path, value in values:
            yield from _within(path, value, entry)


def _within(path: str, value: Any, entry: Any) -> Iterator[tuple[Place, Mark | None]]:
    """Yields the marks of one argument, whose entry mirrors any lists and dictionaries in it."""
    if entry is None or value is None:
        return
    if type(value) is int and not isinstance(entry, Mapping | list | tuple):
        yield Place(path), _mark(Place(path), value, entry)
        return
    if not isinstance(value, Tensor | Mapping | list | tuple):
        raise InputError(
            f"dynamic_shapes marks `{path}`, which is {value!r:.40}. An integer takes one mark, such as Dim.DYNAMIC, "
            "and any other value that varies must be a tensor"
        )
    if not isinstance(entry, Mapping | list | tuple):
        raise InputError(f"dynamic_shapes needs a mark for each axis of `{path}` that varies, as in {{0: Dim('n')}}")
    for key, part in entry.items() if isinstance(entry, Mapping) else enumerate(entry):
        if isinstance(value, Tensor):
            yield (place := _axis_of(path, value, key)), _mark(place, value.shape[key], part)
        elif key in (value if isinstance(value, Mapping) else range(len(value))):
            yield from _within(f"{path}[{key!r}]", value[key], part)
        else:
            raise InputError(f"dynamic_shapes marks `{path}[{key!r}]`, which the example does not have")


def _axis_of(path: str, tensor: Tensor, axis: Any) -> Place:
    if type(axis) is not int or not -tensor.dim() <= axis < tensor.dim():
        raise InputError(f"axis {axis!r} of `{path}` is marked, and its shape is {list(tensor.shape)}")
    return Place(path, axis % tensor.dim())


def _mark(place: Place, number: int, given: Any) -> Mark | None:
    if type(given) is int and given != number:
        raise InputError(f"dynamic_shapes fixes {place} at {given}, and an example has {number}")
    if given is None or type(given) is int:
        return None
    if isinstance(given, type(Dim.AUTO)):
        kind = given.type.name
        return None if kind == "STATIC" else Mark(kind == "DYNAMIC", None, given.min or 0, given.max)
    if not isinstance(given, Dim):
        raise InputError(f"dynamic_shapes marks {place} with {given!r:.40}, which is no torch.export.Dim")
    root = getattr(given, "root", given)
    line: Callable[[int], int] = getattr(given, "fn", lambda size: size)
    most = root.max if isinstance(root.max, int) else None
    return Mark(True, root.__name__, root.min, most, line(1) - line(0), line(0))
