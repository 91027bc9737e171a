"""Making mutants of one architecture, judging them without bridge, and then asking bridge."""

import itertools
import random
import re
import time
import warnings

import edits
import jax
import models
import numpy as np
from programs import Program, widened

import bridge

# The oracle runs every program in float64, so that neither rounding nor overflow counts. A mutant
# differs if its outputs move by this much of the largest, which float32 would show.
DIFFERS = 1e-4
# The inputs' and the weights' scale in each of the oracle's runs, and whether masks have holes.
_RUNS = [
    (1, 1, False),
    (1, 1, True),
    (10, 1, True),
    (0.01, 0.05, False),
    (1, 3, True),
    (1, 1, True),
]


class Trial:
    """A program in float32 or bfloat16, with the inputs on which the oracle runs its mutants."""

    def __init__(self, name, dtype):
        self.name, self.dtype = name, dtype
        self.architecture = models.build(name, dtype)
        self.program = Program(self.architecture)
        self.original = self.program.function()
        rng = np.random.default_rng(0)
        self._runs = [self._drawn(rng, *run) for run in _RUNS]
        self._expected = [self._run(self.program.function(None, True), run) for run in self._runs]
        inputs = range(len(self.program.names), self.program.first_made)
        self._live = self.program.depends_on(inputs) & self.program.depends_on(range(inputs.start))
        self._uses = self._weights_in_order()

    def _drawn(self, rng, input_scale, weight_scale, has_holes):
        def drawn(example, sort):
            if sort == "real":
                return input_scale * rng.standard_normal(example.shape)
            if sort == "token":
                return rng.integers(0, models.WORDS, example.shape)
            return rng.random(example.shape) < 0.7 if has_holes else example

        weights = {
            name: (weight_scale * array).astype(array.dtype)
            for name, array in self.architecture.weights.items()
        }
        pairs = zip(self.architecture.example, self.architecture.sorts, strict=True)
        return jax.tree.map(
            widened, (weights, *(drawn(x, sort).astype(x.dtype) for x, sort in pairs))
        )

    @staticmethod
    def _run(function, arguments):
        with jax.enable_x64():
            return np.concatenate([np.ravel(y) for y in function(*arguments)])

    def distance(self, function):
        """The largest difference from the original in any run, relative to the largest output."""
        worst = 0.0
        for run, expected in zip(self._runs, self._expected, strict=True):
            known = np.isfinite(expected)
            gaps = np.nan_to_num(np.abs(self._run(function, run) - expected)[known], nan=np.inf)
            worst = max(
                worst, float(gaps.max(initial=0) / np.abs(expected[known]).max(initial=1e-30))
            )
            if worst > 0.1:
                break
        return worst

    def _weights_in_order(self):
        """For each step that applies weights to the data, their names."""
        behind = {i: {name} for i, name in enumerate(self.program.names)}
        uses = {}
        for position, step in enumerate(self.program.steps):
            names = set().union(*(behind.get(x, ()) for x in step.operands if isinstance(x, int)))
            if step.results[0] not in self._live:
                behind.update(dict.fromkeys(step.results, names))
            elif names:
                uses[position] = names
        return uses

    def right_layers(self, changed):
        """Those whose weights are applied where the data first changes, or else the last before
        and the first after that place, along the flow of data."""
        steps = self.program.steps
        affected = self.program.depends_on(x for i in changed for x in steps[i].results)
        first = next(i for i, s in enumerate(steps) if s.results[0] in affected & self._live)
        before, after = (
            self.program.leading_to(steps[first].results),
            self.program.depends_on(steps[first].results),
        )
        near = [i for i in self._uses if steps[i].results[0] in before][-1:]
        if first not in self._uses:
            near += [i for i in self._uses if steps[i].results[0] in after][:1]
        names = {name for i in near for name in self._uses[i]}
        if len(changed) > 1:  # Two weights were exchanged, and either one is the place.
            names |= {
                self.program.names[x]
                for i in changed
                for x in steps[i].operands
                if isinstance(x, int) and x < len(self.program.names)
            }
        return set(map(layer_of, names))

    def _fits(self, step):
        """Whether an edited step still gives arrays of the right shapes and types."""
        specs = [
            jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(self.program.type_of, step.operands)
        ]
        try:
            found = jax.eval_shape(step.run or (lambda *operands: step.apply(operands)), *specs)
        except Exception:
            return False
        wanted = [self.program.types[i] for i in step.results]
        return [(t.shape, t.dtype) for t in jax.tree.leaves(found)] == [
            (t.shape, t.dtype) for t in wanted
        ]

    def _edits(self, kind, rng):
        """Those of one kind, in random order."""
        program = self.program
        if kind is edits.exchanged:
            read = {x for step in program.steps for x in step.operands if isinstance(x, int)}
            weights = [i for i in range(len(program.names)) if i in read]
            pairs = [
                (a, b)
                for a, b in itertools.combinations(weights, 2)
                if program.types[a] == program.types[b]
            ]
            for a, b in rng.sample(pairs, len(pairs)):
                yield f"{program.names[a]} with {program.names[b]}", edits.exchanged(program, a, b)
            return
        options = [
            (i, *each) for i, step in enumerate(program.steps) for each in kind(program, step)
        ]
        for i, words, step in rng.sample(options, len(options)):
            if self._fits(step):
                yield f"step {i}, {step.name}: {words}", {i: step}

    def mutants(self, seed):
        """Those whose own outputs differ from the original's, taking the kinds in turn."""
        rng = random.Random(f"{self.name} {self.dtype} {seed}")
        kinds = {
            kind.__name__: self._edits(kind, rng) for kind in (*edits.MUTATIONS, edits.exchanged)
        }
        for turn in itertools.zip_longest(*kinds.values()):
            for kind, edit in zip(kinds, turn, strict=True):
                if (
                    edit is not None
                    and self.distance(self.program.function(edit[1], True)) > DIFFERS
                ):
                    yield self._record(kind, edit[0]), edit[1]

    def rewrites(self, seed):
        """Every other one changes three steps at once."""
        options = self._edits(edits.respelt, random.Random(f"{self.name} {self.dtype} {seed}"))
        for count in itertools.cycle((1, 3)):
            if not (chosen := list(itertools.islice(options, count))):
                return
            changed = {i: step for _, edit in chosen for i, step in edit.items()}
            yield self._record("rewrite", "; ".join(words for words, _ in chosen)), changed

    def _record(self, kind, words):
        return {"model": self.name, "dtype": self.dtype, "kind": kind, "edit": words}

    def checked(self, record, changed):
        """The record, with bridge's verdict on the original against the edited program."""
        weights, start = self.architecture.weights, time.perf_counter()
        pair = [bridge.view(f, weights) for f in (self.original, self.program.function(changed))]
        with warnings.catch_warnings(action="ignore"):
            report = bridge.compare(*pair, *self.architecture.example)
        found = report.first_divergence
        path = found.target_path if found else None
        if found is None and report.warnings:
            path = next(
                iter(re.findall(r'(?:target|source): "?([^\s;"]+)', report.warnings[0])[-1:]), None
            )
        return {
            **record,
            "verdict": "refused" if not report.ok else "warned" if report.warnings else "silent",
            "said": found.cause if found else "; ".join(report.warnings),
            "path": path,
            "right": sorted(self.right_layers(changed)),
            "placed": path is not None and layer_of(path.strip('"')) in self.right_layers(changed),
            "seconds": time.perf_counter() - start,
        }


def layer_of(name):
    """The module that holds a weight, such as `layer/0/attention/query` for its kernel or bias."""
    parts = [
        part for part in name.split("/") if part not in ("params", "state", "batch_stats", "~")
    ]
    return "/".join(parts[: -2 if "_ema" in name else -1])
