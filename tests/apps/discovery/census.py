"""census.py PID: prints an agent's descriptors, its BPF links, and the entries of its hash maps."""

import ctypes
import os
import sys
from pathlib import Path

SYS_BPF = 321
MAP_GET_NEXT_KEY = 4
MAP_GET_FD_BY_ID = 14
HASH = "1"

libc = ctypes.CDLL(None)


def bpf(command, *words):
    attributes = (ctypes.c_uint64 * len(words))(*words)
    return libc.syscall(SYS_BPF, command, attributes, ctypes.c_size_t(8 * len(words)))


def entries(info):
    descriptor = bpf(MAP_GET_FD_BY_ID, int(info["map_id"]))
    assert descriptor >= 0, "cannot open the agent's map"
    key = ctypes.create_string_buffer(int(info["key_size"]))
    count = 0
    address = ctypes.addressof(key)
    while bpf(MAP_GET_NEXT_KEY, descriptor, address if count else 0, address) == 0:
        count += 1
    os.close(descriptor)
    return count


def descriptors():
    for path in Path(f"/proc/{sys.argv[1]}/fdinfo").iterdir():
        try:
            lines = path.read_text().splitlines()
        except OSError:  # closed meanwhile
            continue
        yield dict(line.split(":\t", 1) for line in lines if ":\t" in line)


infos = list(descriptors())
maps = {info["map_id"]: info for info in infos if info.get("map_type") == HASH}
print(len(infos), sum("link_id" in info for info in infos), sum(map(entries, maps.values())))
