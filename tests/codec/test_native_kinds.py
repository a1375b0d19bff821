"""A native kind handles the unusual objects of its type too, and raises its own errors."""

import abc
import dataclasses
import datetime as dt
import decimal
import enum
import functools
import gc
import sys
import typing
import uuid

import attr
import attrs
import msgspec
import pytest

from support.roundtrip import refusal
from support.states import state_of, with_state
from treepack import UnpackError, pack, register, unpack
from treepack._libraries import attrs as attrs_support

# A few objects are stored in a row, and many in columns.
each_count = pytest.mark.parametrize("count", [1, 3, 100])


@dataclasses.dataclass(slots=True)
class Base:
    first: int


@register
@dataclasses.dataclass
class HalfSlotted(Base):
    second: int = 0
    never_set: int = dataclasses.field(default=7, init=False)


@register
@dataclasses.dataclass
class Box(typing.Generic[typing.AnyStr]):
    content: typing.AnyStr


@register
@attrs.frozen(cache_hash=True)
class Hashed:
    number: int


@register
class Permission(enum.Flag):
    READ, WRITE = 1, 2


UNUSUAL = {
    "slots and a dict": HalfSlotted,
    "generic": lambda n: Box[str](str(n)),
    "cached hash": Hashed,
    "flag": lambda n: Permission(n % 4),
    "safe UUID": lambda n: uuid.UUID(int=n, is_safe=list(uuid.SafeUUID)[n % 3]),
    "subnormal Decimal": lambda n: decimal.Decimal(f"{n}e{decimal.MIN_ETINY}"),
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_no_python_runs_for_an_unusual_object(make, request):
    # A collection would run other code's callbacks and finalizers.
    request.addfinalizer(gc.enable)
    gc.disable()

    def calls(count):
        rows, events = list(map(make, range(count))), []
        sys.setprofile(lambda _frame, event, _arg: events.append(event))
        try:
            found = unpack(pack(rows))
        finally:
            sys.setprofile(None)
        assert found == rows
        return len(events)

    calls(100)
    assert calls(1000) == calls(100)


def test_states_are_those_of_the_format():
    values = [dt.date(1, 1, 2), dt.timedelta(1, 2, 3), dt.time(4, fold=1), Permission(3)]
    values += [uuid.UUID(int=1, is_safe=uuid.SafeUUID.unsafe), HalfSlotted(1, 2)]
    assert [state_of(value)[1] for value in values] == [
        *(2, (1, 2, 3), (4, 0, 0, 0, 1, None), 3),
        *((bytes(15) + b"\1", -1), {"first": 1, "second": 2, "never_set": 7}),
    ]


@each_count
def test_a_uuid_keeps_its_safety(count):
    rows = list(map(UNUSUAL["safe UUID"], range(count)))
    assert [row.is_safe for row in unpack(pack(rows))] == [row.is_safe for row in rows]
    rows[-1] = uuid.UUID(int=1, is_safe=True)
    assert refusal(rows, "SafeUUID").path == f"tree[{count - 1}]"


@pytest.mark.parametrize(
    "text", ["-0", "0E+7", "-sNaN123", "-Infinity", f"9E+{decimal.MAX_EMAX}", "1." + "0" * 500]
)
def test_the_threads_context_changes_no_decimal(text):
    value = decimal.Decimal(text)
    with decimal.localcontext(prec=2, capitals=0, traps=[]):
        found = unpack(pack(value))
    assert found.as_tuple() == value.as_tuple()


@pytest.mark.parametrize("text", [f"1E+{decimal.MAX_EMAX + 1}", f"1E{decimal.MIN_ETINY - 1}", ""])
def test_a_decimal_that_cannot_be_exact_is_damage(text):
    with pytest.raises(UnpackError, match="damaged.*Decimal"):
        unpack(with_state("Decimal", text))


@each_count
def test_a_missing_member_has_the_path_of_its_row(count):
    older = register(enum.Enum("Phase", "KEPT DROPPED"))
    frame = pack({"rows": [{"phase": older(1 + (n == count - 1))} for n in range(count)]})
    register(enum.Enum("Phase", "KEPT"))
    with pytest.raises(UnpackError, match="no member 'DROPPED'") as caught:
        unpack(frame)
    assert caught.value.path == f'tree["rows"][{count - 1}]["phase"]'


def test_more_combinations_of_flags_than_are_cached():
    wide = register(enum.Flag("Wide", [f"BIT{n}" for n in range(10)]))
    flags = [wide(n % 1024) for n in range(3000)]
    assert unpack(pack(flags)) == flags


def test_a_renamed_member_is_found_by_its_alias():
    frame = pack(register(enum.Enum("Renamed", {"OLD": 1})).OLD)
    assert register(enum.Enum("Renamed", {"NEW": 1, "OLD": 1})).NEW is unpack(frame)


@each_count
def test_an_abstract_class_is_not_built(count):
    def version(*bases):
        cls = dataclasses.make_dataclass("Shape", ["size"], bases=bases)
        cls.__module__ = __name__
        return register(cls)

    class Abstract(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    frame = pack(list(map(version(), range(count))))
    version(Abstract)
    with pytest.raises(UnpackError, match=r"tree\[0\].*abstract"):
        unpack(frame)


@each_count
def test_the_users_code_never_sees_the_collector_paused(count):
    seen = []

    def version(*fields, **namespace):
        cls = dataclasses.make_dataclass("Watcher", ["size", *fields], namespace=namespace)
        return register(cls, name="watcher")

    def look(_self=None):
        seen.append(gc.isenabled())

    rows = list(map(version(), range(count)))
    frame, failing_frame = pack(rows), pack([rows, Box("a"), enum.Enum("Unknown", "A").A])
    version(("extra", object, dataclasses.field(default_factory=look)))
    unpack(frame)
    version(__del__=look)
    with pytest.raises(UnpackError, match="not registered"):
        unpack(failing_frame)
    assert seen == [True] * 2 * count


def test_repeated_field_names_are_refused():
    class Twice(tuple):
        _fields = "a", "a"

    refusal(Twice((1, 2)), "not distinct")


def test_a_slot_of_a_structs_base_is_not_lost():
    class Noted:
        __slots__ = ("note",)

    @register
    class Row(msgspec.Struct, Noted):
        number: int

    row = Row(1)
    assert unpack(pack(row)) == row
    row.note = "kept nowhere"
    refusal(row, "beyond its fields.*'note'")


def test_a_structs_annotations_are_not_evaluated():
    def version(*fields):
        return register(msgspec.defstruct("Lazy", [("x", "Undefined"), *fields]), name="lazy")

    frame = pack(version()(1))
    fresh = msgspec.field(default_factory=lambda: [5])
    version(("y", "Undefined", fresh), ("z", "Undefined", {}), ("w", "Undefined", None))
    first, second = unpack(frame), unpack(frame)
    assert msgspec.structs.astuple(first) == (1, [5], {}, None)
    assert first.z is not second.z


@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("has_inspect", [False, True], ids=["old attrs", "new attrs"])
def test_the_caches_of_attrs_are_found(monkeypatch, has_inspect, slots):
    if not has_inspect:
        monkeypatch.setattr(attrs_support, "_inspect_class", None)

    @attr.s(frozen=True, cache_hash=True, slots=slots)
    class Cached:
        number = attr.ib()

        @functools.cached_property
        def double(self):
            return 2 * self.number

    @register
    class Derived(Cached):
        __slots__ = ("note",)

    value = Derived(4)
    before = pack(value)
    assert (hash(value), value.double, pack(value)) == (hash(Derived(4)), 8, before)
    assert (hash(unpack(before)), unpack(before).double) == (hash(value), 8)
    object.__setattr__(value, "note", 1)
    refusal(value, "'note'")
