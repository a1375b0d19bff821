"""The names, arguments and flags that the manual shows, recorded in `releases/` at each release.

A name that the manual does not show is private, and is not recorded.
In tests/, with every extra installed: `python -m golden.surface NAME` records a release.
"""

import argparse
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np

import treepack
import treepack.cli
from treepack._options import PackOptions, UnpackOptions

FOLDER = Path(__file__).with_name("releases")
# These import a large library, so tests/integrations checks them.
HEAVY_MODULES = {"treepack.torch"}
# The modules that the manual tells users to import.
MODULES = [
    "treepack",
    "treepack.codec",
    "treepack.cuda",
    "treepack.msgpack",
    *sorted(HEAVY_MODULES),
]
PROTOCOLS = {
    f"__{name}__"
    for name in ("call", "contains", "enter", "exit", "getitem", "iter", "len", "next", "reversed")
}
# Defaults that were changed on purpose. Each has its upgrade step in CHANGELOG.md.
CHANGED_DEFAULTS = {"save": {"checksum": "True"}, "write": {"checksum": "True"}}
# Objects that calls return or raise, whose members are public though their classes may not be.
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
    for name in module.__all__:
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
            if not _IS_COMPATIBLE.get(fact, lambda old, new: old == new)(
                value, now[name].get(fact)
            ):
                found.append(f"{name}: {fact} went from {value} to {now[name].get(fact)}")
    return found


def _accepts(old, new):
    """Whether every call that fits the parameters `old` means the same under `new`."""
    if new is None:
        return False
    positional = [parameter for parameter in old if "POSITIONAL" in parameter[1]]
    # A `**options` may have been spelled out since, as all the options of `pack` or of `unpack`.
    names = {name for name, _, _ in new}
    takes_options = any(kind == "VAR_KEYWORD" for _, kind, _ in new) or any(
        options.__annotations__.keys() <= names for options in (PackOptions, UnpackOptions)
    )
    removed = [parameter for parameter in old if parameter not in new]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(kind == "VAR_KEYWORD" and takes_options for _, kind, _ in removed)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def _includes(old, new):
    return new is not None and set(old) <= set(new)


_IS_COMPATIBLE = {"parameters": _accepts, "bases": _includes, "choices": _includes}


def _members(value):
    inherited = set(dir(Exception)) - PROTOCOLS
    names = [name for name in dir(value) if name in PROTOCOLS or not name.startswith("_")]
    if value is treepack.Ragged:
        # Its instances have this method, and the class deliberately does not.
        names.append("__iter__")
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
            [name, arg.kind.name, None if arg.default is arg.empty else repr(arg.default)]
            for name, arg in inspect.signature(value).parameters.items()
            if name != "self"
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
    """The record of each release, with the defaults in `CHANGED_DEFAULTS` brought up to date."""
    found = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
    for sections in found.values():
        # Now on, unless the destination cannot hold a checksum. CHANGELOG.md lists this too.
        sections["command line"]["treepack convert --checksum"]["default"] = "None"
        for entries in sections.values():
            for name in CHANGED_DEFAULTS.keys() & entries.keys():
                for parameter in entries[name]["parameters"]:
                    parameter[2] = CHANGED_DEFAULTS[name].get(parameter[0], parameter[2])
    return found


def documented(entries, pages):
    """The entries whose own name, such as `get` in `Channel.get`, is in the code of `pages`.

    Special methods are kept, since a manual shows `len(x)` and never `__len__`.
    """
    code = re.findall(r"```.*?```|`[^`]+`", "\n".join(pages), re.DOTALL)
    words = {*re.findall(r"-*\w+", " ".join(code)), *PROTOCOLS}
    return {name: entry for name, entry in entries.items() if re.split("[. ]", name)[-1] in words}


def dumps(sections):
    """JSON with one line for each entry."""
    blocks = []
    for section, entries in sections.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        blocks.append(f"{json.dumps(section)}: {{\n" + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    paths = {root / "README.md", *root.glob("docs/*.md")} - {root / "docs/architecture.md"}
    manual = [path.read_text(encoding="utf-8") for path in paths]
    names = [*MODULES, *RESULTS, "command line"]
    record = dumps({name: documented(describe(name), manual) for name in names})
    with (FOLDER / f"{sys.argv[1]}.json").open("x") as file:
        file.write(record)
