"""pydantic's models: a dict of their fields, and of what else pydantic keeps on an instance."""

from __future__ import annotations

from functools import partial
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from treepack._types.kind import DATACLASS, USE_HOOKS, Hook, damaged, describe_class
from treepack._types.records.fields import complete, disposable_attributes, refuse_attributes
from treepack._types.records.storage import slots_of
from treepack.errors import PackError

FLAVOR = DATACLASS
# No field's name starts with an underscore.
_SET, _EXTRA, _PRIVATE = "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__"


def recognises(cls: type) -> bool:
    return issubclass(cls, BaseModel)


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(cls.model_fields)


def hooks(cls: Any) -> tuple[Hook, Hook, None]:
    refuse_attributes(cls, slots_of(cls).keys() - {_SET, _EXTRA, _PRIVATE})
    names, label = field_names(cls), describe_class(cls)
    all_names = set(names)
    allowed = disposable_attributes(cls) | {*names, _EXTRA, _PRIVATE}
    defaults = {
        name: partial(field.get_default, call_default_factory=True)
        for name, field in cls.model_fields.items()
        if not field.is_required()
    }
    has_extras, private_attributes = (
        cls.model_config.get("extra") == "allow",
        cls.__private_attributes__,
    )
    set_attribute = object.__setattr__

    def encode(model: Any) -> dict[str, Any]:
        state = dict(model.__dict__)
        if tuple(state) != names:
            refuse_attributes(cls, state.keys() - allowed)
            if missing := all_names - state.keys():
                raise PackError(
                    f"this {label} stores no value for its field {min(missing)!r}: "
                    f"set it, or {USE_HOOKS}"
                )
            state = {name: state[name] for name in names}
        if (given := model.__pydantic_fields_set__) != all_names:
            state[_SET] = sorted(given)
        for name in _EXTRA, _PRIVATE:
            if (held := getattr(model, name)) is not None:
                state[name] = held
        return state

    def decode(state: Any) -> Any:
        if type(state) is not dict:
            raise damaged(label)
        # A copy, since a frame can give one dict to several models.
        state = dict(state)
        given, extra, private = (state.pop(name, None) for name in (_SET, _EXTRA, _PRIVATE))
        given = list(state) if given is None else given
        if type(given) is not list or not all(type(name) is str for name in given):
            raise damaged(label)
        if not {type(extra), type(private)} <= {dict, type(None)}:
            raise damaged(label)
        # The class may have gained these since the frame was written.
        if extra is None and has_extras:
            extra = {}
        if private is None and private_attributes:
            fresh = ((name, _default(it)) for name, it in private_attributes.items())
            private = {name: value for name, value in fresh if value is not PydanticUndefined}
        model = object.__new__(cls)
        fields = state if tuple(state) == names else complete(cls, state, names, defaults)
        set_attribute(model, "__dict__", fields)
        set_attribute(model, _SET, set(given))
        for name, held in (_EXTRA, extra), (_PRIVATE, private):
            # A `RootModel` has None for these on its class.
            if held is not None or not cls.__pydantic_root_model__:
                set_attribute(model, name, held)
        return model

    return encode, decode, None


def _default(attribute: Any) -> Any:
    factory = attribute.default_factory
    return attribute.get_default() if factory is None else factory()
