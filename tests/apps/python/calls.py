"""System calls with known arguments and results. Each group runs in a span named after it."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import socket
import subprocess
import sys
import threading
import time

from telemetry import mark, new_provider, span

CREATE = os.O_WRONLY | os.O_CREAT
held = []


def paths(*names):
    os.makedirs("sub/dir")
    directory = os.open("sub/dir", os.O_RDONLY)
    long_directory = os.path.join(os.getcwd(), *["d" * 199] * 10)
    os.makedirs(long_directory)
    cases = {
        "absolute": (os.path.abspath("absolute.txt"), None),
        "relative": ("sub/relative.txt", None),
        "dirfd": ("below.txt", directory),
        "long": (f"{long_directory}/long.txt", None),
        "non-utf-8": (b"caf\xe9.txt", None),
    }
    for name in names:
        path, base = cases[name]
        with span(name):
            descriptor = os.open(path, CREATE, dir_fd=base)
            os.write(descriptor, b"abc")
            os.close(descriptor)


def hold(path):
    held.append(os.open(path, CREATE))


def write_held():
    with span("held"):
        os.write(held[0], b"abc")


def reuse_descriptor():
    """One descriptor number stands for three files in turn; the nth gets n bytes."""
    with span("reuse"):
        descriptor = os.open("first", CREATE)
        os.write(descriptor, b"1")
        os.close(descriptor)
        # The next file may well get this one's inode number.
        os.unlink("first")
        assert os.open("second", CREATE) == descriptor
        os.write(descriptor, b"22")
        os.dup2(os.open("third", CREATE), descriptor)
        os.write(descriptor, b"333")


def peer(kind):
    """Sends 5 bytes and receives 3; answers with the server's port."""
    family, address = {
        "ipv4": (socket.AF_INET, ("127.0.0.1", 0)),
        "ipv6": (socket.AF_INET6, ("::1", 0)),
        "unix": (socket.AF_UNIX, os.path.abspath("server.sock")),
    }[kind]
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(address)
        server.listen()
        with span("client"):
            client.connect(server.getsockname())
            client.send(b"hello")
        with server.accept()[0] as accepted:
            accepted.send(b"bye")
            with span("client"):
                client.recv(100)
        return None if kind == "unix" else server.getsockname()[1]


def short_read():
    with open("data", "wb") as file:
        file.write(bytes(123))
    with span("read"):
        descriptor = os.open("data", os.O_RDONLY)
        os.read(descriptor, 4096)
    return descriptor


def failures():
    full = os.open("/dev/full", os.O_WRONLY)
    empty, _writer = os.pipe2(os.O_NONBLOCK)
    with socket.socket() as deaf, socket.socket() as client:
        deaf.bind(("127.0.0.1", 0))
        address = deaf.getsockname()
        cases = {
            "missing": lambda: os.open("missing", os.O_RDONLY),
            "empty": lambda: os.read(empty, 1),
            "full": lambda: os.write(full, b"abc"),
            "refused": lambda: client.connect(address),
        }
        for name, fail in cases.items():
            with span(name), contextlib.suppress(OSError):
                fail()
    return address[1]


def sleep(seconds):
    """Unlike time.sleep, this makes the same call in every release."""
    ctypes.CDLL(None).usleep(int(seconds * 1e6))


def waits():
    """Answers with the pid of the child that it waited for."""
    holder, waiter = os.open("lock", CREATE), os.open("lock", CREATE)
    fcntl.flock(holder, fcntl.LOCK_EX)
    release = threading.Thread(target=release_when_awaited, args=(holder,))
    release.start()
    with span("lock"):
        fcntl.flock(waiter, fcntl.LOCK_EX)
    release.join()
    with span("sleep"):
        sleep(0.03)
    child = os.posix_spawn("/bin/true", ["true"], {})
    with span("wait"):
        os.waitpid(child, 0)
    return child


def release_when_awaited(holder):
    flock = "73 "
    while True:
        with open(f"/proc/self/task/{os.getpid()}/syscall") as call:
            if call.read().startswith(flock):
                break
    time.sleep(0.03)
    os.close(holder)


def i386_getpid():
    """Makes call 20, which is getpid by the 32-bit table and writev by the 64-bit one."""
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("b814000000 cd80 c3"))  # mov eax, 20; int 0x80; ret
    call = ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
    with span("i386"):
        pid = call()
    assert pid == os.getpid()


def secrets(secret):
    left, right = socket.socketpair()
    with span("secrets"):
        with open("secrets", "w+b", buffering=0) as file:
            file.write(secret.encode())
            os.pread(file.fileno(), 100, 0)
        left.send(secret.encode())
        right.recv(100)
        subprocess.run(["/bin/true", secret], env={"TOKEN": secret}, check=True)


def exec_twice():
    with span("exec"):
        try:
            os.execv("missing", ["missing"])
        except FileNotFoundError:
            os.execv("/bin/true", ["true"])


def writes(count):
    descriptor = os.open("writes.log", CREATE)
    with span("writes"):
        for _ in range(int(count)):
            os.write(descriptor, b"1234567")


def fast_and_slow_sleeps():
    with span("sleeps"):
        for _ in range(3):
            for _ in range(50):
                sleep(0)
            sleep(0.02)


def two_providers():
    """Each span is named after its provider's service."""
    tracers = {name: new_provider(name).get_tracer("scenarios") for name in ("billing", "shipping")}
    for name, tracer in 2 * list(tracers.items()):
        with tracer.start_as_current_span(name):
            mark()


def block():
    """Stays in a call, inside a span, until the process is killed."""
    reader, _writer = os.pipe()
    with span("block"):
        print("done", flush=True)
        os.read(reader, 1)


def exit_mid_call():
    """Exits while another thread is in a call."""
    threading.Thread(target=block).start()
    sys.stdin.readline()
    os._exit(0)


def replace_process():
    command = os.environ["APP_SUCCESSOR"].splitlines()
    with span("exec"):
        os.execv(command[0], command)
