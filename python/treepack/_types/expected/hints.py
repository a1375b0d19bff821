"""Reading annotations: their parts, their names, and the fields of generic classes."""

from __future__ import annotations

import inspect
import re
import types
import typing
from collections.abc import Hashable, Iterable, Iterator
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

UNIONS = Union, types.UnionType


def is_typed_dict(cls: type) -> bool:
    """Unlike `typing.is_typeddict`, this knows those of `typing_extensions` too."""
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_alias(annotation: Any) -> bool:
    """Whether a `type` statement made it, or the class of `typing_extensions` for that."""
    return type(annotation).__name__ == "TypeAliasType"


def qualifier(annotation: Any) -> str | None:
    """The name of a wrapper that says something of a field, and nothing of its values."""
    name: str = getattr(get_origin(annotation), "_name", "")
    return name if name in ("Final", "Required", "NotRequired", "ReadOnly") else None


def label_of(annotation: Any) -> str:
    """The annotation as it would be written, with no module names."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in UNIONS:
        return " | ".join(map(label_of, arguments))
    if origin is Annotated:
        arrays = [repr(note) for note in arguments[1:] if type(note).__name__ == "Array"]
        return " of ".join([label_of(arguments[0]), *arrays])
    if qualifier(annotation):
        return label_of(arguments[0])
    if isinstance(annotation, TypeVar):
        return label_of(variable_limit(annotation))
    if origin is not None and origin is not Literal and arguments:
        return f"{label_of(origin)}[{', '.join(map(label_of, arguments))}]"
    if annotation is type(None) or annotation is ...:
        return "..." if annotation is ... else "None"
    if isinstance(annotation, str | ForwardRef):
        return reference_text(annotation)
    if origin is None and isinstance(name := getattr(annotation, "__name__", None), str):
        return name
    return re.sub(r"^typing\.", "", repr(annotation))


def reference_text(reference: str | ForwardRef) -> str:
    return reference if isinstance(reference, str) else reference.__forward_arg__


def key_of(annotation: Any, module: str | None) -> Hashable:
    """Equal for equal annotations. Their own hashes can fail, or recurse through a reference."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, str | ForwardRef):
        return reference_text(annotation), module
    if origin is Literal:
        return origin, *((type(value), id(value)) for value in arguments)
    if origin is Annotated:
        return key_of(arguments[0], module), *map(id, arguments[1:])
    if origin is not None:
        return origin, hasattr(annotation, "__args__"), *(key_of(it, module) for it in arguments)
    return id(annotation)


def substitute(annotation: Any, values: dict[Any, Any]) -> Any:
    """`annotation`, with `values` in place of its type variables."""
    if isinstance(annotation, TypeVar):
        return values.get(annotation, annotation)
    parameters = getattr(annotation, "__parameters__", ()) if get_origin(annotation) else ()
    # For pydantic, `Model[T]` is a class.
    if isinstance(annotation, type):
        parameters = vars(annotation).get("__pydantic_generic_metadata__", {}).get("parameters", ())
    return annotation[tuple(values.get(it, it) for it in parameters)] if parameters else annotation


def alias_value(alias: Any, arguments: tuple[Any, ...]) -> Any:
    """What `alias[*arguments]` stands for."""
    values = _bind(alias, alias.__type_params__, arguments)
    try:
        value = alias.__value__
    except (NameError, AttributeError) as error:
        raise TypeError(f"an annotation of {alias} is not defined: {error}") from error
    if others := _free_variables(value) - values.keys():
        raise TypeError(f"the alias {alias} uses {others.pop()}: make that a parameter of its own")
    return substitute(value, values)


def variable_limit(variable: TypeVar) -> Any:
    """What a type variable that was given no argument accepts."""
    constraints: Any = variable.__constraints__
    return variable.__bound__ or (UNIONS[0][constraints] if constraints else Any)


def field_types(cls: type, arguments: tuple[Any, ...], names: Iterable[str]) -> dict[str, Any]:
    """The annotations of the fields `names` of `cls[*arguments]`. No other is evaluated."""
    declared: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        declared |= inspect.get_annotations(base)
    hints = {name: declared[name] for name in names if name in declared}
    variables = dict(_variables(cls, arguments))
    # A `TypedDict` lists its bases' fields among its own, and has no bases in its `__mro__`.
    owners = list(variables)[::-1] if is_typed_dict(cls) else cls.__mro__
    for name, hint in hints.items():
        owner = next(base for base in owners if name in inspect.get_annotations(base))
        hint = _evaluated(hint, owner)
        hints[name] = substitute(hint, values := variables.get(owner, {}))
        # Before Python 3.12, a `TypedDict` forgets a base that has no arguments.
        if is_typed_dict(cls) and _free_variables(hint) - values.keys():
            raise TypeError(f"{cls.__name__} does not say what type its field {name!r} has")
    return hints


def _evaluated(annotation: Any, owner: type) -> Any:
    """A field's annotation, with its names in quotes looked up as in the class that declared it."""
    # A class in a function can name itself, though its module cannot.
    names: dict[str, Any] = {base.__name__: base for base in reversed(owner.__mro__)}
    names |= {it.__name__: it for it in vars(owner).get("__type_params__", ())}
    # A field's default is no type, even if it is a class.
    fields = inspect.get_annotations(owner)
    names |= {name: it for name, it in vars(owner).items() if name not in fields and _is_type(it)}
    alone = type("", (), {"__annotations__": {"field": annotation}, "__module__": owner.__module__})
    return typing.get_type_hints(alone, localns=names, include_extras=True)["field"]


def _variables(cls: type, arguments: tuple[Any, ...]) -> Iterator[tuple[type, dict[Any, Any]]]:
    """`cls` and then its bases, each with what its type variables stand for."""
    values = _bind(cls, getattr(cls, "__parameters__", ()), arguments)
    yield cls, values
    for base in vars(cls).get("__orig_bases__", cls.__bases__):
        if isinstance(origin := get_origin(base) or base, type):
            yield from _variables(origin, tuple(substitute(it, values) for it in get_args(base)))


def _bind(generic: Any, parameters: tuple[Any, ...], arguments: tuple[Any, ...]) -> dict[Any, Any]:
    """What each type parameter stands for: its argument, or else its default, or else itself."""
    values = dict(zip(parameters, arguments, strict=False))
    for parameter in parameters:
        if not isinstance(parameter, TypeVar):
            raise TypeError(f"{generic.__name__} takes {parameter}, which is not a plain TypeVar")
        variable: Any = parameter
        default = variable.__default__ if getattr(variable, "has_default", bool)() else parameter
        # Subscripting fills in a default as it is, though that may name an earlier parameter.
        if values.get(parameter, default) is default:
            values[parameter] = substitute(default, values)
    return values


def _free_variables(annotation: Any) -> set[Any]:
    if isinstance(annotation, TypeVar):
        return {annotation}
    return set(getattr(annotation, "__parameters__", ())) if get_origin(annotation) else set()


def _is_type(attribute: Any) -> bool:
    return isinstance(attribute, type) or is_alias(attribute) or get_origin(attribute) is not None
