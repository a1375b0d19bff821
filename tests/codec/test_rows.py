"""Few or unlike values are stored as rows, and many like ones as columns. Both behave the same."""

import copy
import dataclasses
import gc
import random
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pytest

from support.compare import assert_same
from support.programs import run_function
from support.roundtrip import refusal, round_trip
from support.rows import add_many, around, record_class
from support.strategies import Box, Color, Pair
from treepack import PackError, UnpackError, pack, register, unpack, view

MAX_DEPTH = 512


# The counts and sizes at which a tag, a form or a cache changes.
COUNTS = around(1, 8, 16, 32, 64, 128, 256, 1024)
STRING_SIZES = around(1, 12, 24, 32, 128, 256, 1024, 2048, 4096, 16 << 10, 32 << 10)

MAKERS = {
    "bool": lambda rng: rng.random() < 0.5,
    "small int": lambda rng: rng.randrange(-40, 140),
    "int": lambda rng: rng.choice([1, -1]) * 2 ** rng.randrange(66) + rng.randrange(-1, 2),
    "float": lambda rng: rng.choice([rng.random(), 0.0, -0.0, float("nan")]),
    "str": lambda rng: rng.choice("aé語🙂\ud800") * rng.randrange(40),
    "bytes": lambda rng: rng.choice([bytes, bytearray])(rng.randbytes(rng.randrange(4))),
    "list": lambda rng: [rng.randrange(1000) for _ in range(rng.choice([0, 1, 3, 32]))],
    "tuple": lambda rng: (rng.randrange(9), None, "a")[: rng.randrange(4)],
    "set": lambda rng: rng.choice([set, frozenset])(range(rng.randrange(3))),
    "dict": lambda rng: {"id": rng.randrange(99), rng.choice(["é", b"k", 5, (1,), True]): None},
    "record": lambda rng: Box(rng.random(), rng.choice([None, "label"])),
    "named tuple": lambda rng: Pair(rng.randrange(9), rng.choice(list(Color))),
    "time": lambda rng: rng.choice([date(2026, 1, 2), datetime.fromtimestamp(rng.random(), UTC)]),
    "value": lambda rng: rng.choice([UUID(int=rng.getrandbits(128)), Decimal("1.50"), 1j]),
    "array": lambda rng: np.arange(rng.randrange(3)),
}
MAKERS["mixed"] = lambda rng: rng.choice(list(MAKERS.values()))(rng)

# Name -> (a function that puts a value in a tree, the path to that value).
PLACES = {
    "row": (lambda value: {"id": 1, "in": [None, (2, value)]}, '["in"][1][1]'),
    "record": (lambda value: [Box(None, value)], "[0].label"),
    "record in a record": (lambda value: Pair(None, Box(value)), ".right.content"),
    "after a link": (lambda value: {"a": np.ones(2), "b": [0.5] * 80, "c": value}, '["c"]'),
    "large row": (lambda value: {"a": {"text": "x" * 3000, "b": value}, "c": 1}, '["a"]["b"]'),
    "large parent": (lambda value: [1, *["x" * 200] * 200, ["y" * 200, value]], "[201][1]"),
    "column": (lambda value: {"a": [{"k": None}] * 199 + [{"k": value}]}, '["a"][199]["k"]'),
    "column of records": (lambda value: [1, [Box(0)] * 199 + [Box(value)]], "[1][199].content"),
    "row in a column": (lambda value: [0] * 2000 + [{"k": [1, value]}], '[2000]["k"][1]'),
    "dict past the cache": (lambda value: {**dict.fromkeys(range(300)), "k": [value]}, '["k"][0]'),
    "after tiny lists": (lambda value: {"a": [1], "b": (), "c": [2, value]}, '["c"][1]'),
    "after ints": (lambda value: [*range(120, 140), value], "[20]"),
    "wide dict": (lambda value: {**dict.fromkeys(range(1100)), "k": [value]}, '["k"][0]'),
    "column, row, column": (
        lambda value: [None] * 2000 + [("a", [[1]] * 199 + [[value]])],
        "[2000][1][199][0]",
    ),
}
each_place = pytest.mark.parametrize(("place", "path"), PLACES.values(), ids=PLACES)


def follow(tree, path):
    return eval(f"tree{path}", {"tree": tree})


def nest(wrap, depth, tree=0):
    for _ in range(depth):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize("kind", MAKERS)
def test_values_come_back_exactly_at_every_count(kind):
    rng = random.Random(0)
    values = [MAKERS[kind](rng) for _ in range(max(COUNTS))]
    for count in COUNTS:
        items = values[:count]
        round_trip(items)
        round_trip({"tuple": tuple(items), "list": items[::-1]})
        round_trip({f"key{index}": item for index, item in enumerate(items)})


@pytest.mark.parametrize("unit", ["x", "é", "語", "🙂", b"x", bytearray(b"x")], ids=ascii)
def test_strings_come_back_exactly_at_every_size(unit):
    for size in STRING_SIZES:
        text = unit * size
        for tree in text, [1, text, [text, text]], Box(text, {"a": text}):
            round_trip(tree)
        if not isinstance(unit, bytearray):
            round_trip([{text: 1, "other": {text}}, None] * 3)


def test_sets_come_back_exactly_at_every_count():
    for count in COUNTS:
        round_trip({"ints": set(range(count)), "strs": frozenset(map(str, range(count)))})


@each_place
def test_any_value_is_unpacked_and_viewed_in_any_place(place, path):
    rng = random.Random(0)
    values = [make(rng) for make in MAKERS.values()]
    tree = place(values)
    round_trip(tree)
    lazy = view(pack(tree))
    lazy.verify()
    for field in "label", "content", "right":
        path = path.replace(f".{field}", f"[{field!r}]")
    assert_same(follow(lazy, path).unpack(), values)


@each_place
def test_pack_names_the_path_of_what_it_refuses(place, path):
    assert refusal(place(object()), "object").path == f"tree{path}"
    assert refusal(place({"k": [1, object()]})).path == f'tree{path}["k"][1]'


@each_place
def test_unpack_names_the_path_of_what_it_cannot_build(place, path):
    frame = pack(place(record_class("Shrinking", kept=0, dropped=0)(1, 2)))
    record_class("Shrinking", kept=0)
    with pytest.raises(UnpackError, match="'dropped'") as caught:
        unpack(frame)
    assert caught.value.path == f"tree{path}"


@each_place
def test_unpack_names_the_path_of_a_damaged_string(place, path):
    frame = pack(place("needle")).replace(b"needle", b"nee\xffle")
    with pytest.raises(UnpackError, match="UTF-8") as caught:
        unpack(frame)
    assert caught.value.path == f"tree{path}"


@each_place
def test_a_cycle_is_refused_in_any_place(place, path):
    loop = []
    loop.append(place(loop))
    refusal(loop, "cycle")
    loop.clear()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: [1, inner, "a", inner],
        lambda inner: Pair(inner, {"k": inner}),
        lambda inner: ["x" * 10_000, inner, None, inner],
        lambda inner: {"rows": [{"k": inner}] * 140},
        lambda inner: {"a" * 16_000: inner, "b" * 16_000: [1, inner]},
    ],
)
def test_a_tree_that_would_blow_up_is_refused(wrap):
    refusal(nest(wrap, 60), "shared|repeat")


def check_depth_limit():
    with_empty_list = record_class("WithEmptyList", items=list)
    trees = [
        nest(lambda inner: [1, inner], MAX_DEPTH),
        # Rows that are large enough to be linked.
        nest(lambda inner: {"text": "x" * 2100, "k": inner}, MAX_DEPTH),
        # Rows and columns in turn.
        nest(lambda inner: [*[None] * 1100, ("a", inner)], MAX_DEPTH // 2),
        nest(lambda inner: Pair(None, inner), MAX_DEPTH // 2),
        nest(lambda inner: [inner], MAX_DEPTH - 1, [0.5] * 80),
        nest(lambda inner: [inner], MAX_DEPTH - 1, (1, 2)),
        nest(lambda inner: [inner], MAX_DEPTH - 1, set()),
        # A default that is left out still counts as a level.
        nest(lambda inner: [inner], MAX_DEPTH - 3, with_empty_list()),
    ]
    results, errors = [], []

    def work():
        for tree in trees:
            frame = pack(tree)
            view(frame).verify()
            results.append(unpack(frame))
            assert pack(results[-1]) == frame
            try:
                pack([tree])
            except PackError as error:
                errors.append(str(error))

    threading.stack_size(128 * 1024)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert ["512" in error for error in errors] == [True] * len(trees), errors


def test_depth_512_passes_and_513_is_refused_on_a_small_stack():
    run_function(check_depth_limit)


@register(shared=True)
@dataclasses.dataclass
class Session:
    name: str = "default"


@each_place
@pytest.mark.parametrize("make", [lambda: np.arange(3), Session], ids=["array", "shared"])
def test_an_object_that_appears_twice_comes_back_as_one(place, path, make):
    tied = make()
    for other_place, other_path in PLACES.values():
        result = unpack(pack({"a": place(tied), "b": other_place(tied), "equal": make()}))
        assert follow(result["a"], path) is follow(result["b"], other_path) is not result["equal"]
        assert_same(follow(result["a"], path), tied)


class Hooked:
    """Packing one calls `action`."""

    def __init__(self, action):
        self.action = action


register(Hooked, encode=lambda hooked: hooked.action() and None, decode=lambda _: "hooked")


@pytest.mark.parametrize("change", [lambda container: container.clear(), add_many])
@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("count", [1, 40, 2000])
def test_a_hook_that_changes_an_open_container_gives_its_old_content(change, as_dict, count):
    def build(middle):
        items = [[1], middle, *([f"only here {index}", index / 2] for index in range(count))]
        return {f"key{index}": item for index, item in enumerate(items)} if as_dict else items

    container = build(Hooked(lambda: (change(container), gc.collect(0))))
    assert_same(unpack(pack({"open": container})), {"open": build("hooked")})


def test_a_hook_that_changes_an_open_record_gives_its_old_fields():
    cls = record_class("Open", first=None, second=None)
    record = cls(Hooked(lambda: vars(record).clear()), [str(10**20)])
    assert unpack(pack(record)) == cls("hooked", [str(10**20)])


def test_a_hook_may_pack_and_unpack_while_a_row_is_open():
    inner = {"inner": [Box(1), "text", (2.5,)]}
    tree = {"before": [Box(0), "a"], "hook": Hooked(lambda: round_trip(inner)), "after": Box(2)}
    assert unpack(pack(tree)) == tree | {"hook": "hooked"}


@pytest.mark.parametrize("kind", MAKERS)
def test_equal_trees_give_equal_bytes(kind):
    def build(count):
        rng = random.Random(count)
        return [MAKERS[kind](rng) for _ in range(count)]

    for count in COUNTS:
        frame = pack(build(count))
        assert pack(build(count)) == pack(unpack(frame)) == frame


def test_a_container_that_appears_twice_is_stored_as_its_copy_is():
    part = {"text": "x" * 3000, "ids": list(range(40)), "record": Box([])}
    assert pack([part, 1, part]) == pack([copy.deepcopy(part), 1, copy.deepcopy(part)])


@pytest.mark.parametrize("count", [1, 2, 3, *around(32, 64)])
@pytest.mark.parametrize("as_records", [False, True])
@pytest.mark.parametrize("with_arrays", [False, True])
def test_a_column_of_a_short_list(count, as_records, with_arrays):
    columns = {
        "id": np.arange(count),
        "large": np.arange(count, dtype=np.uint64) + 2**63,
        "score": np.arange(count) / 4,
        "done": np.arange(count) % 2 == 1,
    }
    names = [f"name{index}" for index in range(count)]
    tokens = [np.arange(index + 1) if with_arrays else None for index in range(count)]
    fields = {key: column.tolist() for key, column in columns.items()}
    fields |= {"name": names, "tokens": tokens}
    cls = record_class("Sample", id=0, large=0, score=0.0, done=False, name="name0", tokens=None)
    make = cls if as_records else dict
    rows = [make(**{key: fields[key][index] for key in fields}) for index in range(count)]

    lazy = view(pack({"step": 1, "rows": rows}))["rows"]
    for key, column in columns.items():
        assert_same(lazy.column(key), column)
        assert_same(lazy[count // 2 :].column(key), column[count // 2 :])
    assert lazy.column("name").unpack() == list(lazy.column("name")) == names
    if with_arrays:
        assert_same(list(lazy.column("tokens")), tokens)
    with pytest.raises(KeyError):
        lazy.column("absent")


@pytest.mark.parametrize(
    "value",
    [timedelta(-3, 5, 7), timedelta.min, timedelta.max, range(-5, 2**70, 3), range(9), 1 - 2j],
    ids=repr,
)
def test_a_state_may_start_with_any_ints(value):
    round_trip({"value": value, "again": [1, value]})


@pytest.mark.parametrize("odd_one", [-1, 2**30, 2**32, 2**64, True, 0.5, None, "a", [1]], ids=repr)
def test_a_run_of_ints_ends_at_any_other_value(odd_one):
    ints = [0, 127, 128, 255, 256, 65_535, 65_536, 2**30 - 1] * 3
    for index in range(len(ints) + 1):
        round_trip([*ints[:index], odd_one, *ints[index:]])


def test_a_tiny_list_counts_towards_the_height_of_a_shared_object():
    shared = Session({"tiny": [1]})
    depth = MAX_DEPTH - 4
    assert unpack(pack([shared, nest(lambda inner: [inner], depth - 1, shared)]))[0] == shared
    refusal([shared, nest(lambda inner: [inner], depth, shared)], "512")
