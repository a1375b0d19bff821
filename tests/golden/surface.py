"""The public names, arguments and flags, as plain data that each release leaves in `releases/`.

In tests/, with every extra installed: `python -m golden.surface NAME` records a release.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import numpy as np

import treepack
import treepack.cli

FOLDER = Path(__file__).with_name("releases")
HEAVY_MODULES = {f"treepack.{name}" for name in ("spacy", "thinc", "torch", "transformers")}
PROTOCOLS = {
    f"__{name}__"
    for name in ("call", "contains", "enter", "exit", "getitem", "iter", "len", "next", "reversed")
}
# Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {"save": {"checksum": "True"}, "write": {"checksum": "True"}}
# What users get without naming its class.
RESULTS = {
    "a view of a list": lambda: treepack.view(treepack.pack([1])),
    "a view of a dict": lambda: treepack.view(treepack.pack({"a": 1})),
    "a shared list": lambda: treepack.share([1]),
    "a shared dict": lambda: treepack.share({"a": 1}),
    "a shared array": lambda: treepack.share(np.ones(1)),
    "a PackError": lambda: treepack.PackError("cause", "tree"),
    "an UnpackError": lambda: treepack.UnpackError("cause", "tree"),
    "a BufferTooSmallError": lambda: treepack.BufferTooSmallError(2, 1),
}


def describe(section):
    """The entries of a module, a result or the command line, by name."""
    if section == "command line":
        return dict(_arguments(treepack.cli._parser(), "treepack"))
    if section in RESULTS:
        return _members(RESULTS[section]())
    module, entries = importlib.import_module(section), {}
    for name in [*module.__all__, *["__version__"] * (module is treepack)]:
        value = getattr(module, name)
        entries[name] = _entry(value)
        if isinstance(value, type):
            entries |= {f"{name}.{member}": entry for member, entry in _members(value).items()}
    return entries


def breaks(released, now):
    """What a program written against `released` can no longer do."""
    found = []
    for name, entry in released.items():
        if name not in now:
            found.append(f"{name} is gone")
            continue
        for fact, value in entry.items():
            if not _KEEPS.get(fact, lambda old, new: old == new)(value, now[name].get(fact)):
                found.append(f"{name}: {fact} went from {value} to {now[name].get(fact)}")
    return found


def _accepts(old, new):
    """Whether every call that fits the parameters `old` means the same under `new`."""
    if new is None:
        return False
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    takes_any = any(kind == "VAR_KEYWORD" for _, kind, _ in new)
    return (
        new[: len(positional)] == positional
        and all(it in new or (it[1] == "VAR_KEYWORD" and takes_any) for it in old)
        and all(it in old or it[2] is not None or it[1].startswith("VAR") for it in new)
    )


def _includes(old, new):
    return new is not None and set(old) <= set(new)


_KEEPS = {"parameters": _accepts, "bases": _includes, "choices": _includes}


def _members(value):
    inherited = set(dir(Exception)) - PROTOCOLS
    names = [name for name in dir(value) if name in PROTOCOLS or not name.startswith("_")]
    return {
        name: {} if name in PROTOCOLS else _entry(getattr(value, name))
        for name in names
        if name not in inherited
    }


def _entry(value):
    entry = {}
    if isinstance(value, type):
        entry["bases"] = [base.__name__ for base in value.__mro__[1:] if _is_public(base)]
        if issubclass(value, Exception) or value is treepack.View:
            return entry
    if callable(value):
        entry["parameters"] = [
            [it.name, it.kind.name, None if it.default is it.empty else repr(it.default)]
            for it in inspect.signature(value).parameters.values()
            if it.name != "self"
        ]
    return entry


def _is_public(cls):
    return cls.__module__ == "builtins" or cls.__name__ in treepack.__all__


def _arguments(parser, command):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from _arguments(child, f"{command} {name}")
            continue
        entry = {"default": repr(action.default), "nargs": action.nargs}
        entry |= {"choices": list(action.choices)} if action.choices else {}
        for name in action.option_strings or [action.metavar]:
            yield f"{command} {name}", entry


def releases():
    """What each release had, but with the defaults that were changed on purpose since."""
    found = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
    for sections in found.values():
        # On, unless the destination cannot have one. Its upgrade step is in CHANGELOG.md too.
        sections["command line"]["treepack convert --checksum"]["default"] = "None"
        for entries in sections.values():
            for name in CHANGED_DEFAULTS.keys() & entries.keys():
                for parameter in entries[name]["parameters"]:
                    parameter[2] = CHANGED_DEFAULTS[name].get(parameter[0], parameter[2])
    return found


if __name__ == "__main__":
    found = pkgutil.walk_packages(treepack.__path__, "treepack.")
    modules = ["treepack", *(module.name for module in found if "._" not in module.name)]
    sections = []
    for section in [*modules, *RESULTS, "command line"]:
        lines = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in describe(section).items()]
        sections.append(f"{json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n}")
    with (FOLDER / f"{sys.argv[1]}.json").open("x") as file:
        file.write("{\n" + ",\n".join(sections) + "\n}\n")
