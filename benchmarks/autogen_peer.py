"""AutoGen's gRPC runtime as three processes, like ours: `host`, `worker`, and a `client` that prints its times."""

import asyncio
import json
import sys
import time
from dataclasses import dataclass

from autogen_core import AgentId, MessageContext, RoutedAgent, message_handler, try_get_known_serializers_for_type
from autogen_ext.runtimes.grpc import GrpcWorkerAgentRuntime, GrpcWorkerAgentRuntimeHost


@dataclass
class Chat:
    message: str


class Answerer(RoutedAgent):
    @message_handler
    async def chat(self, message: Chat, ctx: MessageContext) -> Chat:
        return Chat("I have no model, so I cannot converse.")


async def measure(runtime: GrpcWorkerAgentRuntime, count: int, in_flight: int) -> tuple[list[float], float]:
    times: list[float] = []

    async def lane() -> None:
        for _ in range(count // in_flight):
            sent = time.perf_counter()
            await runtime.send_message(Chat("hello"), AgentId("answerer", "client"))
            times.append(time.perf_counter() - sent)

    began = time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(in_flight)))
    return times, time.perf_counter() - began


async def main(role: str, address: str) -> None:
    if role == "host":
        host = GrpcWorkerAgentRuntimeHost(address)
        host.start()
        await asyncio.sleep(0.5)
    else:
        runtime = GrpcWorkerAgentRuntime(address)
        runtime.add_message_serializer(try_get_known_serializers_for_type(Chat))
        await runtime.start()
        if role == "worker":
            await Answerer.register(runtime, "answerer", lambda: Answerer("answers"))
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await measure(runtime, *json.loads(line))), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
