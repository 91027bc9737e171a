"""Ports of abstract models of Llama 3's shapes. Each runs in a process of its own, under a cap."""

import dataclasses
import json
import resource
import sys

from measure import memory, result_of, show, start, timed

GB = 1e9
PAIRS = 9  # One pair's ratio varies by a tenth either way.


def port(name, layers, cap, odd):
    resource.setrlimit(resource.RLIMIT_DATA, (int(cap * GB),) * 2)
    import jax.numpy as jnp
    import llamas

    import bridge

    shape = dataclasses.replace(llamas.SHAPES[name], layers=layers)
    source, target = llamas.abstract(shape, odd)

    def run():
        try:
            bridge.port(source, target, jnp.array([[1, 2, 3, 4]]), strict=True)
        except bridge.PortError as error:
            if odd is None:
                raise
            return error.report.first_divergence.target_index
        return None

    seconds, index = timed(run)
    return {"seconds": seconds, "peak": memory("VmHWM") / GB, "index": index}


def measured(*arguments):
    return result_of(start(json.dumps(arguments)))


if len(sys.argv) > 1:
    print(json.dumps(port(*json.loads(sys.argv[1]))))
else:
    pairs = [[measured("8B", layers, 4, None) for layers in (4, 32)] for _ in range(PAIRS)]
    few, many = sorted(pairs, key=lambda pair: pair[1]["seconds"] / pair[0]["seconds"])[PAIRS // 2]
    show("8B: peak memory, GB", many["peak"], "at most 4")
    times = f"({many['seconds']:.1f} s and {few['seconds']:.1f} s)"
    ratio = many["seconds"] / few["seconds"]
    show(f"8B: 32 layers / 4, the median of {PAIRS} pairs", ratio, f"at most 2 {times}")
    largest = measured("70B", 80, 12, None)
    show("70B: peak memory, GB", largest["peak"], f"at most 12 ({largest['seconds']:.0f} s)")
    refused = measured("8B", 32, 4, 17)
    cost = f"({refused['seconds']:.0f} s, {refused['peak']:.1f} GB)"
    show("8B, with another activation in layer 17: refused at", refused["index"], f"17 {cost}")
