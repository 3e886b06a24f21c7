"""A server of one thread, which writes each response after its span."""

import socket

from opentelemetry import trace
from telemetry import PAYLOAD_STEP, root_name, span

SERVER = trace.SpanKind.SERVER
REQUESTS = 12


def pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        return client, listener.accept()[0]


def late():
    """As under a WSGI server: the handler makes no call, and the response follows the span.

    Each third request has no span, and each fourth has come with the one before.
    """
    client, server = pair()
    client.sendall(bytes(REQUESTS))
    for index in range(REQUESTS):
        has_span, size = index % 3 != 2, (index + 1) * PAYLOAD_STEP
        if index % 4 != 3 or not has_span:
            server.recv(1)
        if has_span:
            attributes = {"payload": size}
            with span(root_name(index // 3), kind=SERVER, attributes=attributes), span("inner"):
                pass
        server.sendall(bytes(10))
        server.sendall(bytes(size))
