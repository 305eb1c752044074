"""A suite's speed-ups as KernelBench's fast_p curve, in SVG."""

import math
from collections.abc import Iterator
from html import escape

from fusewright.suite.totals import Suite, speedups_of

LEFT, RIGHT, TOP, BOTTOM = 56, 620, 40, 300
COLOURS = ("#0072b2", "#d55e00", "#222222", "#009e73", "#cc79a7")
LARGEST_POWER = 6


def fast_p(suite: Suite) -> str:
    """Plots, for each p, the share of all problems whose verified kernel is over p times as fast as a baseline."""
    has_kernel = [bool(entry.timing) for entry in suite.problems]
    curves = {
        name: sorted(speedup for speedup, counts in zip(speedups, has_kernel, strict=True) if counts)
        for name, speedups in speedups_of(suite.problems).items()
    }
    most = min(max(math.ceil(math.log2(max(max(curve) for curve in curves.values()))), 1), LARGEST_POWER)

    def x(speedup: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(max((math.log2(speedup) + 1) / (most + 1), 0), 1), 1)

    def y(share: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    def parts() -> Iterator[str]:
        title = f"fast_p: the share of {suite.total} problems with a verified kernel over p times as fast"
        yield f'<title>{title}</title><rect width="100%" height="100%" fill="white"/>'
        yield f'<text x="{LEFT}" y="22" font-weight="bold">{title}</text>'
        for p in (2.0**power for power in range(-1, most + 1)):
            yield f'<path d="M{x(p)} {TOP}V{BOTTOM}" stroke="{"#888" if p == 1 else "#ddd"}"/>'
            yield f'<text x="{x(p)}" y="{BOTTOM + 18}" text-anchor="middle">{p:g}x</text>'
        for share in (0, 0.25, 0.5, 0.75, 1):
            yield f'<path d="M{LEFT} {y(share)}H{RIGHT}" stroke="#ddd"/>'
            yield f'<text x="{LEFT - 8}" y="{y(share) + 4}" text-anchor="end">{share:.0%}</text>'
        for k, (name, curve) in enumerate(curves.items()):
            colour, drawn = COLOURS[k % len(COLOURS)], [speedup for speedup in curve if speedup <= 2**most]
            steps = "".join(f"H{x(s)}V{y((len(curve) - n) / suite.total)}" for n, s in enumerate(drawn, 1))
            start = f"M{LEFT} {y(len(curve) / suite.total)}"
            yield f'<path d="{start}{steps}H{RIGHT}" fill="none" stroke="{colour}" stroke-width="2"/>'
            label = f"against {escape(name)}: fast_1 is {suite.scores[name].fast_1:.0%}"
            yield f'<text x="{RIGHT - 8}" y="{TOP + 20 + 18 * k}" text-anchor="end" fill="{colour}">{label}</text>'

    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 330" font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts(), "</svg>", ""])
