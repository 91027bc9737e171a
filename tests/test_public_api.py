"""Public names stay for good. After adding one, run this file as a script to pin it."""

import doctest
import inspect
import pathlib

import pytest

import bridge

PINNED = pathlib.Path(__file__).with_name("public_api.txt")
REFERENCE = PINNED.parents[1] / "docs" / "reference.md"


def public(owner=bridge):
    for name in owner.__all__:
        value = getattr(owner, name)
        yield from (
            public(value) if inspect.ismodule(value) else [(f"{owner.__name__}.{name}", value)]
        )


def members(name, cls):
    own = {
        key for base in cls.__mro__ if base.__module__.startswith("bridge") for key in vars(base)
    }
    own |= set(getattr(cls, "__dataclass_fields__", ()))
    return [(f"{name}.{key}", getattr(cls, key, None)) for key in sorted(own) if key[0] != "_"]


def describe(name, value):
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return name

    def plain(parameter):
        is_literal = isinstance(parameter.default, str | int | float | None)
        default = parameter.default if is_literal or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return f"{name}{inspect.Signature(map(plain, inspect.signature(value).parameters.values()))}"


def listing():
    lines = []
    for name, value in public():
        is_built_by_users = inspect.isclass(value) and value not in (bridge.Model, bridge.Plan)
        lines.append(describe(name, value.__init__ if is_built_by_users else value))
        lines += (
            [describe(*member) for member in members(name, value)] if inspect.isclass(value) else []
        )
    return lines


def test_names_and_signatures_are_the_pinned_ones():
    assert listing() == PINNED.read_text().splitlines()


def test_every_public_name_is_in_the_reference_with_a_docstring():
    listed = {line.removeprefix("::: ") for line in REFERENCE.read_text().splitlines()}
    for name, value in public():
        assert name in listed or name.rpartition(".")[0] in listed - {"bridge"}, name
        assert value.__doc__, name


@pytest.mark.parametrize(("name", "value"), list(public()), ids=[name for name, _ in public()])
def test_every_public_name_has_an_example_that_runs(name, value, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    exec(REFERENCE.read_text().split("```")[1].removeprefix("python"), names)
    test = doctest.DocTestParser().get_doctest(value.__doc__, names, name, None, None)
    assert test.examples
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, clear_globs=False).failed  # A backend that it adds stays in use.


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")
