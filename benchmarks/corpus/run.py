"""Does `bridge.port` move weights between models that other people wrote?

    pip install ".[corpus]" && pip install --no-deps -r benchmarks/corpus/no_deps.txt
    python benchmarks/corpus/run.py --only llama --only vit/transformers/equimo

It needs Python 3.13. Each model is ported to itself with other weights, and each pair in both
directions. The status is 1 if a port is wrong, crashes or times out, if equal models are refused or
different ones accepted, or if `--check` finds another result in the file.
"""

import argparse
import os
import pathlib
import queue
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import section
from pairs import PAIRS
from ports import ports_of
from worker import Worker


def names_of(pair):
    return {pair.name, pair.model, pair.first, pair.second, pair.verdict}


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", action="append", metavar="NAME", help="a pair, model, package or verdict")
    add("--list", action="store_true", help="print the pairs, and run nothing")
    add("--jobs", type=int, default=1, help="how many ports run at once")
    add("--timeout", type=float, default=300, help="seconds for each port, with its building")
    add("--verbose", action="store_true", help="also print warnings and expected refusals")
    files = parser.add_mutually_exclusive_group().add_argument
    files("--write", type=pathlib.Path, metavar="FILE", help="record the results in the matrix")
    files("--check", type=pathlib.Path, metavar="FILE", help="compare them with the matrix")
    options = parser.parse_args()
    if unknown := set(options.only or ()).difference(*map(names_of, PAIRS)):
        parser.error(f"there is no {', '.join(sorted(unknown))}; --list prints the pairs")
    if (path := options.write or options.check) and not path.is_file():
        parser.error(f"there is no file {path}; `bridge matrix` writes one")
    if options.jobs < 1 or not options.timeout > 0:
        parser.error("--jobs and --timeout must be positive")
    return options


def outcomes(ports, jobs, timeout):
    """Each port's outcome and seconds, in order."""
    workers, idle = [Worker() for _ in range(jobs)], queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def timed(port):
        worker, start = idle.get(), time.monotonic()
        try:
            return worker.run(port, timeout), time.monotonic() - start
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(timed, ports)
    for worker in workers:
        worker.stop()


def main():
    options = parse()
    pairs = [pair for pair in PAIRS if not options.only or names_of(pair) & set(options.only)]
    if options.list:
        print("\n".join(f"{pair.name:48}{pair.verdict:11}{pair.reason}" for pair in pairs))
        return 0

    ports, results, failures = ports_of(pairs), {}, 0
    recorded = section.recorded(options.check) if options.check else {}
    runs = outcomes(ports, options.jobs, options.timeout)
    for port, (outcome, seconds) in zip(ports, runs, strict=True):
        results[port.row, port.column] = str(outcome)
        before = recorded.get((port.row, port.column), section.NOT_RUN)
        is_stale = options.check and before != str(outcome)
        fails = bool(is_stale or not port.is_met_by(outcome))
        failures += fails
        print(
            f"{'FAILS' if fails else 'ok':6}{seconds:6.1f} s  {port.row:44}{port.column:11}"
            f"{port.verdict:11}{outcome}{f' (in the file: {before})' if is_stale else ''}"
        )
        if outcome.details and (fails or options.verbose):
            print(textwrap.indent(outcome.details.rstrip(), " " * 8))
        sys.stdout.flush()
    if options.write:
        section.write(options.write, results)
    print(f"{len(ports) - failures} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
