"""An OTLP receiver on loopback, which decodes the real protobuf."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.servers import eventually


def _value(given):
    kind = given.WhichOneof("value")
    return [*map(_value, given.array_value.values)] if kind == "array_value" else getattr(given, kind)


def _attributes(pairs):
    return {pair.key: _value(pair.value) for pair in pairs}


class Collector:
    def __init__(self):
        self.url, self.status, self.answering = "", 200, threading.Event()
        self.spans, self.requests, self.bytes = [], [], b""
        self.answering.set()

    def take(self, request):
        self.bytes += request.SerializeToString()
        for group in request.resource_spans:
            self.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    start=span.start_time_unix_nano,
                    end=span.end_time_unix_nano,
                    is_client=span.kind == span.SPAN_KIND_CLIENT,
                    error=span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None,
                    attributes=_attributes(span.attributes),
                    resource=_attributes(group.resource.attributes),
                )
                for scope in group.scope_spans
                for span in scope.spans
            ]

    def named(self, start):
        return sorted((span for span in self.spans if span.name.startswith(start)), key=lambda span: span.start)

    def wait_for(self, name, count=1):
        """Spans are sent in the order in which they end, so all that are below the one returned have come too."""
        eventually(lambda: len(self.named(name)) >= count)
        return self.named(name)[count - 1]

    def tree(self, span):
        """Returns the names of the span and all below it, having checked that each lies within its parent."""
        assert len({each.id for each in self.spans}) == len(self.spans)
        children = [child for child in self.named("") if child.parent == span.id]
        for child in children:
            assert child.trace == span.trace and span.start <= child.start <= child.end <= span.end, child
        return [span.name, *(f"  {line}" for child in children for line in self.tree(child))]


@contextlib.contextmanager
def http_collector():
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.requests.append((self.path, self.headers))
            collector.answering.wait()
            if (status := collector.status) == 200:
                collector.take(ExportTraceServiceRequest.FromString(body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        collector.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield collector
        finally:
            collector.answering.set()
            server.shutdown()


@contextlib.contextmanager
def grpc_collector():
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            collector.requests.append(("", dict(context.invocation_metadata())))
            collector.take(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(1).wait()
