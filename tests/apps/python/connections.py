"""Connections that outlive the request that opened them.

Each request has a body size of its own, which its root span states, so a call's byte count tells
whose it is.
"""

import asyncio
import http.client
import http.server
import socketserver
import threading

import aiohttp
import uvloop
from opentelemetry import trace
from telemetry import OPTIONAL, PAYLOAD_STEP, mark, mark_for, root_name, span

REQUESTS = 6


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)


class HttpEcho(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve(handler):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_address


def size(index):
    return (index + 1) * PAYLOAD_STEP


def request(index):
    return span(root_name(index), attributes={"payload": size(index)})


async def share_connection(exchange):
    """The first request opens the connection, and stays open while the others use it."""
    opened, others_done = asyncio.Event(), asyncio.Event()

    async def first():
        with request(0):
            await exchange(size(0))
            opened.set()
            await others_done.wait()
            mark()

    task = asyncio.create_task(first())
    await opened.wait()
    for index in range(1, REQUESTS):
        with request(index):
            await exchange(size(index))
            mark()
    others_done.set()
    await task


async def streams():
    address = serve(Echo)
    connection = []

    async def exchange(size):
        if not connection:
            connection.extend(await asyncio.open_connection(*address))
        reader, writer = connection
        writer.write(bytes(size))
        await reader.readexactly(size)

    await share_connection(exchange)
    connection[1].close()


async def protocol_callback():
    """The protocol works on each reply where it arrives: in the first request's context."""
    loop = asyncio.get_running_loop()
    waiting, connection = [], []

    class Client(asyncio.Protocol):
        def data_received(self, data):
            ids, reply = waiting.pop()
            mark_for(ids, OPTIONAL)
            reply.set_result(data)

    async def exchange(size):
        if not connection:
            connection.extend(await loop.create_connection(Client, *serve(Echo)))
        reply = loop.create_future()
        waiting.append((trace.get_current_span().get_span_context(), reply))
        connection[0].write(bytes(size))
        await reply

    await share_connection(exchange)
    connection[0].close()


async def aiohttp_session():
    host, port = serve(HttpEcho)
    async with aiohttp.ClientSession() as session:

        async def exchange(size):
            async with session.post(f"http://{host}:{port}", data=bytes(size)) as response:
                await response.read()

        await share_connection(exchange)


def streams_on_uvloop():
    uvloop.run(streams())


def aiohttp_session_on_uvloop():
    uvloop.run(aiohttp_session())


def blocking_pool():
    connection = http.client.HTTPConnection(*serve(HttpEcho))
    for index in range(REQUESTS):
        with request(index):
            connection.request("POST", "/", bytes(size(index)))
            connection.getresponse().read()
            mark()
    connection.close()
