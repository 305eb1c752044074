"""Turns findings into changes, in order of what they would gain on the whole run."""

from collections import defaultdict

from agent_runtime.analysis.contracts import Analysis, Change, Changes, Finding
from agent_runtime.analysis.knowledge import sheet

MOST_SHARE, LEAST_SHARE, MOST_REASONS = 0.95, 0.01, 3


def rank_changes(analysis: Analysis) -> Changes:
    """Ranks by Amdahl's law. Changes with no estimate come last, and those that would gain under 1% are dropped."""
    by_change = defaultdict[str, list[Finding]](list)
    for finding in analysis.findings:
        if finding.change in sheet("changes"):
            by_change[finding.change].append(finding)
    changes = []
    for key, findings in by_change.items():
        findings.sort(key=lambda finding: -(finding.saves_us or 0))
        saved = [finding.saves_us for finding in findings if finding.saves_us is not None]
        stated = [finding.figures["time_share"] for finding in findings if "time_share" in finding.figures]
        share = sum(saved) / analysis.time_us if saved and analysis.time_us else max(stated, default=None)
        if share is None or (share := min(share, MOST_SHARE)) >= LEAST_SHARE:
            changes.append(
                Change(
                    change=key,
                    because=tuple(finding.text for finding in findings[:MOST_REASONS]),
                    speedup=None if share is None else round(1 / (1 - share), 3),
                    saves_us=share * analysis.time_us if share is not None and saved else None,
                    **sheet("changes")[key],
                )
            )
    return Changes(changes=tuple(sorted(changes, key=lambda change: -(change.speedup or 0))))
