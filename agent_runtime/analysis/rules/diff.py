"""Compares two runs kernel by kernel. A verdict needs a change that the noise cannot account for."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from agent_runtime.analysis.contracts import Case, Comparison, Direction, Finding, KernelDiff, Lack
from agent_runtime.analysis.digest import Digest, Kernel
from agent_runtime.analysis.knowledge import threshold
from agent_runtime.analysis.rules.pairing import (
    SAME_COUNT,
    UNDISTURBED,
    WAITS,
    Drift,
    Pair,
    drift_of,
    pairs_of,
    scale_of,
    waits_of,
)
from agent_runtime.analysis.rules.wording import label_of, percent
from agent_runtime.errors import InputError
from agent_runtime.units import counted

MOST_LISTED, STANDARD_ERRORS = 40, 3
QUARTILES = (0.25, 0.5, 0.75)


def baseline_of(case: Case) -> Digest:
    if not case.baseline:
        raise InputError("a comparison needs a `baseline`: the files of the earlier run")
    return case.baseline


def compare_kernels(case: Case) -> Comparison:
    """Judges each kernel as improved, regressed or neutral, and the run by their balance."""
    before, after = baseline_of(case), case.run
    if not (before.kernels_us and after.kernels_us):
        side = "the later run" if before.kernels_us else "the baseline"
        lack = Lack(topic="diff", what=f"kernels' times in {side}")
        return Comparison(verdict="undecided", summary=f"Undecided: {side} holds no kernel's time.", missing=(lack,))
    scale, note = scale_of(before, after)
    pairs = pairs_of(before, after, scale)
    judge = _Judge(before, after, pairs)
    rows = [row for pair in pairs if (row := judge.row(pair))]
    waits = waits_of(before, after, scale)
    rows += [row] if waits and (row := judge.waits_row(waits, rows)) else []
    rows.sort(key=lambda row: (row.verdict == "neutral", -abs(row.after_us - row.before_us)))
    if not {kernel.name for kernel in before.kernels} & {kernel.name for kernel in after.kernels}:
        note = f"The runs have no kernel's name in common. {note}".strip()
    change = judge.totals_us[1] / judge.totals_us[0] - 1 if judge.totals_us[0] else None
    verdict, drifted = _balance(rows), list(_drifted(judge.drift))
    summary = _summary(verdict, rows, change)
    summary += _too_noisy(pairs) if judge.is_shared and verdict == "neutral" and not judge.drift.is_in_step else ""
    if judge.has_drifted:
        summary += " The machine ran at another speed, which was allowed for."
    return Comparison(
        verdict=verdict,
        summary=summary,
        change=change,
        kernels=tuple(rows[:MOST_LISTED]),
        findings=tuple(drifted),
        notes=(note,) if note else (),
    )


class _Judge:
    def __init__(self, before: Digest, after: Digest, pairs: Sequence[Pair]) -> None:
        self.pairs, self.least = pairs, 1 + threshold("least_change")
        self.has_intervals = not (before.timeline or after.timeline) and bool(before.judged and after.judged)
        self.is_shared = "cpu" in (before.device.vendor, after.device.vendor) and not self.has_intervals
        self.usual = UNDISTURBED[-1] if self.is_shared else 0.5
        self.totals_us = [sum(pair.totals_us(self.usual)[side] for pair in pairs) for side in (0, 1)]
        self.whole_us = before.whole_us
        self.drift = drift_of(pairs) if self.is_shared else Drift()
        self.has_drifted = not self.drift.is_in_step and _has_moved(self.drift)

    def row(self, pair: Pair) -> KernelDiff | None:
        """Judges one pair, or returns None if it is too small to matter."""
        totals = [
            kernel.total_us * scale if kernel else 0 for kernel, scale in ((pair.before, 1), (pair.after, pair.scale))
        ]
        if max(totals) < threshold("least_share") * self.totals_us[0]:
            return None
        if not (pair.before and pair.after):
            is_felt = max(pair.totals_us(self.usual)) >= threshold("least_share") * self.totals_us[0]
            verdict: Direction = "neutral" if not is_felt else "regressed" if pair.after else "improved"
            return _row(pair, pair.totals_us(self.usual), verdict, "new" if pair.after else "gone")
        if self.has_intervals:
            return _row(pair, pair.totals_us(0.5), self._by_intervals(pair, pair.before, pair.after), _work(pair))
        if self.is_shared:
            return _row(pair, pair.totals_us(self.usual), self._on_a_cpu(pair), _work(pair))
        if (verdict := self._direction([pair.ratio(q) for q in QUARTILES], self.least)) == "neutral":
            return self._by_means(pair, pair.before, pair.after)
        return _row(pair, pair.totals_us(0.5), verdict, _work(pair))

    def waits_row(self, waits: Pair, rows: Sequence[KernelDiff]) -> KernelDiff | None:
        """Judges the gaps between kernels, if they matter. The host causes them, even beside a GPU."""
        before_us, after_us = waits.totals_us(self.usual)
        if abs(after_us - before_us) < threshold("least_wait_share") * self.whole_us:
            return None
        verdict = (
            self._on_a_cpu(waits) if self.is_shared else self._direction(list(map(waits.ratio, QUARTILES)), self.least)
        )
        # A GPU that waits for its host waits less when a kernel takes longer, and that is no gain.
        is_an_echo = not self.is_shared and any(row.verdict not in ("neutral", verdict) for row in rows)
        return None if is_an_echo else _row(waits, (before_us, after_us), verdict, _work(waits))

    @staticmethod
    def _direction(ratios: Sequence[float], up: float, down: float | None = None) -> Direction:
        return "regressed" if min(ratios) > up else "improved" if max(ratios) < 1 / (down or up) else "neutral"

    def _by_intervals(self, pair: Pair, before: Kernel, after: Kernel) -> Direction:
        """A receipt gives a confidence interval, whose ends are the outer quantiles."""
        assert before.times and after.times
        is_apart = after.times.at(0) > before.times.at(1) or after.times.at(1) < before.times.at(0)
        return self._direction([pair.ratio(0.5)], self.least) if is_apart else "neutral"

    def _by_means(self, pair: Pair, before: Kernel, after: Kernel) -> KernelDiff:
        """Compares the means, since quartiles miss a change in only some of the calls."""
        (earlier, earlier_error), (later, later_error) = _mean_us(before), _mean_us(after)
        totals = (earlier * before.calls, later * after.calls * pair.scale)
        is_sure = abs(later - earlier) > STANDARD_ERRORS * math.hypot(earlier_error, later_error)
        verdict = self._direction([totals[1] / totals[0]], self.least) if is_sure and totals[0] else "neutral"
        if verdict == "neutral":
            return _row(pair, pair.totals_us(0.5), verdict, _work(pair))
        return _row(pair, totals, verdict, _work(pair) or "in only some of its calls")

    def _on_a_cpu(self, pair: Pair) -> Direction:
        """Judges a CPU's operator. If its work has changed, the time need only agree; otherwise it must stand out."""
        drift, ratios = drift_of(self.pairs, but=pair), [pair.ratio(q) for q in UNDISTURBED]
        work, views = pair.calls_ratio * pair.size_ratio, [*ratios, *(ratio / drift.factor for ratio in ratios)]
        noise = _noise(pair)
        if work > self.least and max(views) * noise > math.sqrt(self.least):
            return "regressed"
        if work < 1 / self.least and min(views) / noise < 1 / math.sqrt(self.least):
            return "improved"
        if drift.is_in_step:
            return self._direction(ratios, self.least)
        repeats = min(kernel.times.repeats if kernel and kernel.times else 1 for kernel in (pair.before, pair.after))
        margin = max(self.least + threshold("scatter_margin") * (drift.scatter or 0), noise)
        margin = max(margin, 1 + threshold("few_calls_change")) if repeats < threshold("few_calls") else margin
        return self._direction(ratios, margin * max(drift.factor, 1), margin / min(drift.factor, 1))


def _noise(pair: Pair) -> float:
    """Without shapes, time is the only sign of more work, so less of it is put down to the machine."""
    has_shapes = pair.either.shapes or pair.either.name == WAITS
    return float(pair.unsteadiness ** (threshold("unsteady_margin") if has_shapes else 1))


def _too_noisy(pairs: Sequence[Pair]) -> str:
    longest = max((p for p in pairs if p.before and p.after), key=lambda p: p.either.total_us, default=None)
    if not longest or (hidden := _noise(longest) - 1) < 2 * threshold("least_change"):
        return ""
    return f" The times are unsteady, and would hide {hidden:.0%} in {label_of(longest.either.name)}: record again."


def _mean_us(kernel: Kernel) -> tuple[float, float]:
    """Returns the mean without the slowest and the fastest call, and its standard error."""
    if not kernel.times or len(inner := kernel.times.quantiles_us[1:-1]) < 2:
        return kernel.typical_us, math.inf
    return statistics.fmean(inner), statistics.stdev(inner) / math.sqrt(kernel.times.repeats or 1)


def _work(pair: Pair) -> str:
    """Returns what has changed other than its time."""
    assert pair.before and pair.after
    told = [f"was {label_of(pair.before.name)}"] if pair.before.name != pair.after.name else []
    if not math.isclose(pair.calls_ratio, 1, rel_tol=SAME_COUNT):
        told.append(f"{pair.after.calls * pair.scale:,.0f} calls, from {pair.before.calls:,}")
    if not math.isclose(pair.size_ratio, 1, rel_tol=SAME_COUNT):
        told.append(f"{pair.size_ratio - 1:+.0%} work a call")
    elif pair.before.shapes and pair.after.shapes and pair.before.shapes != pair.after.shapes:
        told.append(f"was {pair.before.shapes}")
    return "; ".join(told)


def _row(pair: Pair, totals_us: tuple[float, float], verdict: Direction, reason: str) -> KernelDiff:
    kernel, (before_us, after_us) = pair.either, totals_us
    return KernelDiff(
        name=kernel.name,
        label=kernel.name if kernel.name == WAITS else label_of(kernel.name),
        shapes=kernel.shapes,
        verdict=verdict,
        before_us=before_us,
        after_us=after_us,
        change=after_us / before_us - 1 if before_us and pair.after else None,
        reason=reason,
    )


def _balance(rows: Sequence[KernelDiff]) -> Direction:
    lost_us, won_us = (
        sum(abs(row.after_us - row.before_us) for row in rows if row.verdict == verdict)
        for verdict in ("regressed", "improved")
    )
    least = 1 + threshold("least_change")
    return "regressed" if lost_us > least * won_us else "improved" if won_us > least * lost_us else "neutral"


def _summary(verdict: Direction, rows: Sequence[KernelDiff], change: float | None) -> str:
    counts = Counter(row.verdict for row in rows)
    whole = f" All kernels together: {change:+.1%}." if change is not None else ""
    if counts["neutral"] == len(rows):
        return f"Neutral: of {counted(len(rows), 'kernel')}, none changed by more than the noise.{whole}"
    first = next((row for row in rows if row.verdict == verdict), None)
    lead = "they cancel"
    if first:
        lead = f"{first.label} ({first.reason if first.change is None else f'{first.change:+.0%}'})"
    tally = ", ".join(f"{counts[kind]} {kind}" for kind in ("regressed", "improved", "neutral") if counts[kind])
    return f"{verdict.capitalize()}: {lead}; {tally}.{whole}"


def _has_moved(drift: Drift) -> bool:
    return drift.scatter is not None and abs(math.log(drift.factor)) > math.log1p(threshold("least_change"))


def _drifted(drift: Drift) -> list[Finding]:
    if not _has_moved(drift):
        return []
    way = "more" if drift.factor > 1 else "less"
    moved = f"Operators whose work is the same take {percent(abs(drift.factor - 1))} {way} time"
    if drift.is_in_step:
        text = f"{moved}, all in step, as they would at another clock rate."
    else:
        text = (
            f"{moved}, each by its own factor, as on a machine with other work. That was allowed for, so a change in "
            "all of them at once would not show: record both runs again on a quiet machine."
        )
    return [Finding(topic="conditions", text=text, figures={"drift": drift.factor})]
