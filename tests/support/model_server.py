"""A loopback server that speaks Messages, Responses and Chat Completions, and says what it is scripted to."""

import contextlib
import json
import ssl
import threading
from dataclasses import dataclass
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


@dataclass
class Fail:
    status: int
    body: object
    retry_after: str = ""


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def messages(say):
    blocks = []
    if say.reasoning:
        blocks.append(({"type": "thinking", "thinking": say.reasoning, "signature": "signed"}, "thinking"))
    if say.text:
        blocks.append(({"type": "text", "text": say.text}, "text"))
    for k, (name, arguments) in enumerate(say.calls):
        blocks.append(({"type": "tool_use", "id": f"call{k}", "name": name, "input": json.loads(arguments)}, "input"))
    stop = {"length": "max_tokens", "refusal": "refusal", "done": "tool_use" if say.calls else "end_turn"}[say.stop]
    usage = {"input_tokens": FRESH, "cache_read_input_tokens": CACHED, "output_tokens": WRITTEN}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    events = [{"type": "message_start", "message": head | {"content": []}}]
    for index, (block, field) in enumerate(blocks):
        empty = block | {field: {} if field == "input" else ""} | ({"signature": ""} if field == "thinking" else {})
        if field == "input":
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(json.dumps(block[field]))]
        else:
            deltas = [{"type": f"{field}_delta", field: part} for part in halves(block[field])]
        if field == "thinking":
            deltas.append({"type": "signature_delta", "signature": "signed"})
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
    return head | {"content": [block for block, _ in blocks], "stop_reason": stop}, events, ending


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
        "input_tokens": FRESH + CACHED,
        "input_tokens_details": {"cached_tokens": CACHED},
        "output_tokens": WRITTEN,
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
    usage = {"prompt_tokens": FRESH + CACHED, "prompt_tokens_details": {"cached_tokens": CACHED}}
    usage["completion_tokens"] = WRITTEN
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
        self.send(200, json.dumps({"data": [{"id": "served"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body | {"path": self.path, "headers": dict(self.headers)})
        turn = self.server.answer(json.dumps(body))
        if isinstance(turn, Fail):
            text = turn.body if isinstance(turn.body, str) else json.dumps({"error": turn.body})
            return self.send(turn.status, text, {"retry-after": turn.retry_after})
        protocol = {"messages": messages, "responses": responses, "completions": completions}
        whole, events, ending = protocol[self.path.rpartition("/")[2]](turn)
        missing = 10 * (turn.breaks == "abruptly")
        if not body.get("stream"):
            return self.send(200, json.dumps(whole), missing=missing)
        error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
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
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
