"""Publishes messages while the stack's parts are killed, then audits every one that was accepted."""

import argparse
import itertools
import json
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from agent_runtime.builtin import POOLS
from agent_runtime.bus import keys
from agent_runtime.bus.connection import UNREACHABLE, retry
from agent_runtime.bus.presence import Presence
from benchmarks.stack import Running, running_stack

FLEET = json.dumps({"teams": {"kernels": {"deployments": [{"type": pool} for pool in POOLS]}}})
REPLICAS = [f"kernels-{pool}-1" for pool in POOLS]
PROBLEM = """import torch
class Model(torch.nn.Module):
    def forward(self, x): return {}
def get_inputs(): return [torch.randn(8, 8)]
"""
REGION = {"kind": "rows", "rows": 8, "length": 8, "bytes_read": 256, "bytes_written": 256}
MACHINE = {"device": "cpu", "name": "", "target": "avx2", "threads": 2, "toolchain": {}}
KILL_EVERY_S, RESEND_S, SETTLE_S = 3, 2, 300


def message(number: int) -> tuple[str, dict[str, Any]]:
    """Mostly chat and designs; one in 200 is a run or a verification, which need the runner too."""
    if number % 400 == 0:
        agent, kind, payload = "planner", "optimize", {"source": PROBLEM.format("x @ x")}
    elif number % 200 == 0:
        problem = PROBLEM.format("x * 2")
        agent, kind = "verifier", "verify"
        return agent, _envelope(
            number, kind, {"problem": problem, "kernel": problem.replace("Model", "ModelNew"), "timing": False}
        )
    elif number % 2:
        return "designer", _envelope(
            number, "design", {"partition": {"regions": [REGION], "delegated": []}, "machine": MACHINE}
        )
    else:
        agent, kind, payload = [*POOLS, *REPLICAS][number // 2 % 10], "chat", {"message": "hello"}
    return agent, _envelope(number, kind, payload)


def _envelope(number: int, kind: str, payload: dict[str, Any]) -> dict[str, Any]:
    return {"id": f"m{number}", "sender": "benchmark", "payload_type": kind, "payload": payload}


class Trial:
    def __init__(self, stack: Running, count: int, kills: int) -> None:
        self.stack, self.count, self.kills = stack, count, kills
        self.client = stack.connect("client").redis
        self.accepted: set[str] = set()
        self.heard: defaultdict[str, list[str]] = defaultdict(list)
        self.killed: Counter[str] = Counter()
        self.back_s: defaultdict[str, list[float]] = defaultdict(list)
        self.resent = 0

    def listen(self) -> None:
        while True:
            try:
                with self.client.pubsub(ignore_subscribe_messages=True) as replies:
                    replies.psubscribe("agent.*.out")
                    while True:
                        if heard := replies.get_message(timeout=1):
                            reply = json.loads(heard["data"])
                            if reply["payload_type"] == "accepted":
                                self.accepted.add(reply["parent_id"])
                            else:
                                self.heard[reply["parent_id"]].append(reply["id"])
            except UNREACHABLE:
                time.sleep(0.05)

    def send(self) -> None:
        """Like any client, it publishes again until it hears `accepted`, and never after."""
        began, pace_s = time.monotonic(), self.kills * KILL_EVERY_S / self.count
        unanswered: dict[int, float] = {}
        upcoming = 0
        while upcoming < self.count or unanswered:
            now = time.monotonic()
            while upcoming < self.count and began + upcoming * pace_s <= now:
                unanswered[upcoming], upcoming = 0, upcoming + 1
            for number, sent in list(unanswered.items()):
                if f"m{number}" in self.accepted:
                    del unanswered[number]
                elif now > sent + RESEND_S:
                    agent, envelope = message(number)
                    retry(partial(self.client.publish, f"agent.{agent}.in", json.dumps(envelope)))
                    unanswered[number], self.resent = time.monotonic(), self.resent + bool(sent)
            time.sleep(0.01)

    def kill(self) -> None:
        draw, watchers = random.Random(0), []
        for name in itertools.islice(itertools.cycle([*REPLICAS, "orchestrator", "redis"]), self.kills):
            time.sleep(KILL_EVERY_S * draw.uniform(0.5, 1.5))
            while not (victim := self.stack.process(name)):
                time.sleep(0.1)
            victim.kill()
            self.killed[name] += 1
            if name in REPLICAS:
                watchers.append(threading.Thread(target=self._watch, args=(name, time.time())))
                watchers[-1].start()
        for watcher in watchers:
            watcher.join()

    def _watch(self, name: str, killed_at: float) -> None:
        presence = Presence(self.stack.connect("reconciler"))
        while not ((beat := retry(lambda: presence.heartbeats([name])).get(name)) and beat.at > killed_at):
            time.sleep(0.1)
        self.back_s[name].append(beat.at - killed_at)

    def stored(self) -> dict[str, dict[str, Any]]:
        deadline = time.monotonic() + SETTLE_S
        found: dict[str, dict[str, Any]] = {}
        while (missing := self.accepted - found.keys()) and time.monotonic() < deadline:
            for message_id in missing:
                if text := retry(partial(self.client.get, keys.result(message_id))):
                    found[message_id] = json.loads(text)
            time.sleep(0.5)
        return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=56)
    args = parser.parse_args()
    with running_stack(FLEET) as stack:
        trial = Trial(stack, args.messages, args.kills)
        threading.Thread(target=trial.listen, daemon=True).start()
        (killer := threading.Thread(target=trial.kill)).start()
        trial.send()
        killer.join()
        stored = trial.stored()
    lost = trial.accepted - stored.keys()
    doubled = [m for m, result in stored.items() if set(trial.heard[m]) - {result["id"]}]
    errors = Counter(
        result["payload"]["message"][:60] for result in stored.values() if result["payload_type"] == "error"
    )
    print(
        f"{len(trial.accepted):,} messages accepted ({trial.resent:,} publications repeated for want of an `accepted`)"
    )
    print(f"{trial.killed.total()} kills: {', '.join(f'{name} {count}' for name, count in trial.killed.items())}")
    print(
        f"lost: {len(lost)}; with two results: {len(doubled)}; ended in an error: {errors.total()} {dict(errors) or ''}"
    )
    print(f"{sum(not trial.heard[m] for m in stored)} results were missed on the channel and fetched by id")
    print("slowest return of a heartbeat: " + ", ".join(f"{name} {max(s):.1f} s" for name, s in trial.back_s.items()))
    return 1 if lost or doubled else 0


if __name__ == "__main__":
    sys.exit(main())
