"""The inventory service: records each reservation in a file, under a lock."""

import fcntl
import os

import web


def reserve(item: bytes) -> bytes:
    with open("reservations.log", "ab", buffering=0) as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        log.write(item + b"\n")
        os.fdatasync(log)
    return b"reserved"


if __name__ == "__main__":
    web.serve("inventory", "/reservations", reserve)
