"""Gathering what a model uses into a package, with a file for each of its source files."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import pathlib
import re
import types
from collections.abc import Callable, Mapping

from bridge._translate import records
from bridge._translate.bindings import binding, derivative_rules, first_name
from bridge._translate.decorators import without_notes
from bridge._translate.draft import Origin, Problem
from bridge._translate.edits import bound_names, global_names, replaced
from bridge._translate.faults import problem_of
from bridge._translate.files import File, drop_unused, header_of
from bridge._translate.libraries import (
    STANDARD_IMPORTS,
    comes_with_flax,
    is_imported,
    is_library,
    public_name,
)
from bridge._translate.source import (
    MISSING,
    Definition,
    Source,
    definition_of,
    source_of_module,
)
from bridge._translate.tidy import tidied
from bridge._translate.values import Unspellable, is_same, spell

_LAST = 10**9


class Package:
    """The written package.

    Args:
        rewrite: The new text of a class, function or constant. It may raise `Untranslatable`.
            Whatever global names the new text reads are gathered in their turn.
        is_foreign: Whether a value belongs to the old framework, and so may not be copied.
    """

    def __init__(
        self, rewrite: Callable[[Definition], str], is_foreign: Callable[[object], bool]
    ) -> None:
        self.problems: list[Problem] = []
        self.origins: dict[tuple[str, str], Origin] = {}
        self.notes: list[str] = []
        # Asked first about each value to spell, with the definition that it is for.
        self.special: Callable[[object, Definition | None], str | None] = lambda value, user: None
        self._rewrite, self._is_foreign = rewrite, is_foreign
        self._top = File("__init__")
        self._files: dict[str, File] = {}
        self._added: dict[ast.stmt, Definition] = {}
        self._pending: list[Definition] = []
        self._exports: dict[str, File] = {}
        self._configurations: dict[type, object] = {}
        self._read: set[str] = set()

    def add(self, definition: Definition) -> File:
        """Have a definition written. Returns the file that it goes in."""
        file = self._file(definition.source)
        file.user = definition
        if definition.node not in self._added:
            self._added[definition.node] = definition
            if definition.name in file.statements:
                reason = "the model uses two definitions of this name. Rename one"
                self.problems.append(definition.source.problem(definition.node, reason))
            file.statements[definition.name] = (definition.node.lineno, "")
            self._pending.append(definition)
        return file

    def export(self, name: str, source: Source) -> None:
        """Export a name that the rewriting of something in `source` defines."""
        self._exports.setdefault(name, self._file(source))

    def refer(self, name: str, definition: Definition, user: Definition | None) -> str:
        """Import for `user` a class that the rewriting of `definition` writes under a new name."""
        home, into = self.add(definition), self._file(user.source) if user else self._top
        home.renamed.add(name)
        self._exports.setdefault(name, home)
        if home is not into:
            into.imports[name] = f"from .{home.stem} import {name}"
        return name

    def helper(self, name: str, text: str, user: Definition | None, stem: str = "layers") -> str:
        """Write `text`, which defines `name`, into a file of helpers, and import it for `user`."""
        file = self._files.setdefault(f"<{stem}>", File(self._free_stem(stem, f"<{stem}>")))
        if name not in file.statements:
            file.statements[name] = (len(file.statements), text)
            for used in global_names(text):
                if used in STANDARD_IMPORTS:
                    file.imports[used] = STANDARD_IMPORTS[used]
        into = self._file(user.source) if user else self._top
        into.imports[name] = f"from .{file.stem} import {name}"
        return name

    def note_reads(self, *texts: str) -> None:
        """Keep the settings that these helpers read in the written configurations."""
        self._read.update(*map(records.attributes_read, texts))

    def spell(self, value: object, user: Definition | None = None) -> str:
        """Source for a value, in the file of `user`, or else in `build`. Raises `Unspellable`."""
        return self._spell(value, self._file(user.source) if user else self._top)

    def finish(self, build: Callable[[], str], is_wide: bool = False) -> dict[str, str]:
        """All files. `build` returns the text of that function; it is asked more than once."""
        for _ in range(2):  # A configuration's fields are known once all code is written.
            self._drain()
            text = build()
        self._write_configurations()
        self._drain()
        top = self._top
        self._standard(text, top)
        for name, file in self._exports.items():
            top.imports.setdefault(name, f"from .{file.stem} import {name}")
        top.header = '"""The model in Flax NNX."""\n'
        top.statements["__all__"] = (-1, f"__all__ = {sorted([*self._exports, 'build'])!r}\n")
        top.statements["build"] = (_LAST, text)
        files = [top, *sorted(self._files.values(), key=lambda file: file.stem)]
        for key, file in self._files.items():
            if key.startswith("<") and file.user is None:
                drop_unused(file, files)
        lines = [line for origin in self.origins.values() for line in origin.lines]
        # As the author has it.
        is_wide |= sum(len(line) > 101 for line in lines) > len(lines) // 100
        return tidied(
            {f"{f.stem}.py": f.text() for f in files if f.statements}, 120 if is_wide else 100
        )

    def _drain(self) -> None:
        while self._pending:
            self._write(self._pending.pop(0))

    def _write(self, definition: Definition) -> None:
        file, node = self._file(definition.source), definition.node
        if isinstance(node, ast.ClassDef):
            self._exports.setdefault(definition.name, file)
        if records.is_configuration(definition.value) and isinstance(node, ast.ClassDef):
            self._configurations.setdefault(definition.value, None)
            return
        try:
            if records.is_output(definition.value) and isinstance(node, ast.ClassDef):
                file.statements["Output"] = (-2, records.OUTPUT_BASE)
                text = records.output_text(definition)
                self._standard(text, file)
            else:
                text = self._rewrite(definition)
            text = self._gather(without_notes(text, definition), definition, file)
        except Exception as error:  # The rest of the draft is still of use.
            self.problems.append(problem_of(error))
            text = f"# Not translated: {self.problems[-1].reason}.\n{definition.text}"
        for rule in derivative_rules(definition):
            self.add(rule)
        self._read |= records.attributes_read(text)
        file.statements[definition.name] = (node.lineno, text)
        self._note_origin(definition, file, text)

    def _note_origin(self, definition: Definition, file: File, text: str) -> None:
        node = definition.node
        lines = definition.source.lines[node.lineno - 1 : node.end_lineno]
        for name in {definition.name, *re.findall(r"^(?:class|def) (\w+)", text, re.MULTILINE)}:
            origin = Origin(definition.source.path, node.lineno, lines)
            self.origins[f"{file.stem}.py", name] = origin

    def _gather(self, text: str, user: Definition, file: File) -> str:
        """Provide each global name that `text` reads. `module.name` becomes `name` if copied."""
        tree, names, edits = ast.parse(text), global_names(text), []
        local, count = bound_names(tree), len(self.problems)
        inner = {n.value for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                if not all(map(is_imported, modules)) or vars(node).get("level"):
                    self._refuse(user, ast.unparse(node), "move this import to the top of its file")
            if not isinstance(node, ast.Attribute) or first_name(node) not in names:
                continue
            owner, value = user.resolve(node.value), user.resolve(node)
            if not isinstance(owner, types.ModuleType) or is_imported(owner.__name__):
                continue
            is_module = isinstance(value, types.ModuleType)
            is_kept = is_module and is_imported(value.__name__)
            if not is_kept and (file.has(first_name(node)) or (is_module and node in inner)):
                continue
            if (new := public_name(value)) is None:
                new = node.attr
                if new in local or user.namespace.get(new, value) is not value:
                    new = f"{owner.__name__.rpartition('.')[2]}_{new}".lstrip("_")
                home = source_of_module(owner)
                self._provide(new, node.attr, value, home, vars(owner), user, ast.unparse(node))
            if file.has(new) or public_name(value):
                edits.append((node, new))
        is_refused = len(self.problems) > count
        outer = {n.value for n, _ in edits}
        text = replaced(text, [edit for edit in edits if edit[0] not in outer])
        defined = {getattr(node, "name", None) for node in tree.body}
        for name in global_names(text):
            if name in defined or file.has(name):
                continue
            value = user.namespace.get(name, MISSING)
            if name in STANDARD_IMPORTS and (value is MISSING or self._is_foreign(value)):
                file.imports[name] = STANDARD_IMPORTS[name]
            elif isinstance(value, types.ModuleType) and self._is_foreign(value) and is_refused:
                continue
            elif value is not MISSING and not name.startswith("__"):
                self._provide(name, name, value, user.source, user.namespace, user, name)
            elif not hasattr(builtins, name) and not name.startswith("__"):
                self._refuse(user, name, "this name is not defined when the model runs")
        return text

    def _provide(
        self,
        alias: str,
        name: str,
        value: object,
        source: Source | None,
        namespace: Mapping[str, object],
        user: Definition,
        construct: str,
    ) -> None:
        """Make `alias` mean, in the file of `user`, what `name` means in `source`."""
        file = self._file(user.source)
        if file.has(alias):
            return
        found = binding(name, value, source, namespace)
        if isinstance(found, tuple):
            module, member = found
            top = module.partition(".")[0]
            if not comes_with_flax(module):
                self.notes.append(f"The written code imports {top}, as the old code does.")
            line = f"from {module} import {member}" if member else f"import {module}"
            is_plain = alias == (member or top)
            file.imports[alias] = line if is_plain else f"{line} as {alias}"
        elif found is not None and not self._is_foreign(found.value):
            home = self.add(found)
            if home is not file:
                rename = "" if alias == found.name else f" as {alias}"
                file.imports[alias] = f"from .{home.stem} import {found.name}{rename}"
            elif alias != found.name:
                file.statements[alias] = (found.node.lineno + 0.5, f"{alias} = {found.name}\n")
        elif self._is_foreign(value):
            self._refuse(user, construct, "it has no translation to NNX")
        else:
            try:
                text = f"{alias} = {self._spell(value, file)}\n"
                is_plain = all(n in STANDARD_IMPORTS for n in global_names(text))
                file.statements[alias] = (0 if is_plain else user.node.lineno - 0.5, text)
            except Unspellable as error:
                self._refuse(user, construct, str(error))

    def _refuse(self, user: Definition, construct: str, reason: str) -> None:
        nodes = [n for n in ast.walk(user.node) if isinstance(n, ast.expr | ast.stmt)]
        same = [n for n in nodes if n.end_lineno == n.lineno and ast.unparse(n) == construct]
        line = min((n.lineno for n in same), default=user.node.lineno)
        self.problems.append(Problem(user.source.path, line, construct, reason))

    def _spell(self, value: object, file: File) -> str:
        def other(item: object) -> str | None:
            if (text := self.special(item, file.user)) is not None:
                return text
            if records.is_configuration(type(item)):
                return self._spell_configuration(item, file)
            if not isinstance(item, type) and not inspect.isfunction(item):
                return None
            if self._is_foreign(item):
                raise Unspellable(f"{item.__name__} has no translation to NNX")
            if is_library(item.__module__):
                if "<" in item.__qualname__ or item.__module__ == "builtins":
                    return None
                file.imports[item.__name__] = f"from {item.__module__} import {item.__name__}"
                return item.__name__
            found = definition_of(item)
            if isinstance(found.node, ast.Lambda):
                text = self._gather(self._rewrite(found), found, file)
                return text.strip()
            if (home := self.add(found)) is not file:
                file.imports[found.name] = f"from .{home.stem} import {found.name}"
            return found.name

        text = spell(value, other)
        self._standard(text, file)
        return text

    def _spell_configuration(self, instance: object, file: File) -> str:
        if self._configurations.get(type(instance)) is None:
            self._configurations[type(instance)] = instance
        default = records.default_of(self._configurations[type(instance)])
        given = [
            f"{name}={self._spell(records.frozen(value), file)}"
            for name, value in records.settings(instance, self._read).items()
            if not is_same(records.frozen(value), records.frozen(getattr(default, name, MISSING)))
        ]
        return f"{self._spell(type(instance), file)}({', '.join(given)})"

    def _write_configurations(self) -> None:
        for cls, instance in list(self._configurations.items()):
            definition = definition_of(cls)
            file = self._file(definition.source)
            try:
                text = records.configuration_text(
                    cls() if instance is None else instance,
                    self._read,
                    functools.partial(self._spell, file=file),
                )
            except (Unspellable, TypeError) as error:
                self.problems.append(definition.source.problem(definition.node, str(error)))
                continue
            file.statements[definition.name] = (definition.node.lineno, text)
            self._note_origin(definition, file, text)
            self._standard(text, file)

    def _standard(self, text: str, file: File) -> None:
        for name in global_names(text):
            if name in STANDARD_IMPORTS and not file.has(name):
                file.imports[name] = STANDARD_IMPORTS[name]

    def _file(self, source: Source) -> File:
        path = pathlib.Path(source.path)
        is_module = path.suffix == ".py" and path.stem.isidentifier()
        key = source.path if is_module else "<cells>"
        if key not in self._files:
            stem = path.parent.name if path.stem == "__init__" else path.stem
            stem = stem if is_module and stem.isidentifier() and stem != "__main__" else "model"
            self._files[key] = File(self._free_stem(stem, key), header_of(source))
        return self._files[key]

    def _free_stem(self, stem: str, key: str) -> str:
        taken = {"build", *(file.stem for other, file in self._files.items() if other != key)}
        return next(s for s in (stem, *(f"{stem}_{i}" for i in range(2, 999))) if s not in taken)
