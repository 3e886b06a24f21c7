"""Processes that are started in a span."""

import asyncio
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from opentelemetry import trace
from telemetry import OPTIONAL, REQUIRED, mark_path, root_name, span

SHELL = ["sh", "-c", 'cat "$0" 2>/dev/null; true']
OPEN_ARGUMENT = "import os, sys; os.path.exists(sys.argv[1])"


def path():
    return mark_path(trace.get_current_span().get_span_context(), REQUIRED)


def in_threads(count):
    def request(index):
        with span(root_name(index)):
            subprocess.run([*SHELL, path()], check=True)
            os.system(shlex.join([*SHELL, path()]))
            subprocess.run([sys.executable, "-S", "-c", OPEN_ARGUMENT, path()], check=True)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(request, range(int(count))))


async def in_tasks(count):
    async def request(index):
        with span(root_name(index)):
            await (await asyncio.create_subprocess_exec(*SHELL, path())).wait()

    await asyncio.gather(*map(request, range(int(count))))


def lingering():
    """The shell goes on during the next request."""
    script = 'cat "$0"; echo; read line; cat "$1"; true'
    with span("request"):
        later = mark_path(trace.INVALID_SPAN_CONTEXT, OPTIONAL)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        shell = subprocess.Popen(["sh", "-c", script, path(), later], **pipes)
        shell.stdout.readline()
    with span("next request"):
        shell.communicate()


def helper():
    """A request starts a helper, which works for another meanwhile. A second helper is its own."""
    command = ["sh", "-c", 'while read path; do cat "$path" 2>/dev/null; echo; done']
    with span("request"):
        shared = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        shared.stdin.write(f"{mark_path(trace.INVALID_SPAN_CONTEXT, OPTIONAL)}\n".encode())
        shared.stdout.readline()
        subprocess.run(command, input=f"{path()}\n".encode(), capture_output=True, check=True)
    shared.communicate()
