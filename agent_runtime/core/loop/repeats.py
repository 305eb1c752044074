"""Shortens a graph's listing where a loop was unrolled, as a recurrent layer's is."""

import re
from collections.abc import Iterator, Sequence

LONGEST_STEP, FEWEST_STEPS, FEWEST_SAVED_LINES = 120, 5, 6
_NUMBERING = re.compile(r"(\w+\[[^\]]*\])|_?\d+")
"""Matches a number, and keeps a type such as `float32[8, 64]` whole, since steps must agree in their shapes."""
_SERIES = re.compile(r"\b(([A-Za-z_]\w*?)_\d+((?:: \w+\[[^\]]*\])?))((?:, \2_\d+\3){7,}), (\2_\d+\3)")
"""Matches a long list of values whose names differ only in their numbers."""


def folded(lines: Sequence[str]) -> Iterator[str]:
    """Keeps a loop's first two steps, which show what one passes to the next, and its last, which later lines use."""
    lines = [_SERIES.sub(lambda found: _shortened(*found.groups()), line) for line in lines]
    # Only operators fold. A line that declares an input or names a gradient is always needed.
    forms = [_NUMBERING.sub(r"\1", line) if " = " in line else k for k, line in enumerate(lines)]
    start = 0
    while start < len(lines):
        length, steps = _loop_at(forms, start)
        if steps < FEWEST_STEPS or (steps - 3) * length < FEWEST_SAVED_LINES:
            yield lines[start]
            start += 1
            continue
        end = start + steps * length
        yield from lines[start : start + 2 * length]
        step = "the last line" if length == 1 else f"the last {length} lines"
        yield f"# ... {steps - 3} more steps like {step}, with other names and numbers, and then:"
        yield from lines[end - length : end]
        start = end


def _shortened(first: str, stem: str, _: str, between: str, last: str) -> str:
    return f"{first}, ... {between.count(f', {stem}_')} more ..., {last}"


def _loop_at(forms: Sequence[object], start: int) -> tuple[int, int]:
    """Returns the length and the number of the steps in the loop that covers most lines from here."""
    best = (1, 1)
    for length in range(1, LONGEST_STEP + 1):
        end = start + length
        while end < len(forms) and forms[end] == forms[end - length]:
            end += 1
        steps = (end - start) // length
        if steps >= FEWEST_STEPS and steps * length > best[0] * best[1]:
            best = (length, steps)
    return best
