"""`allow_pickle`: what would be refused is pickled alone, and only if both ends ask."""

import collections
import dataclasses
import datetime
import io
import multiprocessing
import pickle
import pstats
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given

import treepack
from support import strategies
from support.compare import assert_same
from support.memory import linux_only
from support.roundtrip import feature_bits, is_view_of, placed, refusal
from treepack import PackError, UnpackError, pack, unpack, view
from treepack.cli import main

REFERENCES, PICKLES = 8, 512
ran = []


class Homemade:
    def __init__(self, content):
        self.content = content


class Runs:
    def __reduce__(self):
        return note, ()


def note():
    ran.append(True)


class Zone(datetime.tzinfo):
    def utcoffset(self, _):
        return datetime.timedelta(hours=1)


class Table(dict):
    pass


@dataclasses.dataclass
class Row:
    x: object


@dataclasses.dataclass
class Locked:
    x: int
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __reduce__(self):
        return Locked, (self.x,)


def annotated(value):
    value.note = "kept"
    return value


def there_and_back(tree):
    return unpack(pack(tree, allow_pickle=True), allow_pickle=True)


def pickled_classes(tree):
    """The names of types lie in a frame as text."""
    return sorted(
        set(
            re.findall(
                r"pickle:[\w.]+:([A-Za-z]+)", pack(tree, allow_pickle=True).decode("latin-1")
            )
        )
    )


WITH_METADATA = np.dtype([("a", "i4")], metadata={"unit": "m"})
REFUSED = {
    "class": Homemade([1]),
    "function": len,
    "type": Homemade,
    "ellipsis": ...,
    "dict subclass": Table(a=1),
    "UserDict": collections.UserDict(a=1),
    "iterator": iter([1, 2]),
    "factory": collections.defaultdict(Table, a=1),
    "attribute": annotated(Row(1)),
    "array subclass": np.zeros(2, "S1").view(np.char.chararray),
    "dtype metadata": np.zeros(2, WITH_METADATA),
    "objects with metadata": np.zeros(2, np.dtype("O", metadata={"a": 1})),
    "scalar with metadata": np.zeros(2, WITH_METADATA)[0],
    "long range": range(2**5000),
    "zone": datetime.datetime(2020, 1, 1, tzinfo=Zone()),
    "SeedSequence": np.random.SeedSequence(0),
}


@pytest.mark.parametrize("value", REFUSED.values(), ids=REFUSED)
def test_whatever_is_refused_comes_back_as_pickle_gives_it(value):
    assert "allow_pickle=True" in refusal({"a": [value]}).cause
    expected = pickle.dumps(pickle.loads(pickle.dumps(value)))
    assert pickle.dumps(pickle.loads(pickle.dumps(there_and_back(value)))) == expected
    column = [np.arange(2), Row(0), value, np.ones(1), None, datetime.datetime.min] * 9
    for tree in column, [{"key": it} for it in column], [value] * 9:
        back = there_and_back(tree)
        assert list(map(type, back)) == list(map(type, tree))
    assert_same(there_and_back(column)[3::6], column[3::6])


def test_only_the_refused_value_is_pickled():
    rows = [Row(n) for n in range(300)]
    rows[7], rows[200].x = annotated(Row(7)), Homemade(1)
    arrays = [np.arange(2), np.zeros(1, WITH_METADATA), np.ones((2, 2))] * 3
    tree = {"rows": rows, "arrays": arrays, "day": REFUSED["zone"]}
    assert pickled_classes(tree) == ["Homemade", "Row", "Zone", "ndarray"]
    assert view(pack(tree, allow_pickle=True))["rows"][8]["x"] == 8
    back = there_and_back(tree)
    assert back["rows"][7].note == "kept" and back["rows"][299] == Row(299)
    assert_same(back["arrays"], arrays)


def test_a_repeated_time_zone_changes_nothing():
    tree = {name: datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC) for name in ("start", "end")}
    assert pack(tree, allow_pickle=True) == pack(tree)


@strategies.quick
@given(strategies.trees)
def test_a_tree_that_packs_gets_no_pickle(tree):
    frame = pack(tree, allow_pickle=True)
    assert_same(unpack(frame, trusted=True), unpack(pack(tree), trusted=True))
    assert not feature_bits(frame) & PICKLES
    # Only a value that is met twice makes a difference, and unpacking gives each place its own.
    separate = unpack(pack(tree), trusted=True)
    frame = pack(separate, allow_pickle=True)
    assert frame == pack(separate) or feature_bits(frame) & REFERENCES


def test_an_object_met_twice_is_one():
    first, second = there_and_back([shared := Homemade(1), {"again": shared}])
    assert first is second["again"]


def test_pickled_keys():
    assert there_and_back({len: 1, Homemade: {min, max}}) == {len: 1, Homemade: {min, max}}


def test_large_buffers_are_aligned_views():
    arrays = [np.ones(4099, "u1"), np.arange(999.0), np.ones((40, 40), order="F"), np.ones(2)]
    frame = placed(pack(Homemade(arrays), allow_pickle=True))
    back = unpack(frame, allow_pickle=True).content
    assert_same(back, arrays)
    assert [is_view_of(it, frame) for it in back] == [True, True, True, False]
    assert all(it.flags.aligned and it.flags.writeable for it in back)
    parts = treepack.pack_parts(Homemade(large := np.ones(9999)), allow_pickle=True)
    assert any(np.shares_memory(part, large) for part in parts)


def cyclic():
    node = {"children": []}
    node["children"].append({"parent": node})
    return node


@pytest.mark.parametrize("count", [1, 3, 40])
def test_cycles(count):
    tree = {"nodes": [cyclic() for _ in range(count)], "beside": np.arange(3)}
    back = there_and_back(tree)
    assert all(node["children"][0]["parent"] is node for node in back["nodes"])
    assert view(pack(tree, allow_pickle=True))["beside"].tolist() == [0, 1, 2]


def test_a_tree_that_would_blow_up():
    tree = [1]
    for _ in range(60):
        tree = [tree, tree]
    back = there_and_back(tree)
    assert back[0] is back[1]


def test_a_record_that_leaves_a_field_out_of_its_pickle():
    assert [it.x for it in there_and_back([Locked(n) for n in range(20)])] == list(range(20))


def test_what_pickle_refuses_too_has_its_path():
    with pytest.raises(PackError, match="cannot pack or pickle this function") as caught:
        pack({"a": [Homemade(1), Row(lambda: 0)]}, allow_pickle=True)
    assert caught.value.path == 'tree["a"][1].x'


def test_a_fault_in_a_hook_is_not_hidden():
    class Hooked:
        pass

    treepack.register(Hooked, encode=lambda _: int("x"), decode=print)
    with pytest.raises(PackError, match="invalid literal"):
        pack([Hooked()], allow_pickle=True)
    assert "allow_pickle" not in refusal([Hooked()]).cause


def test_an_interrupt_is_not_wrapped():
    class Interrupts:
        def __reduce__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pack([Interrupts()], allow_pickle=True)


def test_nothing_runs_unless_the_receiver_allows_it(tmp_path, capsys):
    ran.clear()
    treepack.save({"ok": [1], "rows": [Runs()]}, path := tmp_path / "a.tpk", allow_pickle=True)
    frame, lazy = path.read_bytes(), view(path)
    assert feature_bits(frame) & PICKLES
    for read in (
        lambda: unpack(frame),
        lambda: unpack(frame, trusted=True),
        lambda: treepack.load(path),
        lambda: treepack.read(io.BytesIO(frame)),
        lazy.unpack,
    ):
        with pytest.raises(UnpackError, match="Runs' was pickled.*allow_pickle=True") as caught:
            read()
        assert caught.value.path == 'tree["rows"][0]'
    with pytest.raises(UnpackError, match="was pickled"):
        lazy["rows"][0]
    lazy.verify()
    assert lazy["ok"][0] == 1
    assert main(["verify", str(path)]) == main(["inspect", str(path)]) == 0
    assert "0: pickle:codec.test_pickle:Runs" in capsys.readouterr().out
    assert not ran
    lazy["rows"].unpack(allow_pickle=True)
    assert ran == [True]
    # What was allowed once is not remembered.
    with pytest.raises(UnpackError):
        unpack(frame)


def test_a_record_s_module_is_imported_as_pickle_would(tmp_path):
    treepack.save(pstats.SortKey.TIME, path := tmp_path / "a", allow_pickle=True)
    script = f"import treepack; print(repr(treepack.load({str(path)!r}, allow_pickle=True)))"
    assert b"SortKey.TIME" in subprocess.check_output([sys.executable, "-c", script])


def test_packed_and_streams():
    packed = pickle.loads(pickle.dumps(treepack.Packed(Homemade(1), allow_pickle=True)))
    assert packed.unpack(allow_pickle=True).content == 1
    treepack.write(Homemade(2), stream := io.BytesIO(), allow_pickle=True)
    stream.seek(0)
    assert [it.content for it in treepack.iter_read(stream, allow_pickle=True)] == [2]


def echo(requests, replies):
    replies.put(Homemade(next(iter(requests)).content + 1))


@linux_only
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_channel_s_default_goes_with_its_handle(method):
    requests, replies = treepack.Channel(allow_pickle=True), treepack.Channel(allow_pickle=True)
    child = multiprocessing.get_context(method).Process(target=echo, args=(requests, replies))
    child.start()
    requests.put(Homemade(1))
    assert pickle.loads(pickle.dumps(replies)).get(timeout=60).content == 2
    child.join()
    with pytest.raises(PackError):
        requests.put(Homemade(1), allow_pickle=False)


@linux_only
def test_a_channel_and_a_shared_tree_refuse_by_default():
    with treepack.Channel() as channel:
        with pytest.raises(PackError):
            channel.put(Runs())
        channel.put(Runs(), allow_pickle=True)
        with pytest.raises(UnpackError, match="was pickled"):
            channel.get()
    with pytest.raises(PackError):
        treepack.share([Homemade(1)])
    assert treepack.share([Homemade(1)], allow_pickle=True)[0].content == 1
