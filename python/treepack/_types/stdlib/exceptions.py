"""The built-in exceptions. As with pickle, the traceback, cause and context stay behind."""

from __future__ import annotations

import builtins
from typing import Any

from treepack._types.kind import Kind, damaged, parts, value_kind
from treepack._types.records.fields import slots_of
from treepack.errors import PackError

# `obj` is whatever lacked an attribute, which is no part of the error.
_LEFT_BEHIND = {"__suppress_context__", "obj"}


def _kind(cls: Any) -> Kind:
    name = f"builtins.{cls.__name__}"
    is_group = issubclass(cls, BaseExceptionGroup)
    is_of_text = issubclass(cls, UnicodeError) and cls is not UnicodeError
    names = [it for it in slots_of(cls) if it not in _LEFT_BEHIND]
    names += ["characters_written"] * issubclass(cls, OSError)

    def encode(error: Any) -> Any:
        members = {it: value for it in names if (value := getattr(error, it, None)) is not None}
        if is_of_text and not _is_printable(cls, members):
            raise PackError(f"this {cls.__name__} lacks its text, or has a position outside it")
        return error.args, members, vars(error)

    def decode(state: Any) -> Any:
        args, members, attributes = parts(state, name, tuple, dict, dict)
        if not members.keys() <= set(names) or (is_of_text and not _is_printable(cls, members)):
            raise damaged(name)
        # A constructor would work the members out again, and `OSError` even choose another class.
        if is_group:
            error = cls(members.get("message"), members.get("exceptions"))
        else:
            error = cls.__new__(cls)
            for member, value in members.items():
                setattr(error, member, value)
        if type(error) is not cls:
            raise damaged(name)
        error.args = args
        vars(error).update(attributes)
        return error

    # Shared, since a group has its exceptions among its arguments too.
    return value_kind(name, encode, decode, feature="more types", shared=True)


def _is_printable(cls: type, members: dict[str, Any]) -> bool:
    """Some versions of CPython trust these members when they print the error."""
    text, start = members.get("object"), members.get("start")
    is_text = type(text) is (bytes if cls is UnicodeDecodeError else str)
    return is_text and "reason" in members and type(start) is int and start >= 0


KINDS = {
    cls: _kind(cls)
    for cls in vars(builtins).values()
    if isinstance(cls, type) and issubclass(cls, BaseException) and cls.__module__ == "builtins"
}
