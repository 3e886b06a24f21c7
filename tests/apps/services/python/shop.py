"""What the services share: their settings, their query and the SDK's usual set-up.

Each answers POST /orders/TAG with the request's body, what it has fetched, and last the tag.
"""

import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

DATABASE = os.environ.get("APP_DATABASE")
DOWNSTREAM = os.environ.get("APP_DOWNSTREAM")

# Fewer than the clients, so that connections pass from one request to the next.
POOL_SIZE = 6

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)


def query(tag):
    return f"SELECT '{tag}' FROM pg_sleep(0.001)"


def say_ready():
    # One write, as the workers share the stream.
    os.write(1, b"ready\n")
