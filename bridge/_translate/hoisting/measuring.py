"""The width of any array in a method, as an expression for `__init__`."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator
from typing import Any

from bridge._translate.hoisting import fitting
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.facts import Step, holds_arrays, is_array, width_of
from bridge._translate.hoisting.fitting import Samples, Term, Vocabulary, matching, needed
from bridge._translate.hoisting.flow import is_dynamic, is_measure
from bridge._translate.hoisting.layout import Layout
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.program import Site, Unit
from bridge._translate.hoisting.sites import arguments, used_sites
from bridge._translate.hoisting.syntax import (
    atom,
    bind,
    last_name,
    literal,
    own_attribute,
    parameters,
    unused_name,
)
from bridge._translate.hoisting.widths import Widths
from bridge._translate.source import MISSING

_SAME_ITEMS = ("list", "tuple", "reversed", "zip", "enumerate", "iter", "next")


class Measurer(Widths):
    """Each array's name `x` has a width variable `x_features`, and a list of arrays has a list.

    Attributes:
        aliases: Width variables that a branch has of its own, since it is not the one that counts.
        popped: The variable that took the width of what a `pop` returns.
    """

    def __init__(self, printer: Printer, unit: Unit, layout: Layout) -> None:
        super().__init__(printer, unit)
        self.layout = layout
        self.aliases: dict[str, str] = {}
        self.popped: dict[ast.AST, str] = {}
        self.parameters = [
            a.arg for a in parameters(self.scope.node) if a.arg in self.scope.dynamic
        ]

    def variable(self, name: str) -> str:
        taken = (
            self.scope.locals
            | set(getattr(self.unit.cls, "__dataclass_fields__", ()))
            | {"in_features"}
        )
        return self.aliases.get(name) or unused_name(f"{name.strip('_') or 'item'}_features", taken)

    def at_entry(self, name: str) -> str:
        """The width of one of the method's arguments."""
        values = self._entry_values(name)
        if any(not (v is None or is_array(v)) for v in values.values()):
            widths = {key: _widths_in(value) for key, value in values.items()}
        else:
            widths = {key: width_of(value) for key, value in values.items()}
        samples = [(a.steps[0], widths[a.key]) for a in self.scope.activations]
        known = [
            Term(lambda n=need: n.name, lambda s, n=need: n.values.get(s.activation.key, MISSING))  # type: ignore[misc]
            for need in self.unit.needs.values()
            if need.input and need.input[0] != self.scope.name and fitting.varies(samples)
        ]
        words = Vocabulary(self.scope, self.scope.node, samples)
        term = matching(samples, [*known, *words.convincing(samples)]) if samples else None
        if term is not None and not self.is_absent(name):
            return term.text()
        is_first = name == self.parameters[0] and not any(
            n.name == "in_features" for n in self.unit.needs.values()
        )
        wish = "in_features" if is_first else self.variable(name)
        need = needed(self.unit, (self.scope.name, name), wish, widths, is_input=True)
        need.is_optional = self.is_absent(name)
        return need.name

    def _entry_values(self, name: str) -> dict[Hashable, Any]:
        values: dict[Hashable, Any] = {}
        for activation in self.scope.activations:
            if values.get(activation.key) is None:
                values[activation.key] = activation.steps[0].names.get(name)
        return values

    def is_absent(self, name: str) -> bool:
        """Whether some layer is never given this argument."""
        return name in self.parameters and any(v is None for v in self._entry_values(name).values())

    def inputs(self, step: Step) -> list[Term]:
        names = [
            name
            for name, value in step.names.items()
            if is_array(value) and name in self.scope.locals
        ]
        return [self.term(ast.Name(name, ast.Load())) for name in names]

    def term(self, node: ast.expr) -> Term:
        return Term(lambda: self.width(node), lambda step: width_of(step.value(node)))

    def is_list(self, node: ast.expr) -> bool:
        values = self.scope.values(node)
        if not values and isinstance(node, ast.Name):
            return any(
                isinstance(v, ast.List | ast.Tuple | ast.ListComp)
                for _, v in self.scope.assignments(node)
            )
        return any(isinstance(value, list | tuple | dict) for value in values)

    def width(self, node: ast.expr, like: str | None = None, index: int | None = None) -> str:
        """Of an array, of each array in a list, or of the `index`th. `like` is tried first."""
        if index is not None and isinstance(node, ast.Tuple | ast.List):
            return self.width(node.elts[index], like)
        if (text := self._by_form(node, like)) is not None:
            return text if index is None else f"{atom(text)}[{index}]"
        samples = self.scope.samples(node)
        if index is not None:
            samples = [
                (step, value[index]) for step, value in samples if hasattr(value, "__getitem__")
            ]
        elif samples and isinstance(first := samples[0][1], list | tuple):
            items = (
                self.width(node, like, i) if is_array(v) else "None" for i, v in enumerate(first)
            )
            if len({len(value) for _, value in samples}) == 1:
                return f"[{', '.join(items)}]"
        widths = [(step, _widths_in(value)) for step, value in samples if holds_arrays(value)]
        return self._fitted(node, widths, like)

    def _by_form(self, node: ast.expr, like: str | None) -> str | None:
        if node in self.popped:
            return self.popped[node]
        if isinstance(node, ast.Name):
            return self.variable(node.id) if node.id in self.scope.locals else None
        if isinstance(node, ast.Constant):
            return "None" if node.value is None else None
        if isinstance(node, ast.Starred):
            return f"*{self.width(node.value)}"
        if isinstance(node, ast.List | ast.Tuple):
            return f"[{', '.join(map(self.width, node.elts))}]"
        if isinstance(node, ast.Dict) and all(node.keys):
            pairs = zip(node.keys, node.values, strict=True)
            return f"{{{', '.join(f'{self.printer(k or v)}: {self.width(v)}' for k, v in pairs)}}}"
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            loops = [
                f"{self.loop(g)}{''.join(f' if {self.printer(t)}' for t in g.ifs)}"
                for g in node.generators
            ]
            return f"[{self.width(node.elt)} {' '.join(loops)}]"
        if isinstance(node, ast.IfExp) and (test := self.test(node.test)) is not None:
            a, b = self.width(node.body, like), self.width(node.orelse, like)
            return a if a == b else f"{a} if {test()} else {b}"
        if (
            isinstance(node, ast.Subscript)
            and self.is_list(node.value)
            and not isinstance(node.value, ast.Call)
        ):
            return f"{atom(self.width(node.value))}[{self.printer(node.slice)}]"
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and self.is_list(node.left):
            return f"{self.width(node.left)} + {self.width(node.right)}"
        if (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Name)
            and node.func.id in _SAME_ITEMS
        ):
            parts = [
                self.width(a) if is_dynamic(self.scope, a) else self.printer(a) for a in node.args
            ]
            return f"{node.func.id}({', '.join(parts)})"
        return None

    def loop(self, node: ast.For | ast.comprehension) -> str:
        """A loop's header. One over arrays goes over their widths."""
        if not is_dynamic(self.scope, node.iter):
            return f"for {ast.unparse(node.target)} in {self.printer(node.iter)}"
        target = ast.parse(ast.unparse(node.target), mode="eval").body
        for name in (n for n in ast.walk(target) if isinstance(n, ast.Name)):
            name.id = self.variable(name.id) if name.id in self.scope.dynamic else name.id
        return f"for {ast.unparse(target)} in {self.width(node.iter)}"

    def _operands(self, node: ast.AST) -> Iterator[ast.expr]:
        """The arrays, and lists of them, that an expression is made from."""
        for child in ast.iter_child_nodes(node):
            if (
                is_measure(child)
                or isinstance(child, ast.Lambda)
                or (
                    child in self.scope.sites
                    and self.scope.sites[child].kind in ("layer", "reference")
                )
            ):
                continue
            is_literal = isinstance(child, ast.List | ast.Tuple | ast.Starred) or not isinstance(
                child, ast.expr
            )
            if is_literal or child is getattr(node, "func", None):
                yield from self._operands(child)
                continue
            assert isinstance(child, ast.expr)
            values = self.scope.values(child)
            if any(map(holds_arrays, values)) or (not values and is_dynamic(self.scope, child)):
                yield child

    def _fitted(self, node: ast.expr, samples: Samples, like: str | None) -> str:
        operands = sorted(
            self._operands(node),
            key=lambda n: like not in {getattr(m, "id", "") for m in ast.walk(n)},
        )
        arrays = [self.term(n) for n in operands if not self.is_list(n)]
        lists = [n for n in operands if self.is_list(n)]
        items = [self._item(n, "{}[0]", lambda widths: widths[0]) for n in lists]
        sums = [
            *(self.term(n) for n in self._operands(node) if not self.is_list(n)),
            *(self._item(n, "sum({})", sum) for n in lists),
        ]
        is_join = last_name(node) in ("concatenate", "concat", "hstack")
        joins = [fitting.total(sums)] if sums and is_join else []
        site = self.scope.sites.get(node)
        sites = (
            [site]
            if site
            else used_sites(self.scope, node.func, node)
            if isinstance(node, ast.Call)
            else []
        )
        own = [term for found in sites for term in self._of_layer(found, node)]
        if not samples:
            axis = (
                bind(node, ["arrays", "axis"]).named.get("axis")
                if isinstance(node, ast.Call)
                else None
            )
            for term in [*own, *(joins if literal(axis) == -1 else ()), *arrays]:
                return term.text()
            raise Unsupported("no example runs this, and its width cannot be told. Add an example")
        written = [n for n in ast.walk(node) if isinstance(n, ast.expr) and self._is_size(n, node)]
        sizes = [self._here(n) for n in reversed(written)]
        words = Vocabulary(self.scope, node, samples)
        is_constant = not fitting.varies(samples)
        likely = [*own, *joins, *arrays, *sizes, *words.convincing(samples), *items]
        if last_name(node) in ("reshape", "rearrange"):  # As when heads are merged.
            factors = [*sizes, *words.integers()]
            likely += [
                fitting.joined(k, "*", width)
                for width in arrays
                for k in factors
                if not is_constant or "head" in ast.unparse(self.scope.node)
            ]
        term = matching(samples, likely)
        if term is None and not sites:
            term = fitting.combined(
                samples,
                [*arrays, *sizes, *([] if is_constant else words.integers())][
                    : 2 if is_constant else None
                ],
            )
        elif term is None and not is_constant:
            term = fitting.combined(samples, [*own, *arrays])
            term = term or matching(
                samples, [self._telling(s, samples) for s in sites if s.units and s in self.holders]
            )
        if term is None and is_constant and fitting.is_integer(samples[0][1]):
            term = fitting.constant(int(samples[0][1]))
        if term is not None:
            return term.text()
        is_flat = last_name(node) in (
            "reshape",
            "ravel",
            "Flatten",
            "flatten",
        ) or "Flatten" in ast.unparse(node)
        return self.argument(node, "flat_features" if is_flat else "hidden_features", samples)

    def _telling(self, site: Site, samples: Samples) -> Term:
        values = dict(samples)
        return self.telling(site, Term(lambda: f"{self.holders[site]}.out_features", values.get))

    def _item(self, node: ast.expr, form: str, pick: Any) -> Term:
        def value(step: Step) -> Any:
            widths = _widths_in(step.value(node))
            return (
                pick(widths)
                if isinstance(widths, tuple) and widths and all(map(fitting.is_integer, widths))
                else MISSING
            )

        return Term(lambda: form.format(atom(self.width(node))), value)

    def _is_size(self, node: ast.expr, within: ast.expr) -> bool:
        """Whether it is the last entry of a shape, or a whole argument, and is an integer."""
        parent = self.scope.source.parents.get(node)
        items = getattr(parent, "elts", None) or getattr(parent, "args", None)
        is_last = isinstance(items, list) and node in items[-1:]
        is_given = is_last or isinstance(parent, ast.keyword | ast.Slice) or parent is within
        values = (
            self.scope.values(node)[:1] if is_given and not isinstance(node, ast.Starred) else []
        )
        return (
            bool(values)
            and fitting.is_integer(values[0])
            and values[0] > 0
            and not is_dynamic(self.scope, node)
        )

    def _here(self, node: ast.expr) -> Term:
        def value(step: Step) -> Any:
            steps = [s for s in step.activation.steps if s.time <= step.time and node in s.values]
            return steps[-1].values[node] if steps else step.value(node)

        return Term(lambda: self.printer(node), value)

    def _of_layer(self, site: Site, call: ast.expr) -> list[Term]:
        if site.kind in ("param", "state", "cache", "dropout"):
            return []
        if site.scope is not self.scope:
            assert isinstance(call, ast.Call)
            if site.stock is None or site.stock.out is None:
                return []
            text, widths = (
                f"{self.printer(call.func)}.{site.stock.width_attribute}",
                dict(self.scope.samples(call)),
            )
            return [Term(lambda: text, lambda step: width_of(widths.get(step)))]
        named = arguments(site).named
        if site.stock is None:
            measured = [self._here(n) for n in named.values() if ".shape" in ast.unparse(n)]
            inner = [
                s for n in ast.walk(site.node) if (s := self.scope.sites.get(n)) and s is not site
            ]
            return [*self.outputs(site), *measured, *(t for s in inner for t in self.outputs(s))]
        if site.stock.out in named:
            out = named[site.stock.out]
            return [self._here(out.elts[-1] if isinstance(out, ast.Tuple) else out)]
        if site.stock.out is not None and site in self.holders:
            widths = dict(self.scope.samples(call))
            return [
                Term(
                    lambda: f"{self.holders[site]}.{site.stock.width_attribute}",  # type: ignore[union-attr]
                    lambda step: width_of(widths.get(step)),
                )
            ]  # type: ignore[union-attr]
        inner = [s for n in ast.walk(site.node) if (s := self.scope.sites.get(n)) and s is not site]
        return [term for s in reversed(inner) for term in self.outputs(s)[:1]]

    def __call__(
        self, site: Site, name: str, values: dict[Hashable, Any], parameter: str | None
    ) -> str:
        """A width that a site's layer needs."""
        place = self.layout.places.get(site)
        if place is None:
            if not values:
                outer = [
                    s for n in self.scope.ancestors(site.node) if (s := self.scope.sites.get(n))
                ]
                return (
                    self(outer[0], name, {}, None) if outer else self.at_entry(self.parameters[0])
                )
            return super().__call__(site, name, values, parameter)
        call = place.call
        is_here = call is not None and self.scope.statement_of(call) is place.statement
        is_here = is_here and not isinstance(
            place.statement, ast.For | ast.If | ast.While | ast.With
        )
        given = self._arguments(site, call, parameter) if call is not None else []
        samples = []
        for made in (made for made in site.made if made.key in values):
            step: Step | None = made.step
            if self.scope.statement_of(site.node) is not place.statement:
                later = (s for s in made.step.activation.steps if s.time > made.step.time)
                step = next((s for s in later if s.node is place.statement), None)
            samples += [(step, values[made.key])] if step else []
        if not samples:
            arrays = (
                given
                or [
                    n
                    for n in ast.walk(place.statement)
                    if isinstance(n, ast.Name) and n.id in self.scope.dynamic
                ][-1:]
            )
            return self.width(arrays[0]) if arrays else self.at_entry(self.parameters[0])
        if (
            is_here
            and (term := matching(samples, [self._whole(node) for node in given])) is not None
        ):
            return term.text()
        return self.explained(site, place.statement if place.variable else site.node, name, samples)

    def _whole(self, node: ast.expr) -> Term:
        return Term(lambda: self.width(node), lambda step: _widths_in(step.value(node)))

    def _arguments(self, site: Site, call: ast.Call, parameter: str | None) -> list[ast.expr]:
        """The arrays that a layer is called with, the one for `parameter` first."""
        unit = site.units[0] if site.units else None
        method = unit and (unit.method("__call__") if unit.cls else unit.scopes[0])
        names = [a.arg for a in parameters(method.node) if a.arg != "self"] if method else []
        named = bind(call, names).named
        every = [*call.args, *(keyword.value for keyword in call.keywords)]
        arrays = [
            n
            for n in every
            if not isinstance(n, ast.Starred)
            and (is_dynamic(self.scope, n) or any(map(is_array, self.scope.values(n))))
        ]
        return [named[parameter], *arrays] if parameter in named else arrays

    def hole(self, node: ast.AST) -> str | None:
        """What `__init__` has in place of an expression that needs an array or a call."""
        scope = self.scope
        if (
            isinstance(node, ast.Subscript)
            and last_name(node.value) == "shape"
            and self._measures(node.value)
        ):
            array = _measured(node.value)
            ranks = {value.ndim for value in scope.values(array) if is_array(value)}
            index = {v for v in scope.values(node.slice) if isinstance(v, int)} or {
                literal(node.slice)  # type: ignore[arg-type]
            }
            if index == {-1} or (len(ranks) == 1 and index == {ranks.pop() - 1}):
                return self.width(array)
            if ast.unparse(node.slice) == "-1:":
                return f"({self.width(array)},)"
            name = (
                "shape"
                if isinstance(node.slice, ast.Slice)
                else "length"
                if index == {1}
                else "size"
            )
            return self.observed(node, name, scope.samples(node))
        if isinstance(node, ast.expr) and is_measure(node) and self._measures(node):
            array, values = _measured(node), scope.values(node)
            if last_name(node) == "len" and self.is_list(array):
                return f"len({self.width(array)})"
            if last_name(node) == "dtype":
                return self.printer.spell(values[0]) if values else "jnp.float32"
            if last_name(node) == "ndim" and len(set(values)) == 1:
                return str(values[0])
            return self.observed(
                node,
                f"{getattr(array, 'id', 'input').strip('_')}_{last_name(node)}",
                scope.samples(node),
            )
        is_read = isinstance(getattr(node, "ctx", None), ast.Load)
        if (
            is_read
            and (isinstance(node, ast.Name) or own_attribute(node))
            and is_dynamic(scope, node)
        ):
            assert isinstance(node, ast.expr)
            samples = scope.samples(node)
            if any(holds_arrays(value) for _, value in samples):
                raise Unsupported(
                    "a layer is made from this array, which NNX's constructor has not got"
                )
            return self.observed(last_name(node), last_name(node), samples)
        return None

    def hole_in_shape(self, node: ast.expr) -> Any:
        """For `x.shape` or a slice of it: `x`, and whether its last axis is the last entry."""
        part = node.slice if isinstance(node, ast.Subscript) else None
        shape = vars(node)["value"] if part is not None else node
        if last_name(shape) != "shape" or not self._measures(shape):
            return None
        return _measured(shape), part is None or (isinstance(part, ast.Slice) and not part.upper)

    def _measures(self, node: ast.expr) -> bool:
        return is_measure(node) and is_dynamic(self.scope, _measured(node))

    def observed(self, key: Hashable, name: str, samples: Samples) -> str:
        if not samples:
            raise Unsupported("no example runs this, and it needs the input's size. Add an example")
        node = samples[0][0].node
        words = Vocabulary(self.scope, node, samples)
        known = [
            Term(lambda n=need: n.name, lambda s, n=need: n.values.get(s.activation.key, MISSING))  # type: ignore[misc]
            for need in self.unit.needs.values()
            if fitting.varies(samples)
        ]
        widths = self.inputs(samples[0][0]) if fitting.varies(samples) else []
        term = matching(samples, [*words.convincing(samples), *known, *widths])
        return term.text() if term else self.argument(key, name, samples)

    def test(self, node: ast.expr) -> Any:
        """A function that gives a condition's text, or `None` if only a call can decide it."""
        if isinstance(node, ast.BoolOp):
            parts = [self.test(value) for value in node.values]
            is_and = isinstance(node.op, ast.And)
            if not all(parts):
                return None
            word = " and " if is_and else " or "
            return lambda: word.join(
                f"({part()})" if isinstance(v, ast.BoolOp) else part()
                for part, v in zip(parts, node.values, strict=True)
            )
        if isinstance(node, ast.Compare) and len(node.ops) == 1:
            left, right = node.left, node.comparators[0]
            if isinstance(left, ast.Name) and literal(right) is None and self.is_absent(left.id):
                word = "is" if isinstance(node.ops[0], ast.Is | ast.Eq) else "is not"
                return lambda: f"{self.variable(left.id)} {word} None"
            if all(last_name(side) == "shape" and self._measures(side) for side in (left, right)):
                return lambda: self._shapes_differ(node, _measured(left), _measured(right))
        if is_dynamic(self.scope, node, or_modal=True):
            return self._by_instance(node)
        sizes = [n for n in ast.walk(node) if isinstance(n, ast.expr) and self._measures(n)]
        if any(
            last_name(n) in ("ndim", "dtype")
            or (last_name(n) == "shape" and last_name(self.scope.source.parents[n]) == "len")
            for n in sizes
        ):
            return None
        return lambda: self.printer(node)

    def _by_instance(self, node: ast.expr) -> Any:
        """A test of shapes that always goes one way for each layer is for its maker to decide."""
        samples = [(step, bool(v)) for step, v in self.scope.samples(node) if isinstance(v, bool)]
        sides = {(step.activation.key, value) for step, value in samples}
        is_steady = len(sides) == len({key for key, _ in sides})
        is_of_shapes = isinstance(node, ast.Compare) and any(map(is_measure, ast.walk(node)))
        if not (is_of_shapes and is_steady and fitting.varies(samples)):
            return None
        is_same = isinstance(vars(node)["ops"][0], ast.Eq)
        return lambda: self.argument(node, "keeps_shape" if is_same else "changes_shape", samples)

    def _shapes_differ(self, node: ast.Compare, a: ast.expr, b: ast.expr) -> str:
        """Two arrays differ in shape if their widths do, or if a stride came between them."""
        is_same = isinstance(node.ops[0], ast.Eq)
        samples = [(step, value != is_same) for step, value in self.scope.samples(node)]
        narrow = [(s, v) for s, v in samples if width_of(s.value(a)) == width_of(s.value(b))]
        text = f"{self.width(a)} != {self.width(b)}"
        strides = []
        for site in (
            s
            for s in self.scope.sites.values()
            if s.kind != "param" and s.node.lineno < node.lineno
        ):
            for name, stride in arguments(site).named.items():
                if "stride" in name and literal(stride) is ...:
                    strides.append(stride)
        for stride in strides[:1]:
            one = next(
                (
                    1 if isinstance(v, int) else (1,) * len(v)
                    for v in self.scope.values(stride)
                    if v
                ),
                1,
            )
            form = "{} != 1" if one == 1 else f"tuple({{}}) != {one}"
            if matching(narrow, [fitting.expression(form.format(ast.unparse(stride)))]) is not None:
                text, narrow = f"{text} or {form.format(self.printer(stride))}", []
        if any(value for _, value in narrow):
            words = Vocabulary(self.scope, node, narrow)
            term = matching(narrow, words.conditions())
            text = (
                f"{text} or {term.text()}"
                if term
                else self.argument(node, "changes_shape", samples)
            )
        return f"not ({text})" if is_same else text


def _measured(node: ast.expr) -> ast.expr:
    return node.args[0] if isinstance(node, ast.Call) else vars(node)["value"]


def _widths_in(value: Any) -> Any:
    return tuple(map(_widths_in, value)) if isinstance(value, list | tuple) else width_of(value)
