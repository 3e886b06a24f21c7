"""Many workers at once, each in nested spans, with every second trace unsampled."""

import asyncio
import contextvars
import threading

from opentelemetry import trace
from telemetry import OPTIONAL, mark, root_name, span

# Every worker sets these in its context.
variables = []
touch_dicts = False


def control():
    with span("control"):
        mark()


def probe():
    """Makes a call for a test that waits for tracing to begin."""
    with span("probe"):
        mark(OPTIONAL)


def add_variables(count):
    variables.extend((contextvars.ContextVar(f"variable {n}"), n) for n in range(int(count)))


def add_namesakes():
    """Adds variables that bear the SDK's variable's name, and hold values of all sorts."""
    values = [None, 7, "text", {}, {"current-span-of-mine": object()}, {"user": "ada"}]
    variables.extend((contextvars.ContextVar("current_context"), value) for value in values)


def touch_span_dicts():
    """From now on, each span's attributes move out of the object into a real dictionary."""
    global touch_dicts
    touch_dicts = True


def four_marks():
    if touch_dicts:
        vars(trace.get_current_span())["note"] = "touched"
    for _ in range(4):
        mark()


def work(worker, traces):
    """Runs traces of 20 marks, and yields wherever another task may run."""
    for variable, value in variables:
        variable.set(value)
    for index in range(traces):
        with span(root_name(worker + index)):
            yield four_marks()
            with span("query"):
                yield four_marks()
                with span("fetch"):
                    yield four_marks()
                yield four_marks()
            yield four_marks()
        mark()


def threads(workers, traces):
    start = threading.Barrier(int(workers))

    def run(worker):
        start.wait()
        for _ in work(worker, int(traces)):
            pass

    pool = [threading.Thread(target=run, args=(worker,)) for worker in range(int(workers))]
    for thread in pool:
        thread.start()
    for thread in pool:
        thread.join()


async def tasks(workers, traces):
    async def run(worker):
        for _ in work(worker, int(traces)):
            await asyncio.sleep(0)

    await asyncio.gather(*(run(worker) for worker in range(int(workers))))
