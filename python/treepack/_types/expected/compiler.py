"""Turns an annotation into nodes and members."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import sys
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, ForwardRef, Literal, NewType, TypeVar, get_args, get_origin

import numpy as np

from treepack._native import NUMPY_SCALAR, Expected
from treepack._types import built_in, families, registry
from treepack._types.expected import hints
from treepack._types.expected.arrays import (
    NUMPY_LIBRARIES,
    Array,
    ArrayRule,
    Axis,
    narrowed,
    rule_for,
    rules_of_class,
)
from treepack._types.expected.axes import NamedAxes, ragged_check
from treepack._types.expected.nodes import ANY, SCALARS, SORTS, Choices, Member, Node, both
from treepack._types.expected.unions import add_members
from treepack._types.kind import ENUM, VALUE, default_name
from treepack._types.records.fields import TypedRecord
from treepack.errors import PackError
from treepack.ragged import Ragged

_Part = Member | ArrayRule
# The packages whose built-in values can be expected. Their states hold nothing but plain values.
_VALUE_PACKAGES = {
    *("builtins", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid", "zoneinfo"),
    *("msgspec", "pydantic", "pydantic_core"),
}


class Compiler:
    """Compiles one type. A node is listed before its members are made, so a type may recur."""

    def __init__(self) -> None:
        self._nodes, self._members = [Node("a skipped field")], list[Member]()
        # Each entry keeps its annotation alive, since a key holds the addresses of its parts.
        self._node_by_key: dict[Hashable, tuple[int, Any]] = {}
        self._records: dict[Hashable, Member] = {}
        self._ragged: dict[Member, tuple[Axis, ...]] = {}
        self._ragged_values: list[ArrayRule] = []
        self._time_parts: int | None = None
        # The module in which a name in quotes is looked up.
        self._module: str | None = None

    def compile(self, annotation: Any) -> Expected:
        self._nodes[self._node(Any)].label = "Any (a builtin, or NumPy's array or number)"
        root = self._node(annotation)
        self._admit_what_the_type_imports()
        axes = NamedAxes(self._nodes, self._members, self._ragged)
        for record in self._records.values():
            record.check = both(axes.of_record(record), record.check)
        # Named axes and pydantic walk the built tree, but not into an instance of a record class.
        checks_walk = axes.are_used or self._has_models()
        instances = {it.node for it in self._records.values() if not hints.is_typed_dict(it.cls)}
        for number, node in enumerate(self._nodes):
            node.revisits = checks_walk and number not in instances
            has_tag = any(self._members[index].tag for index in node.records)
            node.needs_record_name = has_tag or len(node.records) > 1
            members = [None if index is None else self._members[index] for index in node.by_sort]
            node.plain = sum(1 << bit for bit, it in enumerate(members) if it and _is_plain(it))
        return Expected(self._nodes, self._members, root, axes.outside_records(root))

    def _node(self, annotation: Any) -> int:
        key = hints.key_of(annotation, self._module)
        if key not in self._node_by_key:
            self._node_by_key[key] = len(self._nodes), annotation
            self._nodes.append(node := Node(hints.label_of(annotation)))
            add_members(node, list(self._parts(annotation, (), node.label)), self._members)
        return self._node_by_key[key][0]

    def _new_node(self, label: str, parts: list[_Part]) -> int:
        self._nodes.append(node := Node(label))
        add_members(node, parts, self._members)
        return len(self._nodes) - 1

    def _parts(self, annotation: Any, notes: tuple[Any, ...], label: str) -> Iterator[_Part]:
        """The alternatives of an annotation. `notes` are from the `Annotated`s around it."""
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            if any(note is Array for note in arguments):
                raise TypeError("Array takes arguments: write Array(dtype, shape)")
            yield from self._parts(arguments[0], (*arguments[1:], *notes), label)
        elif origin in hints.UNIONS or hints.qualifier(annotation):
            for argument in arguments:
                yield from self._parts(argument, notes, label)
        elif origin is Literal:
            for cls in dict.fromkeys(map(type, arguments)):
                choices = Choices([it for it in arguments if type(it) is cls], label)
                yield dataclasses.replace(self._choice(cls), check=choices.__getitem__)
        elif (meaning := self._meaning(annotation)) is not annotation:
            outer = self._module
            self._module = origin.__module__ if hints.is_alias(origin) else outer
            yield from self._parts(meaning, notes, label)
            self._module = outer
        elif getattr(annotation, "__unpacked__", False):
            raise _unsupported(annotation)
        elif annotation is Any:
            _refuse_array(notes, "Any")
            yield from self._any()
        elif isinstance(origin, type):
            yield from self._of_class(origin, annotation, notes)
        else:
            raise _unsupported(annotation)

    def _meaning(self, annotation: Any) -> Any:
        """What an annotation that is only another's name stands for."""
        origin = get_origin(annotation) or annotation
        if annotation is None:
            return type(None)
        if isinstance(annotation, NewType):
            return annotation.__supertype__
        if isinstance(annotation, TypeVar):
            return hints.variable_limit(annotation)
        if hints.is_alias(origin):
            return hints.alias_value(origin, get_args(annotation))
        if isinstance(annotation, str | ForwardRef):
            text = hints.reference_text(annotation)
            if self._module is None:
                raise TypeError(
                    f"the name {text!r} is in quotes, and has no module to be looked up in: "
                    "use it in a class's field, or in a type statement"
                )
            try:
                return eval(text, vars(sys.modules[self._module]))
            except (NameError, AttributeError, SyntaxError) as error:
                raise TypeError(f"an annotation is not defined: {error}") from error
        return annotation

    def _any(self) -> Iterator[_Part]:
        for cls in (*SORTS, complex, range, slice):
            yield from self._of_class(cls, cls, ())
        yield ArrayRule(None, [*NUMPY_LIBRARIES, NUMPY_SCALAR])

    def _choice(self, cls: type) -> Member:
        if cls in SCALARS and cls is not bytearray:
            return Member(cls, cls.__name__)
        if families.flavor_of(cls) == ENUM:
            return self._enum(cls)
        raise TypeError(f"a Literal cannot hold a {cls.__name__}")

    def _of_class(self, cls: type, annotation: Any, notes: tuple[Any, ...]) -> Iterator[_Part]:
        arguments = get_args(annotation)
        array = next((note for note in reversed(notes) if isinstance(note, Array)), None)
        if rules := rules_of_class(cls, self._arrays_of(arguments, array or Array())):
            yield from rules
            return
        if cls not in (Ragged, type(None)):
            _refuse_array(notes, cls.__name__)
        if cls is Ragged:
            yield self._of_ragged(array or Array())
        elif families.flavor_of(cls) == ENUM:
            yield self._enum(cls)
        elif hints.is_typed_dict(cls) or families.flavor_of(cls) is not None:
            yield self._record(cls, annotation)
        else:
            member = self._container(cls, annotation) if cls in SORTS else self._value(cls)
            for note in notes if cls is not type(None) else ():
                member.check = both(member.check, families.constraint(cls, note))
            yield member
            if cls is float and not member.check:
                # It is a subclass of `float`, and is what NumPy's reductions return.
                yield rule_for(np.float64, [NUMPY_SCALAR], Array(np.float64))

    def _arrays_of(self, arguments: tuple[Any, ...], array: Array) -> Iterator[Array]:
        """What `array` and the arguments of `np.ndarray[shape, np.dtype[scalar]]` say together."""
        shapes, dtypes = (self._alternatives(it) for it in (*arguments, Any, Any)[:2])
        for shape, dtype in itertools.product(shapes, dtypes):
            for scalar in self._alternatives(next(iter(get_args(dtype)), Any)):
                yield narrowed(array, get_origin(scalar) or scalar, get_args(shape))

    def _alternatives(self, annotation: Any) -> list[Any]:
        if get_origin(annotation) in hints.UNIONS:
            return [it for member in get_args(annotation) for it in self._alternatives(member)]
        meaning = self._meaning(annotation)
        return [annotation] if meaning is annotation else self._alternatives(meaning)

    def _container(self, cls: type, annotation: Any) -> Member:
        member, arguments = Member(cls, hints.label_of(annotation)), get_args(annotation)
        if cls in SCALARS:
            return member
        if cls is tuple and hasattr(annotation, "__args__") and arguments[1:] != (...,):
            member.is_fixed, member.children = True, list(map(self._node, arguments))
            return member
        count, arguments = 2 if cls is dict else 1, arguments[:1] if cls is tuple else arguments
        if len(arguments) not in (0, count):
            raise _unsupported(annotation)
        member.children = list(map(self._node, arguments)) or [ANY] * count
        return member

    def _value(self, cls: type) -> Member:
        """A built-in type that a frame stores by name, such as `date`."""
        package, classes = cls.__module__.partition(".")[0], [cls]
        if package == "pathlib":
            names = "PurePosixPath", "PureWindowsPath", "PosixPath", "WindowsPath"
            paths = [getattr(sys.modules[package], name) for name in names]
            classes = [path for path in paths if issubclass(path, cls)]
        if package not in _VALUE_PACKAGES or issubclass(cls, BaseException):
            raise _unsupported(cls)
        kinds = [built_in.reserved_kind(it) or built_in.default_kind(it) for it in classes]
        if not (stored := [kind.name for kind in kinds if kind and kind.flavor == VALUE]):
            raise _unsupported(cls)
        state = self._time_state() if package == "datetime" else ANY
        return Member(cls, cls.__name__, [state], names=stored)

    def _time_state(self) -> int:
        """The states of the classes of `datetime`, which may hold a zone or its offset."""
        if self._time_parts is None:
            self._time_parts = node = len(self._nodes)
            parts: list[_Part] = [Member(cls, cls.__name__) for cls in (type(None), int, str)]
            parts.append(Member(tuple, "tuple", [node]))
            parts.append(Member(object, "", [node], names=["timedelta", "timezone", "ZoneInfo"]))
            self._new_node("a time zone of the standard library", parts)
        return self._time_parts

    def _enum(self, cls: type) -> Member:
        kind = families.kind_of(cls, default_name(cls))
        return Member(cls, cls.__name__, [ANY], kind=kind, **_names_of(cls))

    def _record(self, cls: type, annotation: Any) -> Member:
        if member := self._records.get(key := hints.key_of(annotation, self._module)):
            return member
        member = Member(cls, hints.label_of(annotation), fields=[], **_names_of(cls))
        self._records[key] = member
        member.node = self._node(annotation)
        try:
            record = _describe(cls, get_args(annotation))
        except PackError as error:
            raise TypeError(error.cause) from None
        except (NameError, AttributeError, SyntaxError) as error:
            cause = f"an annotation of {cls.__qualname__} is not defined: {error}"
            raise TypeError(cause) from error
        member.kind, member.check, member.fields = record.kind, record.check, list(record.types)
        member.is_required = [name in record.required for name in record.types]
        indices = {name: index for index, name in enumerate(record.types)}
        aliases = {alias: indices[name] for alias, name in record.aliases}
        member.index_by_name = aliases | indices
        if record.tag:
            literal: Any = Literal
            member.tag = record.tag[0], self._node(literal[record.tag[1]])
        outer, self._module = self._module, cls.__module__
        for name, hint in record.types.items():
            try:
                member.children.append(self._node(hint))
            except TypeError as error:
                raise TypeError(f"{cls.__name__}.{name}: {error}") from error.__cause__
        self._module = outer
        return member

    def _of_ragged(self, array: Array) -> Member:
        label = f"Ragged of {array}" if array != Array() else "Ragged"
        self._ragged_values.append(rule := rule_for(None, [], Array(array.dtype)))
        nested = Member(Ragged, label, [len(self._nodes)], names=["Ragged"])
        self._new_node(f"{label}, with NumPy's arrays or those of arrays=", [rule, nested])
        if array.shape is None:
            return nested
        member = dataclasses.replace(nested, check=ragged_check(array.shape, label))
        self._ragged[member] = array.shape
        return member

    def _has_models(self) -> bool:
        return any(hasattr(it.cls, "__pydantic_validator__") for it in self._records.values())

    def _admit_what_the_type_imports(self) -> None:
        """A `Ragged` may hold any arrays that the type names, and pydantic has its own zone."""
        rules = [rule for node in self._nodes for rule in node.arrays]
        libraries = {code for rule in rules for code in rule.libraries} - {NUMPY_SCALAR}
        for rule in self._ragged_values:
            rule.libraries = sorted(libraries)
        if self._has_models() and self._time_parts is not None:
            self._members[self._nodes[self._time_parts].built_ins[0]].names += [
                "pydantic_core.TzInfo"
            ]


def _describe(cls: Any, arguments: tuple[Any, ...]) -> TypedRecord:
    field_types = functools.partial(hints.field_types, cls, arguments)
    if not hints.is_typed_dict(cls):
        return families.typed_record(cls, field_types)
    types, required = field_types(cls.__annotations__), set(cls.__required_keys__)
    # Under `from __future__ import annotations`, the class has not seen these qualifiers.
    for name, hint in types.items():
        while get_origin(hint) is Annotated or hints.qualifier(hint) == "ReadOnly":
            hint = get_args(hint)[0]
        required |= {name} if hints.qualifier(hint) == "Required" else set()
        required -= {name} if hints.qualifier(hint) == "NotRequired" else set()
    return TypedRecord(types, required)


def _names_of(cls: type) -> dict[str, Any]:
    registered = [name for name, it in registry.by_name.copy().items() if it.cls is cls]
    name = default_name(cls)
    return {"names": [name, *registered], "short_name": re.split("[:.]", name)[-1]}


def _refuse_array(notes: tuple[Any, ...], label: str) -> None:
    if any(isinstance(note, Array) for note in notes):
        raise TypeError(f"Array annotates an array or a Ragged, not {label}")


def _is_plain(member: Member) -> bool:
    return not (member.check or member.is_fixed or member.fields is not None)


def _unsupported(annotation: Any) -> TypeError:
    return TypeError(
        f"{hints.label_of(annotation)} cannot be expected: use scalars, built-in value types, "
        "list, tuple, set, dict, unions, Literal, enums, TypedDict, records, arrays or Ragged"
    )
