"""Records are read and built in place. They must not differ from those that Python makes."""

import collections
import dataclasses
import enum
import gc
import sys
import typing
import weakref
from zoneinfo import ZoneInfo, available_timezones

import pytest

from support.roundtrip import refusal, round_trip
from treepack import TreepackError, UnpackError, pack, register, unpack


@register
class Colour(enum.Enum):
    RED = 1
    CRIMSON = 1  # noqa: PIE796 - an alias
    GREEN = 2


@register
@dataclasses.dataclass
class Plain:
    number: int
    rest: object


@register
@dataclasses.dataclass(slots=True, frozen=True, weakref_slot=True)
class Slotted:
    number: int
    rest: object


@register
@dataclasses.dataclass(frozen=True)
class HalfSlotted(Slotted):
    more: int = 0


@register
class Named(typing.NamedTuple):
    number: int
    rest: object


CLASSES = [Plain, Slotted, HalfSlotted, Named]
COUNTS = [1, 3, 100]


@pytest.mark.parametrize("cls", [Plain, Slotted, Named])
def test_no_python_runs_for_a_row(cls, request):
    # A collection would run other code's callbacks and finalizers.
    request.addfinalizer(gc.enable)
    gc.disable()

    def calls(count):
        rows, seen = [cls(n, Colour(1 + n % 2)) for n in range(count)], []
        sys.setprofile(lambda _frame, event, _arg: seen.append(event))
        try:
            found = unpack(pack(rows))
        finally:
            sys.setprofile(None)
        assert found == rows
        return len(seen)

    calls(100)
    assert calls(1000) == calls(100)


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("cls", CLASSES)
def test_a_cycle_through_a_rebuilt_record_is_collected(cls, count):
    class Witness:
        pass

    for _ in range(3):
        row = round_trip([{"a": 0, "record": cls(n, [])} for n in range(count)])[-1]
        row["record"].rest.extend([row, Witness()])
        witness = weakref.ref(row["record"].rest[-1])
        del row
        gc.collect()
        assert witness() is None


@pytest.mark.parametrize("count", COUNTS)
def test_rebuilt_records_hash_as_their_equals(count):
    for cls in Slotted, Named:
        rows = [cls(n, "x") for n in range(count)]
        assert list(map(hash, round_trip(rows))) == list(map(hash, rows))


@pytest.mark.parametrize("count", COUNTS)
def test_the_order_of_an_instances_dict_changes_no_byte(count):
    rows = [Plain(n, "x") for n in range(count)]
    frame = pack(rows)
    del rows[-1].number
    rows[-1].number = count - 1
    assert pack(rows) == frame


@pytest.mark.parametrize("count", COUNTS)
def test_an_unusual_last_row_is_refused_with_its_path(count):
    def path_after(cls, change, cause):
        rows = [cls(n, "x") for n in range(count)]
        change(rows[-1])
        return refusal(rows, cause).path

    last = f"tree[{count - 1}]"
    assert path_after(Plain, lambda it: setattr(it, "extra", 1), "beyond its fields") == last
    assert path_after(Plain, lambda it: delattr(it, "rest"), "no value") == last
    assert path_after(Slotted, lambda it: object.__delattr__(it, "rest"), "no value") == last
    assert path_after(Plain, lambda it: setattr(it, "rest", iter(())), "list") == f"{last}.rest"


def test_dicts_of_the_same_keys_share_nothing():
    frame = pack({"a": 1, "b": 2})
    for _ in range(5):
        found = unpack(frame)
        assert found == {"a": 1, "b": 2}
        found["c"] = found.pop("a")


def test_register_takes_effect_after_a_class_has_been_used():
    @dataclasses.dataclass
    class Late:
        number: int

    frame = pack(Late(1))
    with pytest.raises(UnpackError, match="register"):
        unpack(frame)
    register(Late)
    assert unpack(frame) == Late(1)
    register(Late, encode=lambda it: it.number, decode=lambda number: Late(number + 1))
    assert unpack(pack(Late(1))) == Late(2)


def test_a_dict_that_is_reordered_while_a_record_in_it_is_packed():
    class Reordering(type):
        def __hash__(cls):
            if tree and next(iter(tree)) == "a":
                tree["a"] = tree.pop("a")
                entries = list(tree.items())
                tree.clear()
                tree.update(entries)
            return id(cls)

    tree = {}

    @register
    @dataclasses.dataclass
    class Trigger(metaclass=Reordering):
        pass

    tree.update(a=Trigger(), b=2)
    assert unpack(pack(tree)) == tree
    assert list(tree) == ["b", "a"]


@pytest.mark.parametrize("count", COUNTS)
def test_an_error_that_comes_just_once_is_not_lost(count, monkeypatch):
    """As a signal handler's does, if it is raised inside a kind's Python code."""
    frame = pack([ZoneInfo("UTC"), *map(ZoneInfo, sorted(available_timezones())[: count - 1])])
    zones, errors = unpack(frame), []

    def check_once(key):
        if errors:
            raise errors.pop()
        return True

    monkeypatch.setattr("treepack._types.stdlib.zones.is_zone_key", check_once)
    for call in lambda: pack(zones), lambda: unpack(frame):
        errors.append(TimeoutError("the alarm"))
        with pytest.raises((TimeoutError, TreepackError), match="the alarm"):
            call()


def test_attributes_in_a_dict_of_another_class_are_not_lost():
    @dataclasses.dataclass
    class Empty:
        pass

    empty = Empty()
    empty.__dict__ = collections.OrderedDict(extra=1)
    refusal(empty, "beyond its fields")


def test_the_main_script_may_have_its_own_type(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "type", pytest.fail, raising=False)
    round_trip(register(dataclasses.make_dataclass("Fresh", ["number"]))(1))
