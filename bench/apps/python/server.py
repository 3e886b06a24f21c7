"""The Python server under test: server.py FILE. Prints its port; OTEL_* sets up the SDK."""

import socket
import sys
from pathlib import Path

from aiohttp import web
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

tracer = trace.get_tracer("bench")


async def reply(_: web.Request) -> web.Response:
    with tracer.start_as_current_span("GET /reply", kind=trace.SpanKind.SERVER):
        return web.Response(body=b"ok\n")


async def read_file(_: web.Request) -> web.Response:
    with tracer.start_as_current_span("GET /file", kind=trace.SpanKind.SERVER):
        return web.Response(body=Path(sys.argv[1]).read_bytes())


def main() -> None:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)

    application = web.Application()
    application.add_routes([web.get("/reply", reply), web.get("/file", read_file)])
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(application, sock=listener, access_log=None, print=None)


if __name__ == "__main__":
    main()
