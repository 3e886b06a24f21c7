"""Like relay.py with gRPC, but on Flask, with threads and the blocking client."""

import itertools
import os
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import flask
import grpc
import shop
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient, GrpcInstrumentorServer

GrpcInstrumentorClient().instrument()
GrpcInstrumentorServer().instrument()

REQUESTS_PER_CLIENT = 40


def stock(tag, _):
    time.sleep(zlib.crc32(tag) % 8 / 1000)
    return tag


def new_client():
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(address, own_connection).unary_unary("/Stock/Get")


methods = {"Get": grpc.unary_unary_rpc_method_handler(stock)}
handlers = [grpc.method_handlers_generic_handler("Stock", methods)]
server = grpc.server(ThreadPoolExecutor(8), handlers)
address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
server.start()

clients, served = [new_client()], itertools.count(1)
clients[-1](b"warm-up")

app = flask.Flask(__name__)
FlaskInstrumentor().instrument_app(app)
shop.say_ready()


@app.post("/orders/<tag>")
def order(tag):
    body = flask.request.get_data()
    if next(served) % REQUESTS_PER_CLIENT == 0:
        clients.append(new_client())
    reply = clients[-1](tag.encode())
    os.path.exists(f"/kernspan-mark/{tag}")
    return body + reply
