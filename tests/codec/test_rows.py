"""Few or unlike values are stored as rows, and many like ones as columns. Both behave the same."""

import collections
import copy
import dataclasses
import gc
import random
import threading
import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from support.compare import assert_same
from support.plain_trees import MAX_BYTES_OVER_MSGPACK, bytes_over_msgpack, small_plain_trees
from support.programs import run_function
from support.roundtrip import refusal, round_trip
from support.strategies import Box, Color, Pair
from treepack import PackError, UnpackError, pack, register, unpack, view

MAX_DEPTH = 512


def around(*thresholds):
    return [threshold + offset for threshold in thresholds for offset in (-1, 0, 1)]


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


def record_class(class_name, /, **defaults):
    """Register a dataclass, in place of any of that name. A type stands for a default factory."""
    fields = [
        (key, Any, dataclasses.field(default_factory=default) if callable(default) else default)
        for key, default in defaults.items()
    ]
    return register(dataclasses.make_dataclass(class_name, fields))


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


def test_a_path_names_the_right_field_when_defaults_are_left_out():
    cls = record_class("Sparse", a=0, b=0, c=0, d=0)
    assert refusal(cls(b=1, d=object())).path == "tree.d"
    with pytest.raises(UnpackError, match="UTF-8") as caught:
        unpack(pack(cls(b=1, d="needle")).replace(b"needle", b"nee\xffle"))
    assert caught.value.path == "tree.d"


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


def add_many(container):
    if isinstance(container, list):
        container += range(5000)
    else:
        container.update(dict.fromkeys(range(5000)))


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


def test_defaults_are_left_out():
    cls = record_class("Verbose", id=0, note="a long default " * 4, ratio=0.5, tags=list)
    # These equal the defaults, and are other objects.
    records = [cls(index, "".join(["a long default "] * 4), float("0.5")) for index in range(20)]
    assert len(pack(records)) < len(pack(records[:1])) + 8 * len(records)
    assert pack(records) == pack([cls(index) for index in range(20)])
    round_trip(records)


LOOKALIKES = [
    *(None, False, True, 0, 1, 0.0, -0.0, 1.0, float("nan"), 2**64, 2**64 + 1, "", "a", "é"),
    *(b"", b"a", bytearray(), (), [], set(), frozenset(), {}, [0], collections.OrderedDict()),
]


@pytest.mark.parametrize("default", LOOKALIKES, ids=ascii)
def test_only_the_very_default_is_left_out(default):
    is_mutable = type(default).__hash__ is None
    factory = default.copy if is_mutable and default else type(default)
    cls = record_class("Lookalike", value=factory if is_mutable else default)
    for value in LOOKALIKES:
        round_trip(cls(value))


@pytest.mark.parametrize("factory", [list, set, dict])
@pytest.mark.parametrize("class_changes", [False, True])
def test_each_instance_gets_its_own_empty_container(factory, class_changes):
    cls = record_class("Holder", items=factory)
    frame = pack([cls(), cls()])
    if class_changes:
        record_class("Holder", items=None, added=0)
    records = unpack(frame) + unpack(frame)
    assert len({id(record.items) for record in records}) == 4
    add_many(records[0].items)
    assert_same([record.items for record in unpack(frame)], [factory(), factory()])


@pytest.mark.parametrize(
    "reader",
    [
        {"rate": 0.25, "name": "new", "tags": None},
        {"rate": -0.0, "name": "old", "tags": list},
        {"rate": 0.0, "name": "old", "tags": set},
        {"tags": list, "name": "old", "rate": 0.0},
        {"added": 7, "rate": 0.0, "name": "old", "tags": list},
    ],
)
def test_a_changed_class_reads_the_values_that_were_written(reader):
    older = record_class("Evolving", rate=0.0, name="old", tags=list)
    frame = pack([older(), older(name="set")])
    assert unpack(frame) == [older(), older(name="set")]
    newer = record_class("Evolving", **reader)
    assert_same(unpack(frame), [newer(rate=0.0, name=name, tags=[]) for name in ("old", "set")])


@pytest.mark.parametrize("width", [0, 1, *around(64, 256, 1024)])
def test_records_of_every_width(width):
    names = [f"field{index}" for index in range(width)]
    cls = record_class("Wide", **dict.fromkeys(names, 0))
    records = [cls(), cls(*range(1, width + 1)), *(cls(**{name: 9}) for name in names[-2:])]
    round_trip(records)
    assert [dict(lazy) for lazy in view(pack(records))] == list(map(vars, records))
    for name in names[-1:]:
        assert refusal(cls(**{name: object()})).path == f"tree.{name}"


def test_many_classes_in_one_frame():
    classes = [record_class(f"Class{index}", value=index, other=None) for index in range(40)]
    round_trip([cls(other=turn) for turn in range(3) for cls in classes])


def test_a_view_shows_defaults_without_the_class():
    cls = record_class("Known", id=0, name="none", tags=list, rate=-0.0)
    frame = pack({"record": cls(id=5)}).replace(b"Known", b"Other")
    lazy = view(frame)["record"]
    assert list(lazy) == ["id", "name", "tags", "rate"]
    assert_same(
        [lazy["id"], lazy["name"], lazy["tags"].unpack(), lazy["rate"]], [5, "none", [], -0.0]
    )
    with pytest.raises(UnpackError, match="Other"):
        unpack(frame)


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


def has_a_wasteful_form(tree):
    """Whether it has wide text, or so many containers side by side that they become columns."""
    if isinstance(tree, str):
        return max(tree, default="") > "\xff"
    if not isinstance(tree, list | dict):
        return False
    children = list(tree.values()) if isinstance(tree, dict) else tree
    containers = sum(isinstance(child, list | dict) for child in children)
    return containers > 32 or any(map(has_a_wasteful_form, children))


def test_a_small_plain_tree_is_about_as_small_as_in_msgpack():
    trees = [tree for tree in small_plain_trees(3000) if not has_a_wasteful_form(tree)]
    worst = max(trees, key=bytes_over_msgpack)
    assert bytes_over_msgpack(worst) <= MAX_BYTES_OVER_MSGPACK, worst


@pytest.mark.parametrize(("keys", "key_size", "sets"), [(16, 14, 8000), (256, 60, 400)])
def test_the_cache_of_keys_stays_bounded(keys, key_size, sets):
    """Keeping every set of keys would take over 12 MB."""
    names = [f"{index:03}".ljust(key_size, "x") for index in range(keys - 1)]
    frames = [pack(dict.fromkeys([*names, f"set{index}"])) for index in range(sets)]
    tracemalloc.start()
    try:
        for frame in frames:
            # Keys are cached once they recur.
            unpack(frame), unpack(frame)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 6_000_000


@pytest.mark.parametrize("count", [1, 3, *around(16, 256, 1024)])
def test_changing_a_returned_dict_does_not_affect_the_next(count):
    tree = {f"key{index}": [index] if index % 2 else index for index in range(count)}
    frame = pack(tree)
    for change in [dict.clear, dict.popitem, add_many, lambda found: found.update(key0="x")] * 3:
        result = unpack(frame)
        assert_same(result, tree)
        change(result)


def test_keys_that_compare_equal_are_cached_apart():
    for key in 1, True, 1.0, "1", b"1", 0, False, 0.0, -0.0:
        for _ in range(3):
            round_trip({key: None, "other": None})


@pytest.mark.parametrize("twin", [1, 255, 256, 298])
def test_a_repeated_key_in_a_wide_dict_is_refused(twin):
    frame = pack({f"k{index:03}": index for index in range(300)})
    for _ in range(3):
        unpack(frame)
        with pytest.raises(UnpackError, match="damaged"):
            unpack(frame.replace(b"k299", b"k%03d" % twin))


def test_long_keys_come_back_at_every_total_size():
    for count in 1, 7, 8, 9, 200:
        round_trip({f"{index:03}".ljust(16_000, "x"): [index] for index in range(count)})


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


@dataclasses.dataclass(slots=True)
class Sparse:
    id: int = 0
    note: str = ""
    a: None = None
    b: None = None
    c: None = None
    d: None = None


@pytest.mark.parametrize(
    ("item", "count", "most"),
    [
        (datetime(2026, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")), 20, 300),
        (datetime(2026, 1, 1, tzinfo=UTC), 40, 300),
        (Color.RED, 40, 200),
        ("a label", 500, 200),
        (None, 500, 100),
        ({"k" * 200: 1}, 20, 400),
        (Sparse(1, "x" * 300), 500, 1000),
    ],
    ids=["zone", "datetime", "enum", "label", "None", "long key", "sparse record"],
)
def test_a_list_of_repeats_is_small(item, count, most):
    register(Sparse)
    round_trip([item] * count)
    assert len(pack([item] * count)) <= most
