"""FastAPI with httpx and asyncpg, for uvicorn."""

import contextlib

import asyncpg
import fastapi
import httpx
import shop
from opentelemetry.instrumentation.asyncpg import AsyncPGInstrumentor
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor

AsyncPGInstrumentor().instrument()
HTTPXClientInstrumentor().instrument()


@contextlib.asynccontextmanager
async def lifespan(_):
    size = shop.POOL_SIZE
    async with (
        asyncpg.create_pool(shop.DATABASE, min_size=size, max_size=size) as database,
        httpx.AsyncClient(limits=httpx.Limits(max_connections=size), timeout=None) as client,
    ):
        shop.say_ready()
        yield {"database": database, "client": client}


app = fastapi.FastAPI(lifespan=lifespan)
FastAPIInstrumentor.instrument_app(app)


@app.post("/orders/{tag}")
async def order(tag: str, request: fastapi.Request):
    body = await request.body()
    stock = await request.state.client.get(f"{shop.DOWNSTREAM}/stock/{tag}")
    row = await request.state.database.fetchval(shop.query(tag))
    return fastapi.Response(body + stock.content + row.encode())
