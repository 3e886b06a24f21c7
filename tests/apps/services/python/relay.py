"""Answers each order after a call on a multiplexed connection. The argument is the protocol: grpc,
to a server in this process, or h2, to APP_DOWNSTREAM.

The first client connects before any request. Now and then a request makes a new one, which the
requests after it share.
"""

import asyncio
import os
import sys
import zlib

import aiohttp_server
import grpc
import httpx
import shop
from aiohttp import web
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcAioInstrumentorServer
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

GrpcAioInstrumentorClient().instrument()
GrpcAioInstrumentorServer().instrument()
HTTPXClientInstrumentor().instrument()

REQUESTS_PER_CLIENT = 40


def new_http2_client():
    client = httpx.AsyncClient(http1=False, http2=True, verify=False, timeout=None)

    async def call(tag):
        return (await client.post(f"{shop.DOWNSTREAM}/stock", content=tag)).content

    return call


async def stock(tag, _):
    await asyncio.sleep(zlib.crc32(tag) % 8 / 1000)
    return tag


async def serve():
    if sys.argv[1] == "grpc":
        methods = {"Get": grpc.unary_unary_rpc_method_handler(stock)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Stock", methods)])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()

        def new_client():
            own_connection = [("grpc.use_local_subchannel_pool", 1)]
            return grpc.aio.insecure_channel(address, own_connection).unary_unary("/Stock/Get")
    else:
        new_client = new_http2_client

    clients, served = [new_client()], 0
    await clients[-1](b"warm-up")

    async def order(request):
        nonlocal served
        tag = request.match_info["tag"]
        body = await request.read()
        served += 1
        if served % REQUESTS_PER_CLIENT == 0:
            clients.append(new_client())
        reply = await clients[-1](tag.encode())
        os.path.exists(f"/kernspan-mark/{tag}")
        return web.Response(body=body + reply)

    await aiohttp_server.serve(order)


asyncio.run(serve())
