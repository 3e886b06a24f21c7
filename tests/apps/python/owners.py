"""Sockets that are read or written outside the span that they are for."""

import asyncio
import socket
import threading

import uvloop
from connections import Echo, request, serve, size
from responses import SERVER, pair
from telemetry import PAYLOAD_STEP, mark, span

LARGE = 4_000_000


def start_uvloop():
    uvloop.new_event_loop().close()


def large_response(loop):
    """The loop writes most of it after the span's end. Then a broadcast uses the connection."""

    async def main():
        async def answer(reader, writer):
            await reader.read(1)
            with span("request", kind=SERVER):
                writer.write(bytes(LARGE))
            answered.set_result(writer)

        answered = asyncio.get_running_loop().create_future()
        await asyncio.start_unix_server(answer, "server.sock")
        reader, writer = await asyncio.open_unix_connection("server.sock")
        writer.write(b"?")
        await reader.readexactly(LARGE)
        (await answered).write(bytes(7))
        await reader.readexactly(7)

    (uvloop if loop == "uvloop" else asyncio).run(main())
    return LARGE


async def pushed_after_the_end():
    """The peer sends more after the subscriber's span has ended."""
    client, server = pair()
    reader, writer = await asyncio.open_connection(sock=client)
    with request(0):
        writer.write(bytes(size(0)))
        threading.Thread(target=server.send, args=[bytes(size(0))]).start()
        await reader.readexactly(size(0))
    server.send(bytes(size(1)))
    with request(2):
        await reader.readexactly(size(1))


async def body_after_the_end():
    """A client's span ends with the response's head. Later the server says that it will close."""
    client, server = pair()
    reader, writer = await asyncio.open_connection(sock=client)
    with request(0):
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        threading.Thread(target=server.send, args=[b"HTTP/1.1 200 OK\r\n\r\n"]).start()
        await reader.readuntil(b"\r\n\r\n")
    server.send(bytes(size(0)))
    await reader.readexactly(size(0))
    server.send(b"HTTP/1.1 408 Request Timeout\r\n\r\n" + bytes(2 * PAYLOAD_STEP))
    server.shutdown(socket.SHUT_WR)
    await reader.read()


async def pipelined():
    """A sampled request is sent while replies to unsampled ones are still to come."""
    reader, writer = await asyncio.open_connection(*serve(Echo))
    for index in (1, 3):
        with request(index):
            writer.write(bytes(size(index)))
    await reader.readexactly(size(1))
    with request(0):
        writer.write(bytes(size(0)))
        await reader.readexactly(size(3) + size(0))
        mark()
