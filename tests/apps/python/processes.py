"""Servers that are more than one process."""

import ctypes
import multiprocessing
import os
import subprocess

import oracle
import telemetry

SYS_CLONE3 = 435
CLONE_INTO_CGROUP = 1 << 33
SIGCHLD = 17

workers = []


def work(requests):
    # So that it ends when its parent is killed.
    for parents_end in workers:
        parents_end.close()
    while requests.recv():
        del telemetry.spans[:], telemetry.marks[:]
        oracle.control()
        requests.send(([telemetry.entry(span) for span in telemetry.spans], telemetry.marks))


def fork_workers(count):
    for _ in range(int(count)):
        ours, theirs = multiprocessing.Pipe()
        workers.append(ours)
        multiprocessing.get_context("fork").Process(target=work, args=[theirs], daemon=True).start()


def ask_each_worker():
    for worker in workers:
        worker.send(True)
        spans, marks = worker.recv()
        telemetry.spans.extend(spans)
        telemetry.marks.extend(marks)


def converse_with_shell():
    """In one span, has a shell open the file that each line names, until an empty line."""
    script = 'while read -r path; do true < "$path"; echo done; done 2> /dev/null'
    with telemetry.span("conversation"):
        shell = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, text=True, bufsize=1)
        print("done", flush=True)
        while path := input():
            print(path, file=shell.stdin)
        shell.communicate()


def go_on_in_child(cgroup):
    """Starts a copy of this process in a cgroup. The copy answers from now on."""
    # struct clone_args: flags first, exit_signal fifth, cgroup last.
    arguments = (ctypes.c_uint64 * 11)(CLONE_INTO_CGROUP, 0, 0, 0, SIGCHLD)
    arguments[10] = os.open(cgroup, os.O_RDONLY)
    size = ctypes.c_size_t(ctypes.sizeof(arguments))
    ctypes.pythonapi.PyOS_BeforeFork()
    child = ctypes.PyDLL(None, use_errno=True).syscall(SYS_CLONE3, arguments, size)
    if child < 0:
        raise OSError(ctypes.get_errno(), "clone3")
    if child > 0:
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    ctypes.pythonapi.PyOS_AfterFork_Child()
