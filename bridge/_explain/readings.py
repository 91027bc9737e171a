"""What one model does in a stretch, read off its nodes: masks, windows, activations and so on."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from bridge._check.findings import Stretch
from bridge._check.settings import gelu_name
from bridge._graph import kernels
from bridge._graph.domains import is_wrap
from bridge._graph.evaluate import Run
from bridge._graph.nodes import Kind, Node, ancestors, literals_of, only_moves, scalar_of, unmoved
from bridge._graph.normal import as_written

# What each node was read as, in order.
Found = dict[Node, Any]

_CURVES = {
    "tanh": "tanh",
    "logistic": "sigmoid or SiLU",
    "erf": "erf",
    "erfc": "erf",
    "expm1": "ELU",
    "log1p": "softplus",
    "sin": "sine",
    "abs": "abs",
}
_WINDOW = {
    "padding": "padding",
    "window_strides": "stride",
    "window_dimensions": "window",
    "lhs_dilation": "input dilation",
    "rhs_dilation": "dilation",
    "feature_group_count": "groups",
}
_OPERATIONS = {
    **{"add": "a sum", "sub": "a difference", "mul": "a product", "div": "a division"},
    **{"neg": "a change of sign", "max": "a maximum", "min": "a minimum", "select_n": "a choice"},
    **{"reduce_sum": "a sum over an axis", "reduce_max": "a maximum over an axis"},
    **{"dot_general": "a matrix product", "conv_general_dilated": "a convolution"},
    **{"integer_pow": "a power", "pow": "a power", "rsqrt": "an inverse root", "sqrt": "a root"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{
        "while": "a loop",
        "gelu_gate": "a GELU",
        "logistic": "a sigmoid",
        "convert_element_type": "a conversion",
    },
}


def _plain(value: Any) -> Any:
    """Without NumPy's integers, which print with their type."""
    return tuple(map(_plain, value)) if isinstance(value, tuple | list) else int(value)


def _written(node: Node) -> list[float]:
    """The literals among a node's operands, as the user wrote them."""
    leaves = (unmoved(each) for each in node.inputs if scalar_of(each) is not None)
    numbers = zip(leaves, literals_of(node), strict=True)
    return [
        as_written(n, leaf.dtype) if leaf.is_float and math.isfinite(n) else n
        for leaf, n in numbers
    ]


class Reading:
    """Each property maps the nodes at which the model does that thing to a few words or numbers.

    Attributes:
        steps: The operations that compute, as opposed to moving values or making constants.
        depth: How many of those lead up to each node.
    """

    def __init__(self, stretch: Stretch, values: Run, random: Collection[Node]) -> None:
        self.nodes, self.start, self._values = stretch.nodes, stretch.start, values
        self.steps = [
            n
            for n in self.nodes
            if n.kind is not Kind.CONSTANT
            and n not in random
            and n.inputs
            and not n.moved
            and n.op not in ("cast", "apply", "result")
        ]
        # Masks, positions and what is made of them are not the flow of data through the model.
        self._flow = {node for node in self.start if self._carries_data(node)}
        self.depth: dict[Node, int] = {}
        for node in self.nodes:
            is_leaf = node.op == "input" and self._carries_data(node)
            if node not in random and (
                is_leaf or node.kind is Kind.ACTIVATION or not self._flow.isdisjoint(node.inputs)
            ):
                self._flow.add(node)
            below = max((self.depth.get(each, 0) for each in node.inputs), default=0)
            self.depth[node] = below + (node in self._flow and node in self.steps and node.is_float)

    def _carries_data(self, node: Node) -> bool:
        reals = (x for x in ancestors([node]) if x.op == "input" and x.is_float)
        return node.kind is Kind.ACTIVATION or any(
            len(np.unique(self._values.value(x))) > 2 for x in reals
        )

    @property
    def first(self) -> Node | None:
        """Where the stretch starts to compute with the data."""
        computing = [node for node in self.steps if node in self._flow]
        moving = [node for node in self.nodes if node in self._flow and node.inputs]
        return next(iter(computing or moving or self.start[-1:] or self.nodes[-1:]), None)

    @property
    def last_shared(self) -> Node | None:
        """Where the other model does something that this one leaves out."""
        return next((node for node in reversed(self.start) if node in self._flow), self.first)

    def _read(self, read: Any) -> Found:
        return {node: value for node in self.steps if (value := read(node)) is not None}

    @functools.cached_property
    def windows(self) -> Found:
        """A convolution's or pooling's settings, with the axes that it leaves alone left out."""

        def read(node: Node) -> dict[str, Any] | None:
            settings = {
                word: _plain(node.params[n]) for n, word in _WINDOW.items() if n in node.params
            }
            if node.op == "conv_general_dilated":
                return settings
            if not node.op.startswith("reduce_window"):
                return None
            columns = zip(settings["padding"], settings["stride"], settings["window"], strict=True)
            padding, stride, size = zip(
                *([c for c in columns if c != ((0, 0), 1, 1)] or [(0, 1, 1)]), strict=True
            )
            kind = node.op.rpartition("_")[2].replace("sum", "average")
            return {"pooling": f"{kind} pooling, window {size}, stride {stride}, padding {padding}"}

        return self._read(read)

    @functools.cached_property
    def pads(self) -> Found:
        return {
            node: tuple(pad[:2] for pad in _plain(node.params["padding_config"]) if any(pad))
            for node in self.nodes
            if node.op == "pad" and Kind.DATA in node.kind
        }

    @functools.cached_property
    def heads(self) -> Found:
        """The size and the count, over the batch, of the heads in a product of two activations."""

        def read(node: Node) -> tuple[int, int] | None:
            if node.op != "dot_general" or any(x.kind is not Kind.ACTIVATION for x in node.inputs):
                return None
            batch, _, summed = kernels.dot_axes(node.params, 0, len(node.inputs[0].shape))
            return math.prod(node.inputs[0].shape[i] for i in summed), math.prod(
                node.inputs[0].shape[i] for i in batch
            )

        return self._read(read)

    @functools.cached_property
    def curves(self) -> Found:
        def read(node: Node) -> str | None:
            if Kind.DATA not in node.kind or not node.inputs[0].is_float:
                return None
            is_variance = any(x.op == "sub" for x in node.inputs)
            if node.op == "max" and literals_of(node) == [0.0] and not is_variance:
                return "ReLU"
            if node.op in ("ge", "gt") and literals_of(node) == [0.0] and Kind.WEIGHTS in node.kind:
                return "a rectifier with a slope"
            return gelu_name(node) if node.op == "gelu_gate" else _CURVES.get(node.op)

        return {
            node: name for node, name in self._read(read).items() if node not in self._soft_limits
        }

    @functools.cached_property
    def _soft_limits(self) -> Found:
        """`c * tanh(x / c)`."""
        found = {}
        for node in self.steps:
            curve = next((x for x in map(unmoved, node.inputs) if x.op == "tanh"), None)
            if (
                node.op == "mul"
                and curve is not None
                and literals_of(node)
                and literals_of(unmoved(curve.inputs[0]))
            ):
                found[curve] = _written(node)[0]
        return found

    @functools.cached_property
    def limits(self) -> Found:
        def read(node: Node) -> float | None:
            is_limit = node.op in ("min", "max", "clamp") and node.is_float
            if not is_limit or any(x.params.get("role") for x in node.inputs):
                return None
            return next((n for n in reversed(_written(node)) if n and math.isfinite(n)), None)

        return {**self._read(read), **self._soft_limits}

    @functools.cached_property
    def roots(self) -> Found:
        """The epsilon of each norm."""

        def read(node: Node) -> float | None:
            if node.op not in ("sqrt", "rsqrt") and not (
                node.op == "pow" and literals_of(node) in ([0.5], [-0.5])
            ):
                return None
            inner = unmoved(node.inputs[0])
            return next(iter(_written(inner)), 0.0) if inner.op in ("add", "max") else 0.0

        return self._read(read)

    def _fixed_operands(self, node: Node) -> list[Node]:
        """Its operands that depend on no weights, and on no input but masks and integers."""
        if not node.is_float or node.op not in (
            "select_n",
            "mul",
            "add",
            "sub",
            "div",
            "dot_general",
        ):
            return []

        fixed = [
            x
            for x in node.inputs
            if x not in self._flow and Kind.WEIGHTS not in x.kind
            if x.size > 1 and scalar_of(x) is None and not is_wrap(x)
        ]
        varying = [x for x in node.inputs if x not in fixed and x.kind is not Kind.CONSTANT]
        return fixed if varying else []

    @functools.cached_property
    def _tables(self) -> dict[Node, np.ndarray]:
        found = {}
        for node in self.steps:
            for operand in self._fixed_operands(node)[:1]:
                if not any(x.op == "draw" or x.op == "random_bits" for x in ancestors([operand])):
                    found[node] = np.abs(
                        self._values.value(operand).astype(
                            np.result_type(self._values.value(operand), np.float32)
                        )
                    )
        return found

    def _is_mask(self, node: Node) -> bool:
        values = self._tables[node]
        is_made_of_tests = any(
            x.dtype == bool or x.op == "input"
            for operand in self._fixed_operands(node)
            for x in ancestors([operand])
        )
        is_binary = ((values == 0) | (values == 1) | (values >= kernels.SMALLEST_FILL)).all()
        return bool(is_binary and (is_made_of_tests or node.op != "dot_general"))

    @functools.cached_property
    def masks(self) -> Found:
        """The share of elements on the rarer side of each mask."""
        shares = {
            n: float((values == 0).mean()) for n, values in self._tables.items() if self._is_mask(n)
        }
        return {node: round(min(share, 1 - share), 9) for node, share in shares.items()}

    @functools.cached_property
    def positions(self) -> Found:
        """A summary of each table of other constants, and of the rows read from a learned one."""
        found: Found = {
            node: f"{np.sqrt(np.mean(values**2)):.3g} {values.mean():.3g}"
            for node, values in self._tables.items()
            if not self._is_mask(node)
        }
        for node in self.nodes:
            if (
                node.op == "gather"
                and Kind.WEIGHTS in node.kind
                and Kind.WEIGHTS not in node.inputs[1].kind
            ):
                is_computed = any(
                    x.op in ("iota", "cumsum") or (x.op == "constant" and x.size > 1)
                    for x in ancestors([node.inputs[1]])
                )
                if is_computed:
                    found[node] = repr(np.unique(self._values.value(node.inputs[1])).tolist())
        return found

    @functools.cached_property
    def are_waves(self) -> bool:
        """Whether the tables hold sines, as those of rotary and sinusoidal positions do."""
        return any(
            node.op == "gather"
            or 0 < self._tables[node].max() <= 1
            or any(x.op == "iota" for x in ancestors(self._fixed_operands(node)))
            for node in self.positions
        )

    @functools.cached_property
    def dropouts(self) -> Found:
        """The rate of each, and how many independent numbers it draws."""
        found = {}
        for node in self.nodes:
            behind = (
                ancestors([node], lambda n: n.op == "draw")
                if node.op in (*kernels.COMPARISONS, "floor")
                else []
            )
            draws = [x for x in behind if x.op == "draw"]
            if draws and all(x.op != "input" for x in behind):
                threshold = next(iter(_written(node) or _written(node.inputs[0])), 0.5)
                is_rate = draws[0].params["flipped"] and node.op != "floor"
                found[node] = round(threshold if is_rate else 1 - threshold, 4), draws[0].size
        return found

    @functools.cached_property
    def branches(self) -> Found:
        """Choices by a test on one number that the model computed, as `cond` makes."""
        return self._read(
            lambda n: (
                "a branch"
                if (
                    n.op == "select_n"
                    and unmoved(n.inputs[0]).size < n.size
                    and Kind.DATA in n.inputs[0].kind
                    and n not in self._tables
                    and not is_wrap(n.inputs[0])
                )
                or n.op == "while"
                else None
            )
        )

    @functools.cached_property
    def factors(self) -> Found:
        def read(node: Node) -> float | None:
            fixed = [
                i
                for i, x in enumerate(node.inputs)
                if x.kind is Kind.CONSTANT and unmoved(x).size == 1
            ]
            if (
                node.op not in ("mul", "div")
                or not node.is_float
                or fixed not in ([1], [0] if node.op == "mul" else [1])
            ):
                return None
            number = float(self._values.value(node.inputs[fixed[0]]).real.flat[0])
            return number if node.op == "mul" or not number else 1 / number

        return self._read(read)

    @functools.cached_property
    def literals(self) -> Found:
        def read(node: Node) -> str | None:
            is_named = any(unmoved(x).params.get("role") for x in node.inputs)
            if is_named or node in self.factors or is_wrap(node):
                return None
            return (
                next((f"{n:.4g}" for n in _written(node) if math.isfinite(n)), None)
                if node.op != "integer_pow" or node.params["y"] == 2
                else f"the power {node.params['y']}"
            )

        return self._read(read)

    @functools.cached_property
    def reductions(self) -> Found:
        return self._read(
            lambda n: (
                (n.inputs[0].shape, _plain(n.params.get("axes", (n.params.get("axis"),))))
                if n.op.startswith(("reduce_", "arg", "cum")) and "window" not in n.op
                else None
            )
        )

    @functools.cached_property
    def operations(self) -> Found:
        return self._read(
            lambda node: (
                None if only_moves(node) or is_wrap(node) else _OPERATIONS.get(node.op, node.op)
            )
        )

    @functools.cached_property
    def weights(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "weight" and node.is_float]
