"""Paired timings and peak memory."""

import gc
import json
import statistics
import subprocess
import sys
import time


def ratio(ours, theirs, repeats=15, calls=1):
    """The median of paired ratios of CPU time, taking turns to go first."""

    def seconds(function):
        gc.collect()  # Or a full collection that both sides have earned lands on one of them.
        start = time.process_time()
        for _ in range(calls):
            function()
        return time.process_time() - start

    ours(), theirs()
    pairs = [
        (seconds(ours), seconds(theirs)) if i % 2 else (seconds(theirs), seconds(ours))[::-1]
        for i in range(repeats)
    ]
    return statistics.median(a / b for a, b in pairs)


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def memory(field):
    """VmRSS or VmHWM of this process, in bytes. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def cost(function):
    """Seconds, and the peak of memory above where it stood."""
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = memory("VmRSS")
    seconds, _ = timed(function)
    return seconds, memory("VmHWM") - before


def start(*arguments):
    """This script again, in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", sys.argv[0], *map(str, arguments)], stdout=subprocess.PIPE
    )


def result_of(process):
    return json.loads(process.communicate()[0].splitlines()[-1])


def flops(function, *args):
    return function.lower(*args).compile().cost_analysis()["flops"]


def show(what, value, goal=""):
    print(f"{what:<62}{value:8.2f}  {goal}", flush=True)
