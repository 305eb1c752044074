"""Shows a wrong result around its first wrong element, beside the reference's values and the operands' own."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from agent_runtime.text import one_line
from gpu_runner.problem.fp8 import computable
from gpu_runner.problem.results import as_real, named_inputs
from gpu_runner.verify.reference.reference import Case
from gpu_runner.verify.tolerance import Expected, Ranking, place_named, wrong_elements

WINDOW, BEFORE = 8, 2
MOST_COLUMNS, MOST_ROWS = 3, 3
"""How many operands are shown beside the results, and how many rows of operands below them."""
ROW_VALUES, IN_A_LINE = 64, 8
"""How many values those rows may show between them."""
LONGEST_NAME = 40
Place = tuple[int, ...]
Index = tuple[int | slice, ...]


def excerpt_of(mismatch: str, results: Mapping[str, Tensor], case: Case, stress: bool, has_ties: bool) -> str:
    """Returns a few short lines about the element that `mismatch` names, or nothing if it names none.

    If the result `has_ties`, other elements may differ from the case's and still be right, so only that one is marked.
    """
    for expected in case["expected"]:
        if (place := place_named(mismatch, expected["name"])) is not None:
            actual = as_real(results[expected["name"]])
            wrong = None if has_ties else wrong_elements(actual, expected, stress)
            inputs, state = _dense(named_inputs(case["inputs"])), _dense(case["state"])
            lines = _table(actual, expected, inputs | state, place, wrong)
            lines += _extent(wrong) if wrong is not None and "excused" not in expected else []
            return "\n".join([*lines, *_source_rows(inputs, expected["ranking"], actual, place)])
    return ""


def _dense(operands: Mapping[str, object]) -> dict[str, Tensor]:
    return {
        _clipped(name): as_real(value)
        for name, value in operands.items()
        if isinstance(value, Tensor) and value.layout is torch.strided and value.numel()
    }


def _clipped(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= LONGEST_NAME else f"...{name[3 - LONGEST_NAME :]}"


def _table(
    actual: Tensor, expected: Expected, operands: dict[str, Tensor], place: Place, wrong: Tensor | None
) -> list[str]:
    """Gives a line to each element of the window, with a column for each operand that broadcasts to the result."""
    columns = {"kernel": actual, "reference": expected["exact"]}
    if ranking := expected["ranking"]:
        columns["kernel's score"] = _scores(actual, ranking)
        columns["reference's score"] = _scores(expected["exact"], ranking)
    aligned = [name for name, tensor in operands.items() if tensor.dim() and _broadcasts(tensor, actual)]
    columns |= {name: operands[name].expand(actual.shape) for name in aligned[:MOST_COLUMNS]}
    cells = [[_clipped(expected["name"]), *columns, ""]]
    for at in _window(actual.shape, place):
        values = [_number(column[at]) for column in columns.values()]
        if "excused" in expected and expected["excused"][at]:
            values[0] = "not judged"  # Of a timed call, only a sample is the kernel's own.
        mark = "first wrong" if at == place else "wrong" if wrong is not None and wrong[at] else ""
        cells.append([_printed(at), *values, mark])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([at.ljust(widths[0]), *map(str.rjust, values, widths[1:]), mark]).rstrip()
        for at, *values, mark in cells
    ]


def _scores(indices: Tensor, ranking: Ranking) -> Tensor:
    """Returns the score that each index points to, and NaN for one that is out of range."""
    scores, dim = ranking["scores"]["exact"], ranking["dim"]
    given = indices.to(scores.device).reshape(ranking["shape"]).movedim(dim, -1).long()
    chosen = given.clamp(0, scores.shape[-1] - 1)
    found = scores.gather(-1, chosen).double().masked_fill(given != chosen, torch.nan)
    return found.movedim(-1, dim).reshape(indices.shape)


def _broadcasts(operand: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.dim() <= result.dim() and all(own in (1, theirs) for own, theirs in sizes)


def _window(shape: torch.Size, place: Place) -> list[Place]:
    """Returns the element's neighbours along the last axis that has any."""
    axis = next((k for k in reversed(range(len(shape))) if shape[k] > 1), None)
    if axis is None:
        return [place]
    start = max(min(place[axis] - BEFORE, shape[axis] - WINDOW), 0)
    return [(*place[:axis], k, *place[axis + 1 :]) for k in range(start, min(start + WINDOW, shape[axis]))]


def _extent(wrong: Tensor) -> list[str]:
    """Says where the wrong elements lie, if they keep to a part of the result, as those of a bad tail do."""
    spans = []
    for axis, size in enumerate(wrong.shape):
        found = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
        start, stop = int(found[0]), int(found[-1]) + 1
        spans.append(slice(None) if stop - start == size else slice(start, stop))
    if all(span == slice(None) for span in spans):
        return []
    return [f"All the wrong elements are in {_printed(spans)}, of the shape {list(wrong.shape)}."]


def _rows(operand: Tensor, result: Tensor, place: Place) -> Iterator[Index]:
    """Yields each row of an input that the shapes put in line with the element. A square may have two."""
    own, theirs, whole = tuple(operand.shape), tuple(result.shape), slice(None)
    if own and own == theirs:
        if own[-1] > WINDOW:  # A shorter row is all in the table.
            yield (*place[:-1], whole)
        return
    if _broadcasts(operand, result):
        return
    if own == theirs[:-1]:  # It has a value for each row, as labels do.
        yield place[:-1]
    for axis in reversed(range(len(own))):
        others = own[:axis] + own[axis + 1 :]
        if others == theirs:  # The result has lost this axis.
            yield (*place[:axis], whole, *place[axis:])
        elif len(own) == len(theirs) and others == theirs[:axis] + theirs[axis + 1 :]:  # Or it has another length.
            yield (*place[:axis], whole, *place[axis + 1 :])


def _source_rows(inputs: dict[str, Tensor], ranking: Ranking | None, result: Tensor, place: Place) -> Iterator[str]:
    """Prints short rows whole. Of a long one it gives a summary, and the start unless the table has a part of it."""
    rows = [
        (f"{name}{_printed(index)}", computable(tensor[index]), tensor.shape == result.shape)
        for name, tensor in inputs.items()
        for index in _rows(tensor, result, place)
    ]
    if ranking:
        scores = _ranked_row(ranking, result.shape, place).cpu()
        if not any(row.shape == scores.shape and row.cpu().double().equal(scores.double()) for _, row, _ in rows):
            rows.insert(0, ("The row of scores that it chose from", scores, False))
    room = ROW_VALUES
    for title, row, is_in_table in rows[:MOST_ROWS]:
        if not row.dim():
            yield f"{title} is {_number(row)}."
        elif len(row) <= max(room, IN_A_LINE):
            room -= len(row)
            yield from (f"{title} is:", *_wrapped(row))
        else:
            yield f"{title} has {len(row):,} values: {_summary(row.double())}."
            yield from () if is_in_table else (f"{_wrapped(row[:IN_A_LINE])[0]} ...",)


def _ranked_row(ranking: Ranking, shape: torch.Size, place: Place) -> Tensor:
    """Returns the scores from which the index at this place was chosen."""
    flat = sum(k * math.prod(shape[axis + 1 :]) for axis, k in enumerate(place))
    at = [int(k) for k in torch.unravel_index(torch.tensor(flat), ranking["shape"])]
    del at[ranking["dim"]]
    return ranking["scores"]["exact"][tuple(at)]


def _summary(row: Tensor) -> str:
    parts = []
    if (finite := row.isfinite()).any():
        least, most = int(row.where(finite, torch.inf).argmin()), int(row.where(finite, -torch.inf).argmax())
        spread = f"least {_number(row[least])} at {least}, greatest {_number(row[most])} at {most}"
        parts.append(f"each finite one is {_number(row[least])}" if row[least] == row[most] else spread)
    for kind, marks in (("NaN", row.isnan()), ("-inf", row.isneginf()), ("inf", row.isposinf())):
        if count := int(marks.count_nonzero()):
            parts.append(f"{count:,} {kind} from {int(marks.nonzero()[0])} on")
    return ", ".join(parts)


def _wrapped(row: Tensor) -> list[str]:
    return ["  " + " ".join(map(_number, part)) for part in row.split(IN_A_LINE)]


def _number(element: Tensor) -> str:
    value = computable(element).item()
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _printed(index: Sequence[int | slice]) -> str:
    def one(part: int | slice) -> str:
        if isinstance(part, int):
            return str(part)
        return ":" if part.stop is None else f"{part.start}:{part.stop}"

    return f"[{', '.join(map(one, index))}]" if index else ""
