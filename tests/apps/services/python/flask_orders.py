"""Flask with requests and psycopg, for gunicorn."""

import flask
import psycopg_pool
import requests
import shop
from opentelemetry.instrumentation.flask import FlaskInstrumentor
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor

PsycopgInstrumentor().instrument()
RequestsInstrumentor().instrument()

app = flask.Flask(__name__)
FlaskInstrumentor().instrument_app(app)

client = requests.Session()
database = psycopg_pool.ConnectionPool(
    shop.DATABASE, min_size=shop.POOL_SIZE, kwargs={"autocommit": True}, open=True
)
database.wait()
shop.say_ready()


@app.post("/orders/<tag>")
def order(tag):
    body = flask.request.get_data()
    stock = client.get(f"{shop.DOWNSTREAM}/stock/{tag}")
    with database.connection() as connection, connection.cursor() as cursor:
        cursor.execute(shop.query(tag))
        (row,) = cursor.fetchone()
    return body + stock.content + row.encode()
