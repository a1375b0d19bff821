"""pydantic's models, which are stored as a dict of their fields and of pydantic's own bookkeeping.

Unlike other records, a model's state has keys that vary from one instance to the next, so this kind
is written in Python. It uses only attributes that `BaseModel` documents. If a later pydantic adds a
slot to its models, they are refused, rather than stored without it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

from treepack._types.kind import (
    DATACLASS,
    USE_HOOKS,
    Kind,
    damaged,
    default_name,
    describe_class,
    quote,
)
from treepack._types.records.fields import (
    Defaults,
    Hints,
    TypedRecord,
    disposable_attributes,
    slots_of,
)
from treepack.errors import PackError, UnpackError

FLAVOR = DATACLASS
# These attributes are stored beside the fields. They cannot collide with one, since pydantic does
# not let a field's name start with an underscore.
_FIELDS_SET = "__pydantic_fields_set__"
_EXTRA = "__pydantic_extra__"
_PRIVATE = "__pydantic_private__"


def recognises(cls: type) -> bool:
    return issubclass(cls, BaseModel)


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(cls.model_fields)


def make_kind(cls: Any, stored_name: str) -> Kind:
    names, label = field_names(cls), describe_class(cls)
    _refuse_attributes(label, slots_of(cls).keys() - {_FIELDS_SET, _EXTRA, _PRIVATE})
    all_names = set(names)
    allowed = disposable_attributes(cls) | {*names, _EXTRA, _PRIVATE}
    defaults: Defaults = {
        name: partial(field.get_default, call_default_factory=True)
        for name, field in cls.model_fields.items()
        if not field.is_required()
    }
    allows_extra = cls.model_config.get("extra") == "allow"
    private_attributes = cls.__private_attributes__
    set_attribute = object.__setattr__

    def encode(model: Any) -> dict[str, Any]:
        state = dict(model.__dict__)
        if tuple(state) != names:
            _refuse_attributes(label, state.keys() - allowed)
            if missing := all_names - state.keys():
                raise PackError(
                    f"this {label} stores no value for its field {min(missing)!r}: "
                    f"set it, or {USE_HOOKS}"
                )
            state = {name: state[name] for name in names}
        if (fields_set := model.__pydantic_fields_set__) != all_names:
            state[_FIELDS_SET] = sorted(fields_set)
        for name in _EXTRA, _PRIVATE:
            if (values := getattr(model, name)) is not None:
                state[name] = values
        return state

    def decode(state: Any) -> Any:
        if type(state) is not dict:
            raise damaged(label)
        # Copy the dict, since a frame can give the same one to several models.
        state = dict(state)
        fields_set, extra, private = (
            state.pop(name, None) for name in (_FIELDS_SET, _EXTRA, _PRIVATE)
        )
        fields_set = list(state) if fields_set is None else fields_set
        if type(fields_set) is not list or not all(type(name) is str for name in fields_set):
            raise damaged(label)
        if not {type(extra), type(private)} <= {dict, type(None)}:
            raise damaged(label)
        # The class may have gained extras or private attributes since the frame was written.
        if extra is None and allows_extra:
            extra = {}
        if private is None and private_attributes:
            private = _private_defaults(private_attributes)
        model = object.__new__(cls)
        fields = state if tuple(state) == names else _match_fields(label, state, names, defaults)
        set_attribute(model, "__dict__", fields)
        set_attribute(model, _FIELDS_SET, set(fields_set))
        for name, values in (_EXTRA, extra), (_PRIVATE, private):
            # A `RootModel` has None for these as class attributes, and not on its instances.
            if values is not None or not cls.__pydantic_root_model__:
                set_attribute(model, name, values)
        return model

    return Kind.per_object(FLAVOR, stored_name, encode, decode)


def typed_record(cls: Any, hints: Hints) -> TypedRecord:
    """The fields have their types when pydantic gets them, so it only runs its own checks."""
    cls.model_rebuild()
    types = {name: _type_of(field) for name, field in cls.model_fields.items()}
    if cls.model_config.get("use_enum_values"):
        types = {name: _with_enum_values(annotation) for name, annotation in types.items()}
    # A class's own `__init__` passes its arguments on with the model's settings, and not ours.
    fields_with_aliases = cls.model_fields.items() if cls.__pydantic_custom_init__ else ()
    aliases = {name: it.alias for name, it in fields_with_aliases if it.alias}
    required = [name for name, field in cls.model_fields.items() if field.is_required()]
    bookkeeping: dict[str, Any] = {_FIELDS_SET: list[str]}
    if cls.model_config.get("extra") == "allow":
        bookkeeping[_EXTRA] = dict[str, Any]

    def build(fields: dict[str, Any]) -> Any:
        fields_set, extra = fields.pop(_FIELDS_SET, None), fields.pop(_EXTRA, {})
        fields = {name: value for name, value in extra.items() if name not in types} | fields
        fields = {aliases.get(name, name): it for name, it in fields.items()} if aliases else fields
        try:
            given = fields.get("root", PydanticUndefined) if cls.__pydantic_root_model__ else fields
            model = cls.model_validate(given, by_alias=False, by_name=True)
        except ValidationError as error:
            raise _first_problem(error, f" of {cls.__name__}") from error
        if fields_set is not None:
            model.__pydantic_fields_set__.intersection_update(fields_set)
        return model

    keys = [(key, name) for name, it in cls.model_fields.items() for key in _aliases_of(it)]
    return TypedRecord(types | bookkeeping, required, check=build, aliases=keys)


def _aliases_of(field: Any) -> list[str]:
    """The keys that pydantic reads the field from, except for paths into nested values."""
    choices = getattr(field.validation_alias, "choices", [field.validation_alias])
    return [choice for choice in choices if isinstance(choice, str)]


def _type_of(field: Any) -> Any:
    """The model enforces the field's notes, but for those of other packages, such as ours."""
    _refuse_encodings(field.metadata)
    own = "pydantic", "annotated_types"
    notes = [it for it in field.metadata if type(it).__module__.partition(".")[0] not in own]
    return Annotated[field.annotation, *notes] if notes else field.annotation


def _with_enum_values(annotation: Any) -> Any:
    """`annotation`, where each enum also takes the values that such a model stores for it."""
    literal: Any = Literal
    if isinstance(annotation, enum.EnumType):
        members: Any = annotation
        return annotation | literal[*(member.value for member in members)]
    if (origin := get_origin(annotation)) in (None, Literal) or not get_args(annotation):
        return annotation
    generic: Any = Union if origin is UnionType else origin
    return generic[*map(_with_enum_values, get_args(annotation))]


def constraint(cls: Any, note: Any) -> Callable[[Any], Any] | None:
    """The check of one of pydantic's notes on a value of `cls`. It never changes the value."""
    # These choose among the members of a union, which the decoder has done.
    if type(note).__name__ in ("Tag", "Discriminator"):
        return None
    _refuse_encodings(notes := note.metadata if isinstance(note, FieldInfo) else [note])
    validate = TypeAdapter(Annotated[cls, None, *notes]).validate_python

    def check(value: Any) -> Any:
        try:
            validate(value)
        except ValidationError as error:
            raise _first_problem(error, "") from error
        return value

    return check


def _refuse_encodings(notes: Iterable[Any]) -> None:
    for name in {type(note).__name__ for note in notes} & {"EncodedBytes", "EncodedStr", "Json"}:
        raise TypeError(f"pydantic's {name} would decode a value that a frame stores decoded")


def _first_problem(error: ValidationError, where: str) -> UnpackError:
    first = error.errors(include_url=False, include_context=False, include_input=False)[0]
    field = f" in the field {'.'.join(map(str, first['loc']))!r}" if first["loc"] else ""
    return UnpackError(f"{first['msg']}{field}{where}")


def _refuse_attributes(label: str, names: Iterable[Any]) -> None:
    if listed := ", ".join(sorted(map(repr, names))):
        raise PackError(
            f"this {label} has attributes beyond its fields, which would be lost "
            f"({listed}): make them fields, or {USE_HOOKS}"
        )


def _match_fields(
    label: str, state: dict[Any, Any], names: tuple[str, ...], defaults: Defaults
) -> dict[str, Any]:
    """The fields in the class's order, from a state that another version of the class wrote."""
    for name in state:
        if type(name) is not str or name not in names:
            raise UnpackError(f"the frame has a field {quote(name)} that {label} lacks: add it")
    for name in names:
        if name not in state and name not in defaults:
            raise UnpackError(f"the frame lacks the field {name!r} of {label}: give it a default")
    return {name: state[name] if name in state else defaults[name]() for name in names}


def _private_defaults(attributes: dict[str, Any]) -> dict[str, Any]:
    """The default value of each private attribute that has one."""
    values = {}
    for name, attribute in attributes.items():
        factory = attribute.default_factory
        value = attribute.get_default() if factory is None else factory()
        if value is not PydanticUndefined:
            values[name] = value
    return values


def find_parametrized(origin: type, name: str) -> type | None:
    """The class of this name that pydantic has made from a generic model, such as `Box[int]`.

    Such a class may not be in any module's namespace, so it cannot be looked up as others are.
    """
    subclasses: list[type] = type.__subclasses__(origin)
    # Search the newest first. If a type argument was redefined, the class that was made for its old
    # definition has the same name, and stays in this list until it is garbage collected.
    for cls in reversed(subclasses):
        made_from = vars(cls).get("__pydantic_generic_metadata__", {}).get("origin")
        if made_from is origin and default_name(cls) == name:
            return cls
    return None
