"""io_uring operations with known arguments and results."""

import errno
import os
import socket
import struct

import ring as io
from opentelemetry import trace
from telemetry import root_name, span, tracer

CREATE = os.O_RDWR | os.O_CREAT
AT_FDCWD = -100
MULTISHOT = 1


def in_flight(count):
    """Request n reads n + 1 bytes from its FIFO. All wait at once, and end in reverse order under
    another request's span. A second round reuses the kernel's requests, with sampling swapped."""
    ring = io.Ring()
    for shift in (0, 1):
        requests = []
        for number in range(int(count)):
            os.mkfifo(f"fifo-{shift}-{number}")
            fifo = os.open(f"fifo-{shift}-{number}", os.O_RDWR)
            request = tracer.start_span(f"{root_name(number + shift)} {number}")
            with trace.use_span(request):
                ring.submit(io.READ, fifo, bytes(100))
            requests.append((number, request, fifo))
        with span("bystander"):
            for number, request, fifo in reversed(requests):
                os.write(fifo, bytes(number + 1))
                assert ring.result() == number + 1
                request.end()


def files():
    ring = io.Ring()
    ring.register(os.open("registered", CREATE), -1)
    full = os.open("/dev/full", os.O_WRONLY)
    with span("plain"):
        file = ring.run(io.OPENAT, AT_FDCWD, b"plain", op_flags=CREATE, len=0o600)
        ring.queue(io.WRITE, file, b"12345", flags=io.LINK | io.ASYNC)
        ring.submit(io.FSYNC, file)
        assert (ring.result(), ring.result()) == (5, 0)
        ring.run(io.CLOSE, file)
    with span("registered"):
        ring.run(io.WRITE, 0, b"123", flags=io.FIXED_FILE)
    with span("direct"):
        ring.run(io.OPENAT, AT_FDCWD, b"direct", op_flags=CREATE, len=0o600, file_index=2)
        ring.run(io.WRITE, 1, b"12", flags=io.FIXED_FILE)
        ring.run(io.CLOSE, 0, file_index=2)
    with span("full"):
        ring.run(io.WRITE, full, b"1")
    return file


def sockets():
    """Answers with the ports of the server, the client and a socket that refuses."""
    ring = io.Ring()
    server = socket.create_server(("127.0.0.1", 0))
    client, refused, deaf = socket.socket(), socket.socket(), socket.socket()
    deaf.bind(("127.0.0.1", 0))

    def connect(own, other):
        address = struct.pack("<H", socket.AF_INET) + struct.pack(">H", other.getsockname()[1])
        address += socket.inet_aton("127.0.0.1") + bytes(8)
        ring.run(io.CONNECT, own.fileno(), address, off=len(address), len=0)

    with span("client"):
        connect(client, server)
        ring.run(io.SEND, client.fileno(), b"hello")
        ring.run(io.SEND_ZC, client.fileno(), b"!")
        ring.result()  # the notice that the buffer is free
    with span("server"):
        ring.run(io.RECV, ring.run(io.ACCEPT, server.fileno()), bytes(5))
    with span("refused"):
        connect(refused, deaf)
    return " ".join(str(each.getsockname()[1]) for each in (server, client, deaf))


def outliving():
    ring = io.Ring()
    reader, writer = os.pipe()
    with span("hasty"):
        ring.submit(io.READ, reader, bytes(1))
    os.write(writer, b"1")
    with span("next"):
        assert ring.result() == 1


def with_no_end_or_no_submitter():
    ring, polled = io.Ring(), io.Ring(flags=io.SQPOLL)
    file = os.open("file", CREATE)
    server = socket.create_server(("127.0.0.1", 0))
    with span("silent"):
        ring.submit(io.WRITE, file, b"1", flags=io.SKIP_SUCCESS)
        assert polled.run(io.WRITE, file, b"1") == 1
        ring.submit(io.ACCEPT, server.fileno(), ioprio=MULTISHOT)
        for _ in range(2):
            socket.create_connection(server.getsockname())
            assert ring.result() > 0
        ring.submit(io.CANCEL, 0)
        assert sorted([ring.result(), ring.result()]) == [-errno.ECANCELED, 0]


def overflow():
    """Makes 6 writes of 1 byte on a ring with room for 2 completions. While their span is open,
    the kernel's requests are reused outside it: for a malformed write, and for ones of 2 bytes."""
    ring = io.Ring(size=1)
    null = os.open("/dev/null", os.O_WRONLY)
    request = tracer.start_span("overflow")
    with trace.use_span(request):
        for _ in range(6):
            ring.submit(io.WRITE, null, b"1")
    assert [ring.result() for _ in range(6)] == [1] * 6
    assert ring.run(io.WRITE, null, b"22", personality=7) == -errno.EINVAL
    for _ in range(6):
        assert ring.run(io.WRITE, null, b"22") == 2
    request.end()
