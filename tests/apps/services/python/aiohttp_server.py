"""An instrumented aiohttp server with one handler."""

import asyncio
import sys

import shop
from aiohttp import web
from opentelemetry.instrumentation.aiohttp_server import AioHttpServerInstrumentor

AioHttpServerInstrumentor().instrument()


async def serve(order):
    app = web.Application()
    app.router.add_post("/orders/{tag}", order)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"listening on http://127.0.0.1:{runner.addresses[0][1]}", file=sys.stderr)
    shop.say_ready()
    await asyncio.Event().wait()
