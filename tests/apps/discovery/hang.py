"""hang.py FILE: every open of FILE waits, as on a dead file server, until this program ends.

It prints "ready", and answers each line of its input once another open is waiting.
"""

import ctypes
import os
import sys

FAN_CLASS_CONTENT = 4
FAN_MARK_ADD = 1
FAN_OPEN_PERM = ctypes.c_uint64(0x10000)
AT_FDCWD = -100
EVENT_BYTES = 24

libc = ctypes.CDLL(None, use_errno=True)
group = libc.fanotify_init(FAN_CLASS_CONTENT, os.O_RDONLY)
path = os.fsencode(sys.argv[1])
if group < 0 or libc.fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, path) < 0:
    raise OSError(ctypes.get_errno(), "this test needs CONFIG_FANOTIFY_ACCESS_PERMISSIONS")
print("ready", flush=True)
for _ in sys.stdin:
    os.read(group, EVENT_BYTES)
    print("done", flush=True)
