"""Round trips on the bus beside AutoGen's gRPC runtime, in turns within one run; then an agent's memory."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from agent_runtime.bus.producer import Producer, Submission
from agent_runtime.contracts.envelope import Envelope
from benchmarks.stack import Running, running_stack
from orchestrator.fleet.local_stack import free_port

FLEET = "teams: {a: {deployments: [type: planner]}}\nlimits: {messages_per_minute: 100000000}"
TURNS, COUNT, IN_FLIGHT = 7, 640, 32
Measure = Callable[[int, int], tuple[list[float], float]]
"""From how many messages and how many at once, to each one's time and the time for all."""


def on_the_bus(stack: Running, public: bool) -> Measure:
    """A round trip ends when its result has been stored and published."""
    client, producer = stack.connect("client"), Producer(stack.connect("orchestrator"))
    fields = {
        "trace_id": "t",
        "sender": "me",
        "recipient": "planner",
        "payload_type": "chat",
        "payload": {"message": "hi"},
    }

    def send(count: int) -> dict[str, float]:
        now, messages = time.perf_counter(), [Envelope.model_validate(fields) for _ in range(count)]
        if public:
            client.together([("PUBLISH", "agent.planner.in", message.model_dump_json()) for message in messages])
        else:
            producer.send_all([Submission(message, "planner") for message in messages])
        return {message.id: now for message in messages}

    def measure(count: int, in_flight: int) -> tuple[list[float], float]:
        times: list[float] = []
        sent: dict[str, float] = {}
        with client.redis.pubsub() as replies:
            replies.subscribe("agent.planner.out")
            replies.get_message(timeout=None)
            began = time.perf_counter()
            while len(times) < count:
                if room := min(in_flight, count - len(times)) - len(sent):
                    sent |= send(room)
                waiting = len(sent)
                # Until one has finished, and then for as long as more has already arrived.
                while sent and (heard := replies.get_message(timeout=None if len(sent) == waiting else 0)):
                    if (reply := json.loads(heard["data"]))["payload_type"] != "accepted":
                        assert reply["payload_type"] == "result", reply
                        times.append(time.perf_counter() - sent.pop(reply["parent_id"]))
            return times, time.perf_counter() - began

    return measure


@contextlib.contextmanager
def on_autogen() -> Iterator[Measure]:
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as running:
        for role in ("host", "worker", "client"):
            command = [sys.executable, "-m", "benchmarks.autogen_peer", role, address]
            peer = running.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            running.callback(peer.kill)
            assert peer.stdout and peer.stdout.readline(), f"AutoGen's {role} did not start"

        def measure(count: int, in_flight: int) -> tuple[list[float], float]:
            assert peer.stdout
            print(json.dumps([count, in_flight]), file=peer.stdin, flush=True)
            times, total_s = json.loads(peer.stdout.readline())
            return times, total_s

        yield measure


def compare(contenders: dict[str, Measure]) -> None:
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in contenders}
    for _ in range(TURNS + 1):
        for name, measure in contenders.items():
            (times, alone_s), (_, together_s) = measure(COUNT, 1), measure(2 * COUNT, IN_FLIGHT)
            results[name].append((statistics.median(times) * 1000, COUNT / alone_s, 2 * COUNT / together_s))
    print(f"| | median | a second, one at a time | a second, {IN_FLIGHT} at once |\n|---|---|---|---|")
    for name, turns in results.items():
        median_ms, alone, together = map(statistics.median, zip(*turns[1:], strict=True))
        print(f"| {name} | {median_ms:.2f} ms | {alone:,.0f} | {together:,.0f} |")


def memory(stack: Running) -> None:
    agent, measure = stack.process("a-planner-1"), on_the_bus(stack, public=True)
    assert agent
    sizes = [f"{agent.memory_info().rss / 1e6:.1f} MB idle"]
    for more, so_far in ((20_000, 20_000), (180_000, 200_000)):
        measure(more, IN_FLIGHT)
        sizes.append(f"{agent.memory_info().rss / 1e6:.1f} MB after {so_far:,} messages")
    print(f"An agent's resident memory: {', '.join(sizes)}.")


def main() -> None:
    with running_stack(FLEET, "always") as synced, running_stack(FLEET, "no") as written, on_autogen() as autogen:
        compare(
            {
                "Mailbox, synced to disk": on_the_bus(synced, public=False),
                "Mailbox, written but not synced": on_the_bus(written, public=False),
                "Public channels, synced to disk": on_the_bus(synced, public=True),
                "Public channels, written but not synced": on_the_bus(written, public=True),
                "AutoGen gRPC, not durable": autogen,
            }
        )
    with running_stack(FLEET) as fresh:
        memory(fresh)


if __name__ == "__main__":
    main()
