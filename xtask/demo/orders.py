"""The orders service: orders.py INVENTORY_PORT. Reserves the item, then stores the order."""

import sqlite3
import sys
from contextlib import closing

import web
from opentelemetry.trace import SpanKind


def reserve(item: bytes) -> None:
    with web.tracer.start_as_current_span("POST inventory", kind=SpanKind.CLIENT):
        web.post(int(sys.argv[1]), "/reservations", item)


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
