"""Ordinary code in which the span that the context holds is the wrong parent."""

import asyncio
import contextvars
import multiprocessing
import os
import threading

import telemetry
from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from telemetry import OPTIONAL, REQUIRED, mark, mark_for, root_name, span


def pool_job(owner):
    """Works for `owner`, then in a span of its own; returns what that adds to the journal."""
    telemetry.spans.clear()
    telemetry.marks.clear()
    mark_for(trace.SpanContext(*owner), OPTIONAL)
    with span("job", context=context.Context()):
        mark()
    return [telemetry.entry(own) for own in telemetry.spans], telemetry.marks


def forked_pool():
    def submit():
        ids = trace.get_current_span().get_span_context()
        spans, marks = pool.apply(pool_job, [(ids.trace_id, ids.span_id, False, ids.trace_flags)])
        telemetry.spans.extend(spans)
        telemetry.marks.extend(marks)

    with span("first request"):
        pool = multiprocessing.get_context("fork").Pool(2)
        submit()
    for index in range(4):
        with span(root_name(index)):
            submit()
    pool.close()
    pool.join()


def remote_span():
    header = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    with span("consumer"):
        token = context.attach(propagate.extract(header))
        mark()
        with span("message"):
            mark()
        context.detach(token)


async def ended_span():
    """A task keeps the context of the request that made it, after that request's end."""

    async def background():
        mark()

    with span("request"):
        task = asyncio.create_task(background())
    await task
    with span("ended early", end_on_exit=False) as current:
        mark()
        current.end()
        mark()


def record_only():
    with span("record-only request"):
        mark()


def unsampled_inside():
    with span("batch"):
        with span("unsampled message", context=context.Context()):
            mark()
        mark()


async def executors():
    """`to_thread` carries the context to the pool's thread, and `run_in_executor` does not."""
    loop = asyncio.get_running_loop()
    for index in range(4):
        with span(root_name(index)) as request:
            await asyncio.to_thread(mark)
            await loop.run_in_executor(None, mark_for, request.get_span_context(), OPTIONAL)


def outlived_span():
    """A thread's call is still under way when its span ends on another thread."""
    reader, writer = os.pipe()
    request = telemetry.tracer.start_span("request")

    def wait():
        with trace.use_span(request):
            mark_for(request.get_span_context(), REQUIRED)
            os.read(reader, 1)

    thread = threading.Thread(target=wait)
    thread.start()
    while not is_reading(thread, reader):
        thread.join(0.001)
    request.end()
    thread.join(0.01)
    os.write(writer, b"x")
    thread.join()


def is_reading(thread, descriptor):
    with open(f"/proc/self/task/{thread.native_id}/syscall") as call:
        return call.read().startswith(f"0 {descriptor:#x} ")


def simple_processor(url):
    """The inner span is exported while the outer one is current."""
    # Imported here, as no other scenario should wait for it.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    provider = telemetry.new_provider("exporting")
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{url}/v1/traces")))
    tracer = provider.get_tracer("scenarios")
    with tracer.start_as_current_span("request"):
        with tracer.start_as_current_span("query"):
            mark()
        mark()


def backdated_span():
    """A request's span can start with its time in a queue, before its worker was."""
    with span("request", start_time=1):
        mark()


def first_span_after_a_long_start():
    """The start-up makes many calls with a variable of its own set, and no span."""
    contextvars.ContextVar("precision").set(28)
    for _ in range(1500):
        os.getppid()
    for extra_calls in range(4):
        reader, writer = multiprocessing.Pipe()
        if os.fork() == 0:
            for _ in range(extra_calls):
                os.getppid()
            writer.send(pool_job((0, 0, False, trace.TraceFlags(0))))
            os._exit(0)
        spans, marks = reader.recv()
        telemetry.spans.extend(spans)
        telemetry.marks.extend(marks)
        os.wait()
