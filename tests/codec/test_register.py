import collections
import dataclasses
import datetime
import operator
import subprocess
import sys

import numpy as np
import pytest

from support.compare import assert_same
from support.roundtrip import is_view_of, refusal, round_trip
from treepack import PackError, Ragged, UnpackError, pack, pack_into, register, unpack, view

content = operator.attrgetter("content")


@pytest.fixture
def cls(request):
    """A new class that wraps one value, with a name that no other test uses."""

    class Wrapper:
        def __init__(self, content):
            self.content = content

        def __eq__(self, other):
            return type(other) is type(self) and self.content == other.content

    Wrapper.__qualname__ = f"Wrapper_{request.node.name}"
    return Wrapper


def test_hooks(cls):
    assert register(cls, encode=content, decode=cls) is cls
    round_trip({"a": [cls(1), cls("b"), cls([cls(None)])], "c": cls(cls({}))})


def test_as_a_decorator_with_options():
    @register(name="tests.Celsius", encode=float, decode=lambda degrees: Celsius(degrees))
    class Celsius(float):
        pass

    round_trip([Celsius(1.5), 1.5])
    assert b"tests.Celsius" in pack(Celsius(0))


def test_the_default_name_is_stored_once(cls):
    register(cls, encode=content, decode=cls)
    frame = pack([cls(1), {"a": cls(2)}, [cls(3)]])
    assert frame.count(f"{__name__}:{cls.__qualname__}".encode()) == 1


def test_arrays_in_a_state_are_views(cls):
    register(cls, encode=content, decode=cls)
    frame = pack(cls(np.arange(5)))
    assert is_view_of(unpack(frame).content, frame)


@pytest.mark.parametrize("options", [{}, {"checksum": True}, {"compress": "lz4"}], ids=str)
def test_each_hook_runs_once_an_object(cls, options):
    encoded, decoded = [], []
    register(cls, encode=lambda x: encoded.append(x.content) or x.content, decode=decoded.append)
    # The odd last row makes the writer give up the form that it began with.
    tree = [*({"a": cls(index)} for index in range(100)), {"b": cls(100)}, cls(101), None]
    unpack(pack(tree, **options))
    assert sorted(encoded) == sorted(decoded) == list(range(102))


def test_states_that_live_only_during_the_call(cls):
    register(cls, encode=lambda x: np.full(3, x.content), decode=lambda a: cls(int(a[0])))
    round_trip([cls(index) for index in range(1000)])


def test_each_decode_owns_its_state(cls):
    register(cls, encode=lambda x: {"items": [1]}, decode=lambda state: state["items"].pop())
    assert unpack(pack([cls(0)] * 5)) == [1] * 5


def test_context(cls):
    register(cls, encode=content, decode=lambda index, words: words and words[index], context=True)
    frame = pack([[cls(1), cls(0)]])
    assert unpack(frame, context="ab") == [["b", "a"]]
    assert view(frame)[0].unpack(context="xy") == ["y", "x"]
    assert unpack(frame) == [[None, None]]


def test_shared_objects_are_stored_and_built_once(cls):
    encoded = []
    register(cls, encode=lambda x: encoded.append(x) or x.content, decode=cls, shared=True)
    one, other = cls("x" * 10_000), cls("y")
    frame = pack({"a": one, "rows": [{"doc": doc} for doc in [one, other] * 50], "b": cls([one])})
    assert len(encoded) == 3
    assert len(frame) < 12_000
    result = unpack(frame)
    assert result["a"] is result["rows"][98]["doc"] is result["b"].content[0]
    rows = view(frame)["rows"].unpack()
    assert rows[0]["doc"] is rows[2]["doc"] == one


def test_objects_are_not_shared_by_default(cls):
    register(cls, encode=content, decode=cls)
    first, second = round_trip([cls(1)] * 2)
    assert first is not second


def test_short_lived_shared_objects_are_not_confused(cls):
    class Outer(int):
        pass

    register(cls, encode=content, decode=cls, shared=True)
    register(Outer, encode=lambda x: cls(int(x)), decode=lambda inner: Outer(inner.content))
    round_trip([[Outer(index)] for index in range(500)])


def test_a_shared_dataclass():
    node = register(dataclasses.make_dataclass("SharedNode", ["left", "right"]), shared=True)
    tree = None
    for _ in range(100):
        tree = node(tree, tree)
    result = unpack(pack(tree))
    assert result.left is result.right
    assert result.left.left is result.right.right


@pytest.mark.parametrize("shared", [False, True])
def test_a_cycle_through_hooks(cls, shared):
    register(cls, encode=lambda x: [x.content], decode=cls, shared=shared)
    loop = cls(None)
    loop.content = cls(loop)
    refusal(loop, "cycle")


@pytest.mark.timeout(30)
@pytest.mark.parametrize("width", [1, 2])
def test_a_hook_that_never_reaches_plain_data(cls, width):
    register(cls, encode=lambda x: [cls(0) for _ in range(width)], decode=cls)
    refusal(cls(0), "512")


def test_subclasses_need_asking_for(cls):
    class Child(cls):
        pass

    register(cls, encode=content, decode=cls)
    refusal(Child(1), "Child")
    register(cls, encode=lambda x: type(x).__name__, decode=str, subclasses=True)
    assert unpack(pack([Child(1), cls(1)])) == ["Child", "Wrapper"]


def test_the_nearest_handler_wins_even_over_being_a_dataclass(cls):
    class Middle(cls):
        pass

    register(cls, encode=lambda x: "base", decode=str, subclasses=True)
    register(Middle, encode=lambda x: "middle", decode=str, subclasses=True)
    child = dataclasses.make_dataclass("Child", ["a"], bases=(Middle,))
    assert unpack(pack([cls(0), Middle(0), child(0)])) == ["base", "middle", "middle"]


def test_subclasses_of_a_dataclass_come_back_as_themselves():
    @register(subclasses=True)
    @dataclasses.dataclass
    class Event:
        time: int

    @dataclasses.dataclass(slots=True)
    class Click(Event):
        button: int

    round_trip([Event(1), Click(2, 3)])


def test_a_registered_tzinfo():
    class Zone(datetime.tzinfo):
        def utcoffset(self, moment):
            return datetime.timedelta(hours=1)

    register(Zone, encode=lambda zone: None, decode=lambda _: Zone())
    moment = datetime.datetime(2024, 1, 1, tzinfo=Zone())
    result = unpack(pack(moment))
    assert (result, type(result.tzinfo)) == (moment, Zone)


def test_a_failing_encode_gives_the_path_and_the_cause(cls):
    register(cls, encode=lambda x: 1 / x.content, decode=cls)
    error = refusal({"a": [cls(1), cls(0)]}, "division by zero")
    assert error.path == 'tree["a"][1]'
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_failing_decode_gives_the_path_and_the_cause(cls):
    register(cls, encode=content, decode=lambda state: 1 / state)
    with pytest.raises(UnpackError, match="division by zero") as caught:
        unpack(pack({"a": [{"b": cls(1)}, None, {"b": cls(0)}]}))
    assert caught.value.path == 'tree["a"][2]["b"]'
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interrupt_in_a_hook_is_not_wrapped(cls, kind):
    def interrupt(_):
        raise kind

    register(cls, encode=content, decode=interrupt)
    with pytest.raises(kind):
        unpack(pack([cls(1)]))
    register(cls, encode=interrupt, decode=cls)
    with pytest.raises(kind):
        pack_into([cls(1)], bytearray(1000))


def test_a_decoded_key_that_cannot_be_hashed(cls):
    cls.__hash__ = object.__hash__
    register(cls, encode=content, decode=lambda state: [state])
    for tree in {cls(1): 2}, {cls(1)}:
        with pytest.raises(UnpackError, match="hash"):
            unpack(pack(tree))


def test_keys_that_decode_as_equal_are_not_merged(cls):
    cls.__hash__ = object.__hash__
    register(cls, encode=content, decode=lambda state: "same")
    for tree in {cls(1): 1, cls(2): 2}, {cls(1), cls(2)}, [{cls(1): 1, cls(2): 2}] * 3:
        with pytest.raises(UnpackError):
            unpack(pack(tree))


def test_a_name_cannot_be_taken_twice(cls):
    register(cls, name="tests.taken", encode=content, decode=cls)
    with pytest.raises(ValueError, match="'tests.taken' is already registered for .*Wrapper"):
        register(type("Other", (), {}), name="tests.taken", encode=str, decode=str)
    round_trip(cls(1))


def test_a_definition_can_run_again():
    def define():
        @dataclasses.dataclass
        class Cell:
            value: int

        return Cell

    old, new = register(define()), define()
    frame = pack(old(1))
    refusal(new(1), "defined again")
    register(new)
    assert_same(unpack(frame), new(1))
    refusal(old(1), "defined again")


def test_a_renamed_type_still_opens_old_frames(cls):
    register(cls, name="tests.before", encode=content, decode=cls)
    frame = pack(cls(1))
    register(cls, name="tests.after", encode=content, decode=cls)
    assert b"tests.after" in pack(cls(1))
    assert unpack(frame) == cls(1)


@pytest.mark.parametrize(
    "builtin", [int, dict, np.ndarray, np.float32, datetime.date, collections.deque, Ragged]
)
def test_built_in_types_cannot_be_registered(builtin):
    with pytest.raises(ValueError, match="built in"):
        register(builtin, encode=str, decode=str)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs encode and decode"),
        ({"encode": str}, "go together"),
        ({"encode": str, "decode": 1}, "callable"),
        ({"encode": str, "decode": str, "name": ""}, "name"),
        ({"encode": str, "decode": str, "name": 1}, "name"),
    ],
)
def test_bad_arguments_register_nothing(cls, options, message):
    with pytest.raises(TypeError, match=message):
        register(cls, **options)
    with pytest.raises(PackError):
        pack(cls(1))


def test_register_takes_a_class():
    with pytest.raises(TypeError, match="takes a class"):
        register("name")
    with pytest.raises(TypeError, match="context=True needs"):
        register(dataclasses.make_dataclass("NoHooks", []), context=True)


RECEIVER = """
import sys, treepack
sys.modules["spacy"] = None
before = set(sys.modules)
try:
    treepack.unpack(sys.stdin.buffer.read(), trusted=True)
except treepack.UnpackError as error:
    print(error)
assert "this" not in sys.modules
assert not {"torch", "cupy", "ml_dtypes", "msgpack", "pyarrow"} & before
"""


@pytest.mark.parametrize(
    ("name", "fix"), [("this.Zen", "treepack.register"), ("spacy.Unheard", "needs spacy")]
)
def test_a_receiver_without_the_type_names_it(cls, name, fix):
    register(cls, name=name, encode=content, decode=cls)
    command = [sys.executable, "-c", RECEIVER]
    printed = subprocess.check_output(command, input=pack([cls(1)])).decode()
    assert printed.startswith("tree[0]: ")
    assert name in printed
    assert fix in printed
