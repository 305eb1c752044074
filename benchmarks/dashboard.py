"""The API's list calls and the dashboard, with 200 replicas and 10,000 stored runs.

The orchestrator and Redis are real. The replicas are simulated: one thread writes all their heartbeats.
"""

import contextlib
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

from playwright.sync_api import sync_playwright
from rich.console import Console

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from agent_runtime.bus.connection import Connection
from agent_runtime.bus.presence import Presence
from agent_runtime.bus.producer import Producer
from agent_runtime.contracts.envelope import Envelope, now
from agent_runtime.contracts.messages import Heartbeat, Work
from benchmarks.stack import running_stack
from fusewright.cli.tables import table
from fusewright.transport import Stack
from orchestrator.api.operations import OPERATIONS
from orchestrator.fleet.spec import Deployment
from orchestrator.fleet.store import FleetStore
from orchestrator.storage.run_store import RunStore, RunSummary
from orchestrator.storage.verdict_store import VerdictStore

TEAMS, EACH, RUNS, CALLS, WATCH_S = 10, 4, 10_000, 200, 15
_CALLS: list[tuple[str, dict[str, int]]] = [
    *((name, {}) for name in OPERATIONS if name.startswith("list_") or name == "status"),
    ("list_runs", {"offset": RUNS - 50}),
    ("list_runs", {"limit": 1000}),
]
_OBSERVE = """() => {
  window.seen = {longtask: [], event: []};
  for (const type in seen) {
    const note = (list) => seen[type].push(...list.getEntries().map((entry) => entry.duration));
    new PerformanceObserver(note).observe({type, durationThreshold: 16});
  }
}"""


def fill(connection: Connection) -> None:
    producer = Producer(connection)
    for team in range(TEAMS):
        for pool in POOLS:
            FleetStore(producer).create(
                Deployment.model_validate({"type": pool, "team": f"team{team}", "replicas": EACH})
            )
    detail = "The kernel is correct, and 1.85x (1.71 to 1.99) the speed of torch.compile."
    for number in range(RUNS):
        message = Envelope(id=f"run-{number}", trace_id="t", sender="s", recipient="r", payload_type="chat", payload={})
        summary = RunSummary(id=message.id, problem=f"op_{number}.py", created=now(), state="kernel", detail=detail)
        RunStore(producer).save(summary, message)
        VerdictStore(producer).note(message)


@contextlib.contextmanager
def beating(connection: Connection) -> Iterator[None]:
    names, over = [*FleetStore(Producer(connection)).wanted(), keys.RECONCILER], threading.Event()

    def beat() -> None:
        for turn in range(10**9):
            work = Work(median_s=0.5 + turn / 100, p95_s=2, error_rate=0, tokens=1000 * turn)
            for name in names:
                Presence(connection).beat(
                    name, Heartbeat(at=time.time(), activity="executing", idle_s=0, handled=turn, work=work)
                )
            if over.wait(1):
                return

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def call_times(stack: Stack) -> Iterator[list[str]]:
    for name, arguments in _CALLS:
        times = []
        for _ in range(CALLS):
            started = time.perf_counter()
            stack.call(OPERATIONS[name], arguments)
            times.append(1000 * (time.perf_counter() - started))
        label = " ".join([name, *(f"{key}={value}" for key, value in arguments.items())])
        yield [label, f"{statistics.median(times):.1f} ms", f"{statistics.quantiles(times, n=20)[-1]:.1f} ms"]


def watch(page: Any, view: str, shown: str) -> list[str]:
    """While the page updates, a key is pressed four times a second."""
    started = time.perf_counter()
    page.evaluate(f"location.hash = '#/{view}'")
    page.get_by_text(shown, exact=True).first.wait_for()
    loaded_ms = 1000 * (time.perf_counter() - started)
    page.evaluate(_OBSERVE)
    for _ in range(4 * WATCH_S):
        page.keyboard.press("Tab")
        page.wait_for_timeout(250)
    seen = page.evaluate("seen")
    slowest = {
        kind: f"{max(times):.0f} ms" if times else "under 50 ms" if kind == "longtask" else "under 16 ms"
        for kind, times in seen.items()
    }
    return [view, f"{loaded_ms:.0f} ms", slowest["longtask"], slowest["event"]]


def main() -> None:
    with running_stack("teams: {}\nlimits: {requests_per_minute: 1000000}", fsync="no") as running:
        link = (running.data / "stack-link").read_text()
        connection = running.connect("orchestrator")
        # Or it would start the 200 replicas for real. It gets a heartbeat too, so that `up` does not replace it.
        reconciler = running.process("orchestrator.fleet.serve")
        assert reconciler
        reconciler.suspend()
        try:
            with beating(connection):
                fill(connection)
            with beating(connection), sync_playwright() as driver:
                browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-proxy-server"])
                page = browser.new_page()
                page.goto(link)
                views = [
                    watch(page, "runs", f"op_{RUNS - 1}.py"),
                    watch(page, "fleet", f"team{TEAMS - 1}-runner-{EACH}"),
                ]
                calls = list(call_times(Stack.find(link)))  # With the fleet's page still open.
                browser.close()
        finally:
            for team in range(TEAMS):
                FleetStore(Producer(connection)).delete(f"team{team}")
            reconciler.resume()
    Console().print(
        table(("call", "median", "p95"), calls), table(("view", "shown in", "longest task", "slowest key"), views)
    )


if __name__ == "__main__":
    main()
