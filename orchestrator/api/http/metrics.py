"""The fleet's status in Prometheus's form."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orchestrator.fleet.status import UP, Status

Samples = Iterable[tuple[Sequence[str], float | None]]


def exposition(status: Status) -> bytes:
    return generate_latest(_Snapshot(status))


def _family(name: str, about: str, labels: Sequence[str], samples: Samples) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    made = kind(f"fusewright_{name}", about, labels=labels)
    for values, value in samples:
        if value is not None:
            made.add_metric(values, value)
    return made


@dataclass(eq=False)
class _Snapshot(Collector):
    status: Status

    def collect(self) -> Iterator[Metric]:
        status = self.status
        for name, about, value in (
            ("healthy", "Whether the stack has no fault.", status.healthy),
            ("runs_in_progress", "Runs accepted and not finished.", status.runs_in_progress),
            ("dead_letters", "Messages that five workers died with.", status.dead_letters),
            ("approvals_pending", "Requests waiting for a person.", status.approvals_pending),
        ):
            yield _family(name, about, (), [((), value)])
        for name, about, field in (
            ("replicas_desired", "Replicas that should be running.", "desired"),
            ("replicas_ready", "Replicas with a heartbeat.", "ready"),
            ("backlog", "Messages waiting or in hand in the deployment's pool.", "backlog"),
        ):
            yield _family(name, about, ["deployment"], (([d.spec.name], getattr(d, field)) for d in status.deployments))
        replicas = [([a.id, a.type], dict(a) | dict(a.work) | {"up": a.state in UP}) for a in status.agents]
        for name, about, field in (
            ("replica_up", "Whether it has a heartbeat.", "up"),
            ("heartbeat_age_seconds", "Since its last heartbeat.", "heartbeat_age_s"),
            ("restarts_total", "Times that it died.", "restarts"),
            ("messages_total", "Messages handled since it started.", "handled"),
            ("errors_total", "Those of them that ended in an error.", "errors"),
            ("response_median_seconds", "Over its last 200 messages.", "median_s"),
            ("response_p95_seconds", "Over its last 200 messages.", "p95_s"),
        ):
            yield _family(name, about, ["replica", "type"], ((labels, facts[field]) for labels, facts in replicas))
        for name, about, field in (
            ("model_calls_total", "Calls to language models.", "calls"),
            ("model_tokens_total", "Their tokens.", "tokens"),
            ("model_cost_usd_total", "Their cost, for models that have a price in the settings.", "usd"),
        ):
            pools = (([pool], getattr(spent, field)) for pool, spent in status.spending.items())
            yield _family(name, about, ["pool"], pools)
