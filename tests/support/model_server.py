"""A loopback server that speaks Messages, Responses and Chat Completions, and says what it is scripted to.

Around the script it keeps the providers' rules: thinking counts against the cap, and signed thinking is valid only
under the prompt that produced it.
"""

import contextlib
import hashlib
import json
import ssl
import threading
import time
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

PROVIDERS = ("anthropic", "openai", "local")
FRESH, CACHED, WRITTEN = 70, 30, 9
"""The tokens that every reply reports: uncached input, cached input, and output."""


@dataclass
class Say:
    text: str = ""
    reasoning: str = ""
    calls: tuple = ()
    """Pairs of a tool's name and its arguments as text."""
    stop: str = "done"
    breaks: str = ""
    """`early` ends a stream cleanly before its last events; `abruptly` drops the connection; `error` sends one."""
    error: dict = field(default_factory=lambda: {"type": "overloaded_error", "message": "Overloaded"})
    thinks: int | dict = 0
    """The tokens that it thinks for before it writes, or a table of those by effort."""
    refusal: dict | None = None
    """Anthropic's `category` and `explanation`."""
    fresh: int = FRESH
    written: int = WRITTEN
    signature: str = "signed"


@dataclass
class Fail:
    status: int
    body: object
    retry_after: str = ""
    headers: dict = field(default_factory=dict)


class Clock:
    """Stands in for the `time` module. A sleep takes no time, and moves the clock on."""

    slept_s = 0.0

    def monotonic(self):
        return time.monotonic() + self.slept_s

    def sleep(self, seconds):
        self.slept_s += seconds


def cap_of(body):
    return body.get("max_tokens") or body["max_output_tokens"]


def effort_of(body):
    return (body.get("output_config") or body.get("reasoning") or {}).get("effort") or body.get("reasoning_effort")


def signature(body, turns):
    prefix = [body.get("system"), body.get("tools"), body.get("messages", [])[:turns]]
    return "signed-" + hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()[:16]


def rejection(server, body):
    """Returns the 400 that a provider gives before its model is asked, if there is one."""
    if cap_of(body) > server.most_tokens:
        text = f"max_tokens: {cap_of(body)} > {server.most_tokens}, which is the maximum allowed for this model"
        return Fail(400, {"type": "invalid_request_error", "message": text})
    if effort_of(body) and not server.takes_effort:
        return Fail(400, {"type": "invalid_request_error", "message": "This model has no effort parameter."})
    for k, turn in enumerate(body.get("messages", ())):
        for block in turn["content"] if isinstance(turn["content"], list) else ():
            if block["type"] == "thinking" and block["signature"] != signature(body, k):
                text = (
                    f"messages.{k}: Invalid `signature` in `thinking` block. It is bound to a different conversation."
                )
                return Fail(400, {"type": "invalid_request_error", "message": text})
    return None


def as_generated(server, body, say):
    """Applies the cap, and Ollama's context, to what the script would like to say."""
    thinks = say.thinks[effort_of(body)] if isinstance(say.thinks, dict) else say.thinks
    say, room = replace(say, signature=signature(body, None), written=say.written + thinks), cap_of(body)
    if server.context:
        prompt = sum(len(turn["content"]) for turn in body["messages"]) // 4
        prompt = prompt if prompt <= server.context else server.context // 2 + 2
        say, room = replace(say, fresh=prompt - CACHED), min(room, server.context - prompt)
    if thinks and say.written > room:
        return replace(say, text="", calls=(), reasoning=say.reasoning or "Hm.", stop="length", written=room)
    return say


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def messages(say):
    blocks = []
    if say.reasoning:
        blocks.append(({"type": "thinking", "thinking": say.reasoning, "signature": say.signature}, "thinking"))
    if say.text:
        blocks.append(({"type": "text", "text": say.text}, "text"))
    for k, (name, arguments) in enumerate(say.calls):
        blocks.append(({"type": "tool_use", "id": f"call{k}", "name": name, "input": json.loads(arguments)}, "input"))
    stop = {"length": "max_tokens", "refusal": "refusal", "done": "tool_use" if say.calls else "end_turn"}[say.stop]
    usage = {"input_tokens": say.fresh, "cache_read_input_tokens": CACHED, "output_tokens": say.written}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    events = [{"type": "message_start", "message": head | {"content": []}}]
    for index, (block, key) in enumerate(blocks):
        empty = block | {key: {} if key == "input" else ""} | ({"signature": ""} if key == "thinking" else {})
        if key == "input":
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(json.dumps(block[key]))]
        else:
            deltas = [{"type": f"{key}_delta", key: part} for part in halves(block[key])]
        if key == "thinking":
            deltas.append({"type": "signature_delta", "signature": say.signature})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    why = {"stop_reason": stop, "stop_details": say.refusal and {"type": "refusal", **say.refusal}}
    ending = [{"type": "message_delta", "delta": why, "usage": usage}, {"type": "message_stop"}]
    return head | {"content": [block for block, _ in blocks], **why}, events, ending


def responses(say):
    summary = [{"type": "summary_text", "text": say.reasoning}]
    output = (
        [{"type": "reasoning", "id": "r", "summary": summary, "encrypted_content": "signed"}] if say.reasoning else []
    )
    part = {"type": "output_text", "text": say.text, "annotations": []}
    part = {"type": "refusal", "refusal": say.text} if say.stop == "refusal" else part
    output += [{"type": "message", "id": "m", "role": "assistant", "content": [part]}] if say.text else []
    for k, (name, arguments) in enumerate(say.calls):
        output.append({"type": "function_call", "call_id": f"call{k}", "name": name, "arguments": arguments})
    usage = {
        "input_tokens": say.fresh + CACHED,
        "input_tokens_details": {"cached_tokens": CACHED},
        "output_tokens": say.written,
    }
    whole = {"id": "r", "object": "response", "status": "completed", "output": output, "usage": usage}
    if say.stop == "length":
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    events = [{"type": "response.output_text.delta", "delta": part} for part in halves(say.text)]
    return whole, events, [{"type": f"response.{whole['status']}", "response": whole}]


def completions(say):
    calls = [
        {"id": f"call{k}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for k, (name, arguments) in enumerate(say.calls)
    ]
    finish = {"length": "length", "refusal": "content_filter", "done": "tool_calls" if calls else "stop"}[say.stop]
    usage = {"prompt_tokens": say.fresh + CACHED, "prompt_tokens_details": {"cached_tokens": CACHED}}
    usage["completion_tokens"] = say.written
    message = {"role": "assistant", "content": say.text, "reasoning_content": say.reasoning, "tool_calls": calls}
    deltas = [{"reasoning_content": part} for part in halves(say.reasoning)] + [
        {"content": p} for p in halves(say.text)
    ]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]})
        deltas += [
            {"tool_calls": [{"index": index, "function": {"arguments": p}}]}
            for p in halves(call["function"]["arguments"])
        ]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    ending = [{"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": usage}]
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}, events, ending


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path == "/api/ps" and self.server.context:
            loaded = {"name": "served:latest", "context_length": self.server.context}
            return self.send(200, json.dumps({"models": [loaded]}))
        return self.send(200, json.dumps({"data": [{"id": "served"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body | {"path": self.path, "headers": dict(self.headers)})
        turn = rejection(self.server, body) or self.server.answer(json.dumps(body))
        if isinstance(turn, Fail):
            text = turn.body if isinstance(turn.body, str) else json.dumps({"error": turn.body})
            return self.send(turn.status, text, {"retry-after": turn.retry_after, **turn.headers})
        protocol = {"messages": messages, "responses": responses, "completions": completions}
        whole, events, ending = protocol[self.path.rpartition("/")[2]](as_generated(self.server, body, turn))
        missing = 10 * (turn.breaks == "abruptly")
        if not body.get("stream"):
            return self.send(200, json.dumps(whole), missing=missing)
        error = {"type": "error", "error": turn.error}
        if self.path.endswith("responses"):
            error = {"type": "response.failed", "response": {"status": "failed", "error": turn.error}}
        events += {"": ending, "error": [error]}.get(turn.breaks, [])
        lines = [(f"event: {e['type']}\n" if "type" in e else "") + f"data: {json.dumps(e)}\n\n" for e in events]
        return self.send(200, "".join(lines), {"content-type": "text/event-stream"}, missing)

    def send(self, status, text, headers=None, missing=0):
        self.send_response(status)
        usual = {"content-type": "application/json", "content-length": len(text.encode()) + missing}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())


@contextlib.contextmanager
def model_server():
    """Append turns to its `script`, or replace its `answer`; and read the requests in its `seen`."""
    # It speaks plain HTTP, so each SDK client need not spend 50 ms on loading the system's certificates.
    no_certificates = mock.patch("httpcore2.default_ssl_context", lambda **_: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with no_certificates, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.answer = lambda _: server.script.pop(0)
        server.most_tokens, server.takes_effort, server.context = 128_000, True, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
