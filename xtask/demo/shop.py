"""Starts the two services, places orders from several customers at once, and stops them."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import web

CUSTOMERS = 4
ORDERS_EACH = 50
SECONDS_BETWEEN_ORDERS = 0.08


@contextmanager
def service(script: str, folder: str, *arguments: str) -> Iterator[int]:
    """Runs a service in `folder`, and gives its port."""
    command = [sys.executable, str(Path(__file__).resolve().with_name(script)), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe) as process:
        assert process.stdout is not None
        yield int(process.stdout.readline())


def place_orders(port: int) -> None:
    for _ in range(ORDERS_EACH):
        web.post(port, "/orders", b"teapot")
        time.sleep(SECONDS_BETWEEN_ORDERS)


def main() -> None:
    with (
        # /tmp is often in memory, where fsync has nothing to do.
        tempfile.TemporaryDirectory(prefix="shop-", dir="/var/tmp") as folder,
        service("inventory.py", folder) as inventory,
        service("orders.py", folder, str(inventory)) as orders,
        ThreadPoolExecutor(CUSTOMERS) as customers,
    ):
        list(customers.map(place_orders, [orders] * CUSTOMERS))


if __name__ == "__main__":
    main()
