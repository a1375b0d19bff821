"""msgspec's `Struct`, which is stored as a dataclass is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from treepack._types.kind import DATACLASS, Kind, default_name, native_kind
from treepack._types.records.fields import Defaults, Hints, TypedRecord, constant, native_record
from treepack.errors import UnpackError

FLAVOR = DATACLASS


def recognises(cls: type) -> bool:
    return issubclass(cls, msgspec.Struct)


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(cls.__struct_fields__)


def make_kind(cls: Any, name: str) -> Kind:
    names = field_names(cls)
    # A struct cannot declare `__slots__`, so any slot of its own that is not a field is msgspec's,
    # such as its cached hash. The slots of a plain base class are the user's.
    structs = [base for base in cls.__mro__ if recognises(base)]
    caches = {slot for base in structs for slot in vars(base).get("__slots__", ())} - set(names)
    return native_kind(FLAVOR, name, native_record(cls, names, _defaults(cls), caches=caches))


def typed_record(cls: Any, hints: Hints) -> TypedRecord:
    kind, checks = make_kind(cls, default_name(cls)), [getattr(cls, "__post_init__", None)]
    names = field_names(cls)
    record = TypedRecord.native(kind, names, _defaults(cls), hints(names), checks)
    config = cls.__struct_config__
    return record._replace(
        aliases=list(zip(cls.__struct_encode_fields__, names, strict=True)),
        tag=None if config.tag is None else (config.tag_field, config.tag),
    )


def constraint(cls: Any, meta: Any) -> Callable[[Any], Any]:
    """The check of a `msgspec.Meta` on a value of `cls`, which msgspec itself makes."""
    # This refuses a constraint that does not suit the class.
    holder = msgspec.defstruct("Holder", [("value", Annotated[cls, meta])])
    msgspec.inspect.type_info(holder)

    def check(value: Any) -> Any:
        try:
            msgspec.convert({"value": value}, holder)
        except msgspec.ValidationError as error:
            raise UnpackError(str(error).removesuffix(" - at `$.value`")) from error
        return value

    return check


def _defaults(cls: Any) -> Defaults:
    # `structs.fields` is the public way to tell a default factory from a default value. But it
    # evaluates the annotations, which fails for a name that only type checkers import. So it is
    # given a stand-in class, with the same defaults and no annotations of the user's.
    pairs = zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False)
    fields = [(name, Any, default) for name, default in pairs if default is not msgspec.NODEFAULT]
    if not fields:
        return {}
    return {
        field.name: (
            constant(field.default)
            if field.default_factory is msgspec.NODEFAULT
            else field.default_factory
        )
        for field in msgspec.structs.fields(msgspec.defstruct("Defaults", fields))
    }
