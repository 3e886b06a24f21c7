"""aiohttp's server and client with asyncpg. The argument names the loop: asyncio or uvloop."""

import importlib
import sys

import aiohttp
import aiohttp_server
import asyncpg
import shop
from aiohttp import web
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor

AioHttpClientInstrumentor().instrument()
AsyncPGInstrumentor().instrument()


async def serve():
    size = shop.POOL_SIZE
    database = await asyncpg.create_pool(shop.DATABASE, min_size=size, max_size=size)
    client = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=size))

    async def order(request):
        tag = request.match_info["tag"]
        body = await request.read()
        async with client.get(f"{shop.DOWNSTREAM}/stock/{tag}") as reply:
            stock = await reply.read()
        row = await database.fetchval(shop.query(tag))
        return web.Response(body=body + stock + row.encode())

    await aiohttp_server.serve(order)


importlib.import_module(sys.argv[1]).run(serve())
