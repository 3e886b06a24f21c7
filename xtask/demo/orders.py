"""The orders service: orders.py INVENTORY_PORT. Reserves the item, then stores the order."""

import sqlite3
import sys
from contextlib import closing
from http.client import HTTPConnection

import web
from opentelemetry import propagate
from opentelemetry.trace import SpanKind


def reserve(item: bytes) -> None:
    with web.tracer.start_as_current_span("POST inventory", kind=SpanKind.CLIENT):
        headers: dict[str, str] = {}
        propagate.inject(headers)
        with closing(HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=10)) as inventory:
            inventory.request("POST", "/reservations", item, headers)
            inventory.getresponse().read()


def store(item: bytes) -> None:
    with web.tracer.start_as_current_span("INSERT orders", kind=SpanKind.CLIENT):
        with closing(sqlite3.connect("orders.db", timeout=10)) as database, database:
            database.execute("INSERT INTO orders (item) VALUES (?)", [item.decode()])


def place_order(item: bytes) -> bytes:
    reserve(item)
    store(item)
    return b"placed"


if __name__ == "__main__":
    with closing(sqlite3.connect("orders.db")) as database:
        database.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
    web.serve("orders", "/orders", place_order)
