"""What the demo's services share: the OpenTelemetry SDK, and a span for each HTTP request."""

import itertools
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor

tracer = trace.get_tracer("shop")


class EveryNth(sampling.Sampler):
    """Samples by count, so that each run shows as many traces as the last."""

    def __init__(self, period: int) -> None:
        self.period = period
        self.traces = itertools.count(1)

    def should_sample(self, *args: Any, **kwargs: Any) -> sampling.SamplingResult:
        is_chosen = next(self.traces) % self.period == 0
        sampler = sampling.ALWAYS_ON if is_chosen else sampling.ALWAYS_OFF
        return sampler.should_sample(*args, **kwargs)

    def get_description(self) -> str:
        return f"EveryNth{{{self.period}}}"


def post(port: int, route: str, body: bytes) -> None:
    """Calls a service, in the current trace if there is one."""
    headers: dict[str, str] = {}
    propagate.inject(headers)
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", route, body, headers)
        connection.getresponse().read()


def serve(service: str, route: str, answer: Callable[[bytes], bytes]) -> None:
    """Prints a free loopback port, and answers POSTs there until standard input closes."""
    provider = TracerProvider(
        resource=Resource.create({"service.name": service}),
        sampler=sampling.ParentBased(EveryNth(50)),
    )
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=200))
    trace.set_tracer_provider(provider)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            caller = propagate.extract({k.lower(): v for k, v in self.headers.items()})
            with tracer.start_as_current_span(f"POST {route}", caller, trace.SpanKind.SERVER):
                reply = answer(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response_only(200)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # Closing the server then waits for the last request's span.
        server.daemon_threads = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        print(server.server_port, flush=True)
        sys.stdin.read()
        server.shutdown()
    provider.shutdown()
