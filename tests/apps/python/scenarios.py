"""An application on the official SDK that does what a test asks of it.

With arguments, it runs that one scenario and exits. Otherwise it prints "ready", runs a scenario
for each line of its input, and answers each with a line that starts with "done". On its way out
it writes journal.json in the working directory.

A scenario is a function, named as `module.function`. With APP_LATE_IMPORT set, the SDK is not
imported until the first one runs.
"""

import asyncio
import importlib
import os
import sys


def run(name, *args):
    module, function = name.split(".")
    answer = getattr(importlib.import_module(module), function)(*args)
    return asyncio.run(answer) if asyncio.iscoroutine(answer) else answer


def main():
    if not os.environ.get("APP_LATE_IMPORT"):
        importlib.import_module("telemetry")
    if len(sys.argv) > 1:
        run(*sys.argv[1:])
    else:
        print("ready", flush=True)
        for line in sys.stdin:
            print("done", run(*line.split()) or "", flush=True)
    importlib.import_module("telemetry").write_journal()


if __name__ == "__main__":
    main()
