from collections.abc import Mapping

from hypothesis import given
from hypothesis import strategies as st

from support.compare import assert_same
from support.roundtrip import placed, round_trip
from support.strategies import arrays, like_arrays, plain_trees, quick, trees
from treepack import Ragged, View, pack, pack_into, pack_parts, unpack, view

options = st.fixed_dictionaries(
    {"checksum": st.booleans(), "compress": st.sampled_from([None, "lz4", "zstd"])}
)


@quick
@given(st.lists(plain_trees, max_size=4))
def test_plain_trees_come_back(tree):
    round_trip(tree)


@quick
@given(trees, options, st.booleans(), st.integers(0, 16))
def test_any_tree_comes_back_under_any_options(tree, options, copy, offset):
    assert_same(unpack(placed(pack(tree, **options), offset), copy=copy), tree)


@quick
@given(st.lists(arrays(), max_size=5))
def test_arrays_keep_their_order_in_memory(tree):
    for result, source in zip(round_trip(tree), tree, strict=True):
        assert result.flags.aligned
        assert result.flags.f_contiguous if source.flags.fnc else result.flags.c_contiguous


@quick
@given(trees, options)
def test_every_way_of_packing_writes_the_same_bytes(tree, options):
    frame = pack(tree, **options)
    buffer = bytearray(b"\xff" * len(frame))
    pack_into(tree, buffer, **options)
    assert buffer == frame == b"".join(pack_parts(tree, **options))


def assert_shows(lazy, tree):
    if not isinstance(lazy, View):
        assert_same(lazy, tree)
        return
    assert_same(lazy.unpack(), tree)
    assert len(lazy) == len(tree)
    if isinstance(lazy, Mapping):
        assert_same(list(lazy), list(tree))
        pairs = zip(lazy.values(), tree.values(), strict=True)
    else:
        pairs = zip(lazy, tree, strict=True)
    for child, expected in pairs:
        assert_shows(child, expected)


@quick
@given(st.lists(plain_trees, max_size=3), options)
def test_a_view_shows_the_same_tree(tree, options):
    lazy = view(pack(tree, **options))
    lazy.verify()
    assert_shows(lazy, tree)


@quick
@given(st.lists(trees, max_size=3))
def test_any_subtree_unpacks_alone(items):
    lazy = view(pack([[item] for item in items]))
    lazy.verify()
    for index, item in enumerate(items):
        assert_same(lazy[index].unpack(), [item])


@quick
@given(like_arrays())
def test_like_arrays_make_a_ragged(rows):
    assert_same(view(pack(rows)).to_ragged(), Ragged.from_arrays(rows))
