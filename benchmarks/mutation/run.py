"""Does the checker catch what is changed in real programs, and leave equal ones alone?

    python benchmarks/mutation/run.py --mutants 45 --rewrites 14 --log results.jsonl

The counts are for each architecture in each float type. It needs Transformers 4.57, and uses
eqx-zoo where that is installed. The status is 1 if a goal is missed.
"""

import argparse
import collections
import itertools
import json
import multiprocessing
import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import models
from trial import Trial

PLACED = 0.9


def results(task):
    name, dtype, options = task
    jax.config.update("jax_disable_most_optimizations", True)
    # Step by step, a mutant runs on the operations that its original has compiled already.
    with jax.disable_jit():
        trial = Trial(name, dtype)
        cases = itertools.chain(
            itertools.islice(trial.mutants(options.seed), options.mutants),
            itertools.islice(trial.rewrites(options.seed), options.rewrites),
        )
        return [trial.checked(*case) for case in cases]


def summary(records):
    mutants = [r for r in records if r["kind"] != "rewrite"]
    rewrites = [r for r in records if r["kind"] == "rewrite"]
    counts = collections.Counter(r["verdict"] for r in mutants)
    counts.update(mutants=len(mutants), placed=sum(r["placed"] for r in mutants))
    counts.update(rewrites=len(rewrites), alarms=sum(r["verdict"] != "silent" for r in rewrites))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--mutants", type=int, default=45)
    parser.add_argument("--rewrites", type=int, default=14)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=list(models.BUILDERS))
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--log", default=os.devnull, help="a file for one JSON line for each case")
    options = parser.parse_args()
    tasks = [
        (n, t, options) for n in options.only or models.BUILDERS for t in ("float32", "bfloat16")
    ]
    columns = ("mutants", "refused", "warned", "silent", "placed", "rewrites", "alarms")

    def show(name, records):
        print(f"{name:<24}", *(f"{summary(records)[column]:>9}" for column in columns), flush=True)

    print(" " * 24, *(f"{column:>9}" for column in columns))
    records = []
    context = multiprocessing.get_context("spawn")
    with context.Pool(options.processes, maxtasksperchild=1) as pool, open(options.log, "w") as log:
        for (name, dtype, _), found in zip(tasks, pool.imap(results, tasks), strict=True):
            records += found
            print(*map(json.dumps, found), sep="\n", file=log, flush=True)
            show(f"{name} {dtype}", found)
    for column in ("kind", "dtype"):
        for value in dict.fromkeys(r[column] for r in records):
            show(value, [r for r in records if r[column] == value])
    show("all", records)
    for record in records:
        if (record["verdict"] == "silent") != (record["kind"] == "rewrite"):
            print("Wrong:", record)
    total = summary(records)
    sys.exit(
        bool(total["silent"] or total["alarms"] or total["placed"] < PLACED * total["mutants"])
    )


if __name__ == "__main__":
    main()
