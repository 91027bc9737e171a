"""Writing a function's header."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools

from bridge._translate.edits import reads
from bridge._translate.hoisting import transforms
from bridge._translate.hoisting.dialect import Unsupported
from bridge._translate.hoisting.printer import Printer
from bridge._translate.hoisting.printing import call_text
from bridge._translate.hoisting.program import Unit
from bridge._translate.hoisting.syntax import defaults, last_name, parameters
from bridge._translate.source import MISSING
from bridge._translate.values import Unspellable

# These make a Haiku function pure, which its NNX class has no need of.
_TRANSFORMS = ("transform", "transform_with_state", "without_apply_rng")
# They only told the old framework how to treat a method.
_MARKS = ("compact", "nowrap", "transparent", "name_like", "compact_name_scope", "named_call")


@dataclasses.dataclass
class Parameter:
    """Attributes: stars: `*` or `**` for one that collects the rest."""

    name: str
    annotation: str = ""
    default: str | None = None
    stars: str = ""
    is_keyword: bool = False
    comment: str = ""

    def text(self, is_annotated: bool = True) -> str:
        annotation = f": {self.annotation}" if self.annotation and is_annotated else ""
        default = "" if self.default is None else f" = {self.default}"
        return f"{self.stars}{self.name}{annotation}{default}"


def annotation(printer: Printer, node: ast.expr | None) -> str:
    """It is left out if it names something that the written package cannot have."""
    if node is None:
        return ""
    scope = printer.scope
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value if node.value == getattr(scope.owner, "name", None) else ""
    known = (
        scope.definition.namespace.get(n, MISSING) is not MISSING or hasattr(builtins, n)
        for n in reads(node)
    )
    strings = [
        n for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)
    ]
    if not all(known) or (strings and "Literal" not in reads(node)):
        return ""
    problems = scope.program.problems.setdefault(scope, [])
    count, text = len(problems), printer(node)
    if len(problems) > count:
        del problems[count:]
        return ""
    return text


def own_parameters(printer: Printer) -> list[Parameter]:
    scope, node = printer.scope, printer.scope.node
    plain = Printer(printer.context, scope)
    plain.first = printer.first[-2:] if not printer.in_constructor else []
    given, found = defaults(node), []
    lines = [arg.lineno for arg in parameters(node)]
    for arg in parameters(node):
        stars = "*" if arg is node.args.vararg else "**" if arg is node.args.kwarg else ""
        default = _default(plain, given[arg.arg]) if arg.arg in given else None
        is_alone = lines.count(arg.lineno) == 1 and node.lineno < arg.lineno < scope.body[0].lineno
        comment = scope.text.comments.get(arg.lineno, "") if is_alone else ""
        found.append(
            Parameter(
                arg.arg,
                annotation(plain, arg.annotation),
                default,
                stars,
                arg in node.args.kwonlyargs,
                comment,
            )
        )
    return found


def _default(printer: Printer, node: ast.expr) -> str:
    """A default is evaluated outside the function, where its own names mean nothing yet."""
    scope = printer.scope
    own, scope.locals = scope.locals, set()
    try:
        return printer(node)
    finally:
        scope.locals = own


def with_needs(given: list[Parameter], unit: Unit) -> list[Parameter]:
    """The old arguments, then the widths, then `rngs`."""
    added = [
        Parameter(
            n.name,
            f"{n.annotation} | None" if n.is_optional else n.annotation,
            "None" if n.is_optional else None,
            is_keyword=True,
        )
        for n in sorted(
            unit.needs.values(), key=lambda need: (need.name != "in_features", need.name)
        )
    ]
    added.append(Parameter("rngs", "nnx.Rngs", is_keyword=True))
    return [*(p for p in given if p.stars != "**"), *added, *(p for p in given if p.stars == "**")]


def listed(given: list[Parameter], is_annotated: bool = True) -> str:
    parts, has_star, has_default = [], False, False
    for p in given:
        is_late = has_default and p.default is None and not p.stars
        if (p.is_keyword or is_late) and not has_star:
            parts.append(("*", ""))
        has_star |= p.is_keyword or is_late or p.stars == "*"
        has_default |= p.default is not None
        parts.append((p.text(is_annotated), p.comment))
    if not any(comment for _, comment in parts):
        return ", ".join(text for text, _ in parts)
    return "\n" + "".join(f"    {text},  {comment}\n" for text, comment in parts)


def header(printer: Printer, given: list[Parameter], name: str | None = None) -> str:
    node = printer.scope.node
    if isinstance(node, ast.Lambda) and name is None:
        return f"lambda {listed(given, is_annotated=False)}"
    returns = annotation(printer, getattr(node, "returns", None))
    marks = [_decorator(printer, d) for d in getattr(node, "decorator_list", ())]
    text = f"def {name or printer.scope.name}({listed(given)}){f' -> {returns}' if returns else ''}"
    return "".join(f"@{mark}\n" for mark in marks if mark) + text


def _decorator(printer: Printer, node: ast.expr) -> str:
    scope = printer.scope
    kind = scope.kind_of(node)
    value = scope.resolve(getattr(node, "func", node))
    is_own = value is MISSING or printer.dialect.is_foreign(value)
    if kind in ("jit", "stack") or (last_name(node) in (*_MARKS, *_TRANSFORMS) and is_own):
        return ""
    try:
        if kind == "remat" and (scope.is_method or scope.role == "layer"):
            options, helper = (
                transforms.remat_options(printer, node),
                printer.helper("remat_method"),
            )
            return call_text("partial", [helper], options) if options else helper
        if kind == "scan" and isinstance(node, ast.Call) and value is functools.partial:
            return transforms.shared_scan(printer, node, len(parameters(scope.node)) - 2, [])
    except (Unsupported, Unspellable) as error:
        scope.refuse(node, str(error))
    return printer(node)
