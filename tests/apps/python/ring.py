"""As much of an io_uring as the scenarios need, on the bare system calls."""

import ctypes
import mmap
import os
import struct

SETUP, ENTER, REGISTER = 425, 426, 427
REGISTER_FILES = 2
GET_EVENTS, WAKE_POLLER = 1, 2
ENTRIES_OFFSET = 0x10000000
SQPOLL = 2

FSYNC, ACCEPT, CANCEL, CONNECT, OPENAT, CLOSE = 3, 13, 14, 16, 18, 19
READ, WRITE, SEND, RECV, SEND_ZC = 22, 23, 26, 27, 47
FIXED_FILE, LINK, ASYNC, SKIP_SUCCESS = 1, 4, 16, 64

libc = ctypes.CDLL(None, use_errno=True)


def syscall(*arguments):
    result = libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Ring:
    """Every operation has the same user_data, 0, so that nothing can tell them apart by it."""

    def __init__(self, size=64, flags=0):
        parameters = (ctypes.c_uint32 * 30)(0, 0, flags)
        self.descriptor = syscall(SETUP, size, ctypes.addressof(parameters))
        self.size, self.completion_size = parameters[:2]
        self.tail, self.array = parameters[11], parameters[16]
        self.completion_head, self.completion_tail = parameters[20:22]
        self.completions = parameters[25]
        self.queues = mmap.mmap(self.descriptor, self.array + 4 * self.size)
        self.words = memoryview(self.queues).cast("I")
        self.entries = mmap.mmap(self.descriptor, 64 * self.size, offset=ENTRIES_OFFSET)
        self.buffers = []

    def register(self, *descriptors):
        array = (ctypes.c_int * len(descriptors))(*descriptors)
        syscall(REGISTER, self.descriptor, REGISTER_FILES, ctypes.addressof(array), len(array))

    def queue(self, opcode, descriptor, data=None, *, flags=0, **fields):
        """`fields` are other members of struct io_uring_sqe."""
        address = 0
        if data is not None:
            self.buffers.append(ctypes.create_string_buffer(data))
            address = ctypes.addressof(self.buffers[-1])
        index = self.words[self.tail // 4] % self.size
        struct.pack_into(
            "BBHiQQIIQHHI16x",
            self.entries,
            64 * index,
            *(opcode, flags, fields.get("ioprio", 0), descriptor, fields.get("off", 0), address),
            *(fields.get("len", len(data or b"")), fields.get("op_flags", 0), 0, 0),
            *(fields.get("personality", 0), fields.get("file_index", 0)),
        )
        self.words[self.array // 4 + index] = index
        self.words[self.tail // 4] += 1

    def submit(self, *operation, **options):
        """Queues an operation, and submits all that are queued."""
        self.queue(*operation, **options)
        syscall(ENTER, self.descriptor, self.size, 0, WAKE_POLLER, 0, 0)

    def result(self):
        head = self.words[self.completion_head // 4]
        while head == self.words[self.completion_tail // 4]:
            syscall(ENTER, self.descriptor, 0, 1, GET_EVENTS, 0, 0)
        place = self.completions + 16 * (head % self.completion_size)
        (result,) = struct.unpack_from("8xi", self.queues, place)
        self.words[self.completion_head // 4] = head + 1
        return result

    def run(self, *operation, **options):
        self.submit(*operation, **options)
        return self.result()
