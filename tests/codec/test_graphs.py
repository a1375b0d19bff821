"""What is one object in a tree is one object after it, wherever that could show."""

import collections
import copyreg
import dataclasses
import itertools
import pickle
import random
import types
import typing

import attrs
import msgspec
import numpy as np
import pydantic
import pytest

import treepack
from support.graphs import Node, Plain, Record, Secretive, describe, random_graph
from support.roundtrip import is_view_of, placed, refusal
from treepack import pack, unpack, view


def there_and_back(tree):
    return unpack(pack(tree, allow_pickle=True), allow_pickle=True)


class TestUnderAllowPickle:
    @pytest.mark.parametrize("seeds", [range(it, it + 250) for it in range(0, 1000, 250)], ids=str)
    def test_random_graphs_come_back_as_from_pickle(self, seeds):
        for seed in seeds:
            graph = random_graph(seed)
            before = describe(graph)
            assert describe(there_and_back(graph)) == describe(pickle.loads(pickle.dumps(graph))), (
                seed
            )
            assert describe(graph) == before

    def test_an_optimizer_still_holds_its_model(self):
        model, optimizer = Plain(), Plain()
        model.items = [np.zeros(2), np.zeros(9999)]
        optimizer.items = [model, *model.items]
        frame = placed(pack((model, {"optimizer": optimizer}), allow_pickle=True))
        model, rest = unpack(frame, allow_pickle=True)
        held, small, large = rest["optimizer"].items
        assert (held is model, small is model.items[0], large is model.items[1]) == (True,) * 3
        assert is_view_of(large, frame)

    def test_a_view_reads_what_is_shared_with_a_pickle_and_needs_no_consent(self):
        holder, rows = Plain(), [{"id": 1}, Record([2])]
        holder.items = rows
        lazy = view(pack({"holder": holder, "rows": rows, "again": rows}, allow_pickle=True))
        assert (lazy["rows"][0]["id"], lazy["again"][1]["items"][0]) == (1, 2)
        first, second = unpack(pack([row := {"id": 1}, row], allow_pickle=True))
        assert first is second
        assert view(pack([row, row], allow_pickle=True)).column("id").tolist() == [1, 1]

    def test_one_pickled_row_is_read_without_the_others(self):
        rows = [Counted(it) for it in range(50)]
        lazy = view(pack(rows, allow_pickle=True))
        Counted.calls.clear()
        assert lazy[7:8].unpack(allow_pickle=True)[0].number == 7
        assert Counted.calls == {"__setstate__": 1}

    def test_each_hook_runs_once(self):
        shared, hooked, refusing = Counted(1), Hooked(Counted(2)), Hooked(None)
        cycle = [Counted(3), shared]
        cycle.append(cycle)
        Counted.calls.clear()
        there_and_back([[shared, hooked, cycle, refusing, Record([shared, hooked])]] * 20)
        assert Counted.calls == {"__getstate__": 3, "__setstate__": 3, "encode": 2}

    def test_a_chain_that_is_too_deep_for_a_frame(self):
        links = [Plain()]
        for _ in range(2000):
            links.append(Plain())
            links[-1].items = [links[-2], np.ones(1)]
        back = there_and_back(links)
        assert all(link.items[0] is before for before, link in itertools.pairwise(back))

    def test_many_cycles_leave_the_rest_to_a_view(self):
        cycles = [[] for _ in range(100)]
        for cycle in cycles:
            cycle.append(cycle)
        assert view(pack({"cycles": cycles, "step": 7}, allow_pickle=True))["step"] == 7

    def test_a_dataset_keeps_what_one_sample_shares(self, tmp_path):
        with treepack.Writer(tmp_path, allow_pickle=True) as writer:
            writer.extend(map(random_graph, range(60)))
        for seed, graph in enumerate(treepack.Dataset(tmp_path, allow_pickle=True)):
            assert describe(graph) == describe(pickle.loads(pickle.dumps(random_graph(seed))))


class Counted:
    calls: typing.ClassVar = collections.Counter()

    def __init__(self, number):
        self.number = number

    def __getstate__(self):
        self.calls["__getstate__"] += 1
        return [self.number]

    def __setstate__(self, state):
        self.calls["__setstate__"] += 1
        [self.number] = state


class Hooked:
    def __init__(self, content):
        self.content = content

    def encode(self):
        Counted.calls["encode"] += 1
        if self.content is None:
            raise treepack.PackError("it is empty")
        return self.content


treepack.register(Hooked, encode=Hooked.encode, decode=Hooked)


@attrs.define(eq=False)
class AttrsNode:
    items: list


class StructNode(msgspec.Struct, eq=False):
    items: list


@pytest.mark.parametrize("make", [Node, AttrsNode, StructNode, Hooked])
class TestWhatComparesByIdentity:
    def test_a_key_is_found(self, make):
        table, node = unpack(pack([{(node := make([1])): 1}, node]), trusted=True)
        assert table[node] == 1

    def test_among_many_and_at_any_depth(self, make):
        nodes = [make([it]) for it in range(300)]
        nodes.append(make([nodes[5]]))
        inner = [nodes[7]]
        tree = {"first": [1] * 50, "nodes": nodes, "seen": {nodes[9]}, "twice": [inner, inner]}
        back = unpack(pack(tree), trusted=True)
        nodes = back["nodes"]
        assert len(set(nodes)) == 301 and nodes[9] in back["seen"]
        assert back["twice"][0][0] is back["twice"][1][0] is nodes[7]
        assert getattr(nodes[-1], "content" if make is Hooked else "items")[0] is nodes[5]

    def test_below_a_list_that_is_met_twice(self, make):
        first, second = unpack(pack([inner := [make([1])], inner]), trusted=True)
        assert first == second and first is not second

    def test_distinct_ones_are_still_a_column(self, make):
        frame = pack([make([it]) for it in range(1000)])
        assert len(frame) < 3000

    def test_a_cycle_is_refused(self, make):
        node = make(items := [])
        items.append(node)
        assert "cycle" in refusal([node]).cause


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int


@attrs.define
class AttrsSecret:
    x: int

    def __reduce__(self):
        return AttrsSecret, (0,)


class StructSecret(msgspec.Struct):
    x: int

    def __reduce__(self):
        return StructSecret, (0,)


class ModelSecret(pydantic.BaseModel):
    x: int

    def __getstate__(self):
        return super().__getstate__() | {"__dict__": {"x": 0}}


class TupleSecret(typing.NamedTuple):
    x: int

    def __reduce_ex__(self, _):
        return TupleSecret, (0,)


class TupleArguments(collections.namedtuple("TupleArguments", "x")):
    def __getnewargs__(self):
        return (0,)


@dataclasses.dataclass
class Restored:
    x: int

    def __setstate__(self, _):
        self.x = 0


@dataclasses.dataclass
class ByCopyreg:
    x: int


copyreg.pickle(ByCopyreg, lambda _: (ByCopyreg, (0,)))


class TestARecordThatPicklesItself:
    @pytest.mark.parametrize(
        "cls",
        [AttrsSecret, StructSecret, ModelSecret, TupleSecret, TupleArguments, Restored, ByCopyreg],
    )
    def test_is_refused_or_pickled(self, cls):
        assert "would ignore" in refusal({"a": cls(x=5)}).cause
        assert [it.x for it in there_and_back([cls(x=5) for _ in range(9)])] == [0] * 9

    def test_the_field_that_it_drops_is_in_no_frame(self):
        assert b"secret" not in pack(Secretive(), allow_pickle=True)

    def test_but_not_by_the_methods_that_its_library_wrote(self):
        assert unpack(pack(Frozen(1)), trusted=True) == Frozen(1)


class Reusing:
    def __init__(self, number):
        self.number = number


def reusing(buffer, fill, result=lambda buffer: buffer):
    def encode(value):
        fill(buffer, value.number)
        return result(buffer)

    cls = type("Reusing", (Reusing,), {})
    return treepack.register(cls, encode=encode, decode=lambda state: state)


def set_first(buffer, number):
    buffer[0] = number


def set_content(buffer, number):
    buffer.content = number


@dataclasses.dataclass(slots=True)
class Cell:
    content: int


REUSED = {
    "record": lambda: reusing(Cell(0), set_content),
    "namespace": lambda: reusing(types.SimpleNamespace(), set_content),
    "registered": lambda: reusing(Hooked(0), set_content),
    "deque": lambda: reusing(collections.deque([0]), set_first),
    "ordered": lambda: reusing(collections.OrderedDict(), set_first),
    "generator": lambda: reusing(random.Random(), random.Random.seed),
    "array": lambda: reusing(np.zeros(1), set_first),
    "view": lambda: reusing(np.zeros(9), set_first, lambda buffer: buffer[:2]),
    "strided": lambda: reusing(np.zeros(9), set_first, lambda buffer: {"x": buffer[::2]}),
    "large": lambda: reusing(np.zeros(2_000_000), set_first),
    "list": lambda: reusing([0], set_first),
    "dict": lambda: reusing({}, set_first, lambda buffer: (buffer,)),
    "bytearray": lambda: reusing(bytearray(1), set_first),
    "array in a dict": lambda: reusing({"x": np.zeros(1)}, lambda it, n: it["x"].fill(n)),
}


class TestAHookThatReusesABuffer:
    @pytest.mark.parametrize("allow_pickle", [False, True])
    @pytest.mark.parametrize("numbers", [[1, 2, 3], [1, 2, 1], [1] * 30 + [2, 1]], ids=len)
    @pytest.mark.parametrize("name", REUSED)
    def test_is_refused(self, name, numbers, allow_pickle):
        tree = list(map(REUSED[name](), numbers[-3:] if name == "large" else numbers))
        with pytest.raises(treepack.PackError, match="overwritten by a later call") as raised:
            pack(tree, allow_pickle=allow_pickle)
        assert raised.value.path == "tree[0]" and "allow_pickle" not in raised.value.cause

    def test_but_a_table_that_never_changes_and_rows_of_one_array_are_not(self):
        table, rows = np.arange(1_000_000), np.arange(6000).reshape(3000, 2)
        cls = type("Row", (Reusing,), {})
        treepack.register(cls, encode=lambda it: (table, rows[it.number]), decode=tuple)
        back = unpack(pack(list(map(cls, range(3000)))))
        assert back[0][0] is back[-1][0] and back[-1][1].tolist() == [5998, 5999]

    @pytest.mark.parametrize(
        "value",
        [Cell(1), Hooked([1]), random.Random(1), collections.deque([np.ones(2), 0.5])],
        ids=type,
    )
    def test_nor_is_a_value_that_stays_as_it_is(self, value):
        cls = type("Row", (Reusing,), {})
        treepack.register(cls, encode=lambda it: (value, it.number), decode=tuple)
        back = unpack(pack(list(map(cls, range(9)))), trusted=True)
        assert [(type(it), number) for it, number in back] == [(type(value), it) for it in range(9)]
