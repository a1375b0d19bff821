"""The built-in exceptions. As with pickle, the traceback, cause and context are not stored."""

from __future__ import annotations

import builtins
from typing import Any

from treepack._types.kind import Kind, checked_tuple, damaged, value_kind
from treepack._types.records.fields import slots_of
from treepack.errors import PackError

# `AttributeError.obj` is the object that lacked the attribute, and is not part of the error.
_NOT_STORED = {"__suppress_context__", "obj"}


def _kind(cls: Any) -> Kind:
    name = f"builtins.{cls.__name__}"
    is_group = issubclass(cls, BaseExceptionGroup)
    is_unicode_error = issubclass(cls, UnicodeError) and cls is not UnicodeError
    names = [slot for slot in slots_of(cls) if slot not in _NOT_STORED]
    names += ["characters_written"] * issubclass(cls, OSError)

    def encode(error: Any) -> Any:
        members = {key: value for key in names if (value := getattr(error, key, None)) is not None}
        if is_unicode_error and not _is_printable(cls, members):
            raise PackError(f"this {cls.__name__} lacks its text, or has a position outside it")
        return error.args, members, vars(error)

    def decode(state: Any) -> Any:
        args, members, attributes = checked_tuple(state, name, tuple, dict, dict)
        if not members.keys() <= set(names) or (
            is_unicode_error and not _is_printable(cls, members)
        ):
            raise damaged(name)
        # Avoid the constructor where possible. It would derive the members from the arguments
        # again, and `OSError`'s can even return a subclass.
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

    # Store each exception once: a group holds its exceptions both as a member and in `args`.
    return value_kind(name, encode, decode, feature="more types", shared=True)


def _is_printable(cls: type, members: dict[str, Any]) -> bool:
    """Whether `str` is safe on a Unicode error with these members.

    Some versions of CPython use the members without checking them, and can crash.
    """
    text, start = members.get("object"), members.get("start")
    is_text = type(text) is (bytes if cls is UnicodeDecodeError else str)
    return is_text and "reason" in members and type(start) is int and start >= 0


KINDS = {
    cls: _kind(cls)
    for cls in vars(builtins).values()
    if isinstance(cls, type) and issubclass(cls, BaseException) and cls.__module__ == "builtins"
}
