"""A run's files. report.html is its page on the dashboard, with everything that the page needs inside it."""

import base64
import hashlib
import html
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from agent_runtime.contracts.envelope import Envelope
from agent_runtime.contracts.messages import Optimized
from agent_runtime.errors import NotFoundError
from orchestrator.storage.run_store import RunSummary
from orchestrator.views.run import RunView, view_of

DASHBOARD = Path(__file__).parents[1] / "dashboard"
MARK = '<meta name="generator" content="Fusewright">'
FileName = Literal["kernel.py", "receipt.json", "report.html"]
_MODULES = (
    "widgets/dom",
    "widgets/format",
    "report/charts",
    "report/attempts",
    "report/tool-calls",
    "report/run",
    "report/report",
)
"""The report's scripts, in import order. They are joined into one, so no two may define the same name."""
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
{mark}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src {style_hash}; script-src {script_hash}">
<title>{title} - Fusewright</title>
<style>{style}</style>
<main id="main"><noscript>{title}: {detail}</noscript></main>
<script type="application/json" id="run">{data}</script>
<script type="module">{script}</script>
</html>
"""


def file_of(name: FileName, summary: RunSummary, trace: Sequence[Envelope], delivered: Optimized | None) -> str:
    if name == "report.html":
        return report(view_of(summary, trace, delivered, highlight=True))
    if not delivered or (name == "kernel.py" and not delivered.kernel):
        raise NotFoundError(f"run {summary.id} has no {name}: it is {summary.state}")
    return delivered.kernel if name == "kernel.py" else delivered.receipt.model_dump_json(indent=2) + "\n"


def report(view: RunView) -> str:
    joined = "\n".join((DASHBOARD / f"{name}.js").read_text(encoding="utf-8") for name in _MODULES)
    script = re.sub(r"(?m)^import .*\n|^export ", "", joined)
    style = "\n".join((DASHBOARD / f"{name}.css").read_text(encoding="utf-8") for name in ("page", "report/run"))
    return _PAGE.format(
        mark=MARK,
        title=html.escape(view.summary.problem),
        detail=html.escape(view.summary.detail),
        data=view.model_dump_json().replace("<", "\\u003c"),
        script=script,
        style=style,
        script_hash=_source_hash(script),
        style_hash=_source_hash(style),
    )


def _source_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
