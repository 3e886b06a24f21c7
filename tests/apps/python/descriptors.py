"""Writes to one descriptor of each kind, which the process came by in various ways.

The size of a write says which kind it is to, and by which way: 100 * way + kind, counted from 1.
"""

import fcntl
import os
import socket

from telemetry import span

KINDS = 10
REPEATS = 3

# The descriptors have fixed numbers, so that the program that follows an exec knows them.
FIRST = 100
HELD = range(FIRST, FIRST + KINDS)
SPARE = FIRST + KINDS


def connection(family, address, client_family=None, host=None):
    """Gives a connection's two ends."""
    with socket.socket(family) as server:
        server.bind(address)
        server.listen()
        client = socket.socket(client_family or family)
        client.connect((host, server.getsockname()[1]) if host else server.getsockname())
        return client, server.accept()[0]


def open_all():
    """Answers with what each kind stands for: a path, or an address and a port."""
    ipv4 = connection(socket.AF_INET, ("127.0.0.1", 0))
    ipv6 = connection(socket.AF_INET6, ("::1", 0))
    mapped = connection(socket.AF_INET, ("127.0.0.1", 0), socket.AF_INET6, "::ffff:127.0.0.1")
    path, name = os.path.abspath("server.sock"), f"kernspan-test-{os.getpid()}"
    unix, abstract = connection(socket.AF_UNIX, path), connection(socket.AF_UNIX, "\0" + name)
    kinds = [(open(file, "wb"), os.path.abspath(file)) for file in ("first", "second")]
    kinds += [(end, f"127.0.0.1:{end.getpeername()[1]}") for end in (*ipv4, mapped[0])]
    kinds += [(end, f"::1:{end.getpeername()[1]}") for end in ipv6]
    # The client of a Unix socket has no name, so its server's end has no peer.
    kinds += [(unix[0], path), (abstract[0], "@" + name), (unix[1], "none")]
    for (file, _), number in zip(kinds, HELD):
        os.dup2(file.fileno(), number)
    for end in (mapped[1], abstract[1]):
        os.set_inheritable(end.detach(), True)
    return " ".join(subject for _, subject in kinds)


def write_all(way, obtain):
    with span("writes"):
        for kind, held in enumerate(HELD, 1):
            descriptor = obtain(held)
            for _ in range(REPEATS):
                os.write(descriptor, bytes(100 * int(way) + kind))


def held(way):
    write_all(way, lambda descriptor: descriptor)


def dup(way):
    write_all(way, os.dup)


def dupfd(way):
    write_all(way, lambda descriptor: fcntl.fcntl(descriptor, fcntl.F_DUPFD, 2 * FIRST))


def dup2(way):
    """One number stands for each kind in turn, with no close between."""
    write_all(way, lambda descriptor: os.dup2(descriptor, SPARE))


def reused(way):
    def reopen(descriptor):
        os.close(number)
        assert os.dup(descriptor) == number
        return number

    number = os.dup(0)
    write_all(way, reopen)


def passed(way):
    sender, receiver = socket.socketpair()

    def pass_over(descriptor):
        socket.send_fds(sender, [b"1"], [descriptor])
        return socket.recv_fds(receiver, 1, 1)[1][0]

    write_all(way, pass_over)


def forked(way):
    child = os.fork()
    if child == 0:
        held(way)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
