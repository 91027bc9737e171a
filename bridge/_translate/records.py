"""Classes that hold values but stand on a large library, written as small dataclasses.

A configuration's base class may read files and talk to a hub, and an output's base class may know
three frameworks. The model only reads their fields.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping

from bridge._translate.libraries import is_library
from bridge._translate.source import Definition

OUTPUT_BASE = '''\
class Output:
    """A result whose fields can also be read by key, or by position among those that are set."""

    def keys(self):
        return [name for name, value in vars(self).items() if value is not None]

    def to_tuple(self):
        return tuple(getattr(self, name) for name in self.keys())

    def __getitem__(self, key):
        return getattr(self, key) if isinstance(key, str) else self.to_tuple()[key]
'''


def is_output(cls: object) -> bool:
    return isinstance(cls, type) and dataclasses.is_dataclass(cls) and issubclass(cls, Mapping)


def is_configuration(cls: object) -> bool:
    """Whether a class is a bag of settings that can write itself out as a dict."""
    if not isinstance(cls, type) or is_library(cls.__module__):
        return False
    return (
        hasattr(cls, "to_dict")
        and not dataclasses.is_dataclass(cls)
        and not any("__call__" in vars(base) for base in cls.__mro__)
    )


def output_text(definition: Definition) -> str:
    lines = ["@struct.dataclass", f"class {definition.name}(Output):"]
    for field in dataclasses.fields(definition.value):
        default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
        lines.append(f"    {field.name}: Any{default}")
    return "\n".join(lines) + "\n"


def fields_read(instance: object, read: Collection[str]) -> dict[str, object]:
    """The settings of `instance` whose names are in `read`, in the constructor's order."""
    order = list(inspect.signature(type(instance).__init__).parameters)
    found = {}
    for name in sorted(read, key=lambda n: (order.index(n) if n in order else len(order), n)):
        try:
            value = getattr(instance, name)
        except Exception:  # It is a name that the code reads from something else.
            continue
        if not name.startswith("__") and not inspect.ismethod(value):
            found[name] = value
    return found


def aliases(instance: object, fields: Mapping[str, object]) -> dict[str, str]:
    """The names that only give another setting, with that setting's name."""
    found = {}
    for name in fields.keys() - vars(instance).keys():
        for stored in (n for n, value in vars(instance).items() if value is fields[name]):
            changed, mark = copy.copy(instance), object()
            vars(changed)[stored] = mark
            try:
                if getattr(changed, name) is mark:
                    found[name] = stored
            except Exception:  # A property that computes with the setting.
                continue
    return dict(sorted(found.items()))


def settings(instance: object, read: Collection[str]) -> dict[str, object]:
    """The fields of the dataclass that stands for the class of `instance`, with its values."""
    other_names = aliases(instance, fields_read(instance, read))
    return fields_read(instance, {*read, *other_names.values()} - other_names.keys())


def default_of(instance: object) -> object:
    try:
        return type(instance)()
    except Exception:  # It has required arguments, so the example's values are the defaults.
        return instance


def configuration_text(
    instance: object, read: Collection[str], spell: Callable[[object], str]
) -> str:
    name, default = type(instance).__name__, default_of(instance)
    lines = ["@dataclasses.dataclass(unsafe_hash=True)", f"class {name}:"]
    lines += ['    """The settings that the model reads."""', ""]
    for field, value in settings(instance, read).items():
        kind = type(frozen(value))
        value = frozen(getattr(default, field, value))
        annotation = kind.__name__ if kind in (bool, int, float, str, tuple) else "Any"
        if value is None and annotation != "Any":
            annotation += " | None"
        text = spell(value)
        if isinstance(value, dict) or is_configuration(type(value)):
            text = f"dataclasses.field(default_factory=lambda: {text}, hash=False)"
        lines.append(f"    {field}: {annotation} = {text}")
    for alias, stored in aliases(instance, fields_read(instance, read)).items():
        lines += ["", "    @property", f"    def {alias}(self):", f"        return self.{stored}"]
    return "\n".join(lines) + "\n"


def frozen(value: object) -> object:
    if type(value) is list or type(value) is tuple:
        return tuple(map(frozen, value))
    return value


def attributes_read(text: str) -> set[str]:
    """Every name that `text` reads as an attribute, also with `getattr` and `hasattr`."""
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            found.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            found |= {str(a.value) for a in node.args[1:2] if isinstance(a, ast.Constant)}
    return {name for name in found if isinstance(name, str)}
