"""Each rule of the format's rows and short header, in frames that are written field by field."""

import datetime as dt
import struct

import pytest

import treepack
from format.craft import EXTENSIONS, Craft, Link, row_bytes, steps, with_header_check
from format.explore import explore, gather, outline
from format.reader import REFERENCES, ROWS, WIDE_TEXT, read
from golden.cases import DECODERS, Edge, Point, Vocabulary
from support.compare import assert_same
from treepack import UnpackError

NONE, LIST_OF_1, DICT_OF_1 = b"\xc8", b"\xa1", b"\xb1"
OBJECT, RECORD, ITEM, ITEMS = b"\xdc", b"\xdd", b"\xde", b"\xdf"
UTC = b"\xdc\0\x88timezone\xc1\xdc\0\x89timedelta\xc3\0\0\0"


def point(craft, mask=0, *values, x=b"\1", y=b"\2", **options):
    template = craft.template("golden.Point", {"x": x, "y": y}, **options)
    return craft.row(RECORD, template, mask, *values)


def record_of(craft, template, mask=0):
    return craft.row(RECORD, template, mask)


def wide_template(craft, width):
    return craft.template("golden.Point", {f"f{j}": NONE for j in range(width)})


def frames(write):
    """The frame whose root `write(craft)` returns, with each header that it can have."""
    craft = Craft()
    root = write(craft)
    return [craft.frame(root), *([craft.short_frame(root)] if root.position < 60_000 else [])]


def verify(frame):
    """Checks the frame without building its tree, unless the root is a leaf."""
    root = treepack.view(frame)
    if isinstance(root, treepack.View):
        root.verify()


def gathered(frame):
    """The root list, after its items have been copied into a new frame."""
    return treepack.unpack(gather(treepack.view(frame)))


def in_list(write):
    """Puts a root in a list, so that a view of the frame is never a leaf."""
    return lambda craft: craft.list(write(craft), 1)


# The forms that a reader must accept, though `pack` seldom or never writes them.
VALID = {
    "ints wider than they need": (lambda c: c.row(b"\xc2\xcf\1", bytes(7), b"\xd0\1"), (1, 1)),
    "a count that is not shortest": (lambda c: c.row(b"\xd8\x81\x80\0\5"), [5]),
    "bytes after the last value": (lambda c: c.row(b"\5\xdd\xff"), 5),
    "a damaged value that is not used": (lambda c: c.row(b"\5\xdd", n=2), 5),
    "keys of each type": (
        lambda c: c.row(b"\xb5\xc8\xca\7\xd5\1b", "a", bytes(range(5))),
        {None: 0, True: 1, 7: 2, b"b": 3, "a": 4},
    ),
    "wide text": (lambda c: c.row(DICT_OF_1, b"\x82\xf9\xe9\x83\xfa\x0d\x54"), {"é": "名"}),
    "an empty list with no column": (lambda c: c.row(ITEMS, c.fields([b"\xff"]), 0), []),
    "the first items of a column": (lambda c: c.row(ITEMS, c.ints(7, n=5), 2), [7, 7]),
    "a list of a row's values": (lambda c: c.row(ITEMS, c.row(b"\1\xa1\2", n=2), 2), [1, [2]]),
    "a row of one link": (lambda c: c.row(ITEM, c.row(ITEM, c.ints(7))), 7),
    "a row as a record column's key": (
        lambda c: c.column("record", 1, 1, c.row("key"), c.row(b"\1")),
        {"key": 1},
    ),
    "a record's defaults": (lambda c: point(c, x=b"\xb0", y=b"\xda\0"), Point({}, set())),
    "a record's second field": (lambda c: point(c, 2, b"\5"), Point(1, 5)),
    "a named tuple's record": (
        lambda c: record_of(c, c.template("golden.Edge", {"source": "a", "target": b"\xc0"}, 4)),
        Edge("a", ()),
    ),
    "a dataclass as an object": (
        lambda c: c.row(OBJECT, 3, "golden.Point", b"\xb2", "x", "y", b"\1\2"),
        Point(1, 2),
    ),
    "a registered type": (lambda c: c.row(OBJECT, 2, "golden.Vocabulary", 5), Vocabulary(5)),
    "UTC": (lambda c: c.row(UTC), dt.UTC),
}

DAMAGED = {
    "more values than bytes": lambda c: c.row(NONE, n=2),
    "no values": lambda c: c.row(NONE, n=0),
    "a size of 2^21": lambda c: c.row(bytes(2**21)),
    "a size that reaches into the header": lambda c: c.row(ITEM, c.column("row", 1, 1)),
    "a float past the end": lambda c: c.row(b"\xcb", bytes(7)),
    "an int past the end": lambda c: c.row(b"\xcd\1"),
    "a str past the end": lambda c: c.row(b"\x82a"),
    "bytes past the end": lambda c: c.row(b"\xd5", 2**63, b"a"),
    "a varint past the end": lambda c: c.row(b"\xd8\x80"),
    "a varint of 2^64": lambda c: c.row(b"\xd8", 2**64),
    "items past the end": lambda c: c.row(b"\xa2\1"),
    "countless items": lambda c: c.row(b"\xd8", 2**64 - 1, b"\1"),
    "a dict's values past the end": lambda c: c.row(b"\xb2\1\2\3"),
    "countless entries": lambda c: c.row(b"\xd6", 2**63, b"\1\1"),
    "invalid text": lambda c: c.row(b"\x81\xff"),
    "invalid text in a key": lambda c: c.row(DICT_OF_1, b"\x81\xff", NONE),
    "half a wide character": lambda c: c.row(b"\x82\xfaa"),
    "a tuple as a key": lambda c: c.row(DICT_OF_1, b"\xc0", NONE),
    "a link as a key": lambda c: c.row(DICT_OF_1, ITEM, c.text("key"), NONE),
    "an object of flavor 1": lambda c: c.row(OBJECT, 1, "deque", b"\xa0", NONE),
    "an object of flavor 6": lambda c: c.row(OBJECT, 6, "date", 1),
    "a name that is bytes": lambda c: c.row(OBJECT, 0, b"\xd5\4date", 1),
    "a name that is a link": lambda c: c.row(OBJECT, 0, ITEM, c.text("date"), 1),
    "an object with no state": lambda c: c.row(OBJECT, 0, "date"),
    "a link into the header": lambda c: c.row(ITEM, 47),
    "a link to its own tag": lambda c: c.row(ITEM, 48),
    "a link to its own column": lambda c: c.row(ITEM, 50),
    "a link that is a huge number": lambda c: c.row(ITEM, 2**63 + 48),
    "a link to an empty column": lambda c: c.row(ITEM, c.ints(1, n=0)),
    "a list longer than its column": lambda c: c.row(ITEMS, c.ints(1, n=2), 3),
    "a list longer than its row": lambda c: c.row(ITEMS, c.row(b"\1\2\3", n=2), 3),
    "an empty list linked into the header": lambda c: c.row(ITEMS, 47, 0),
    "a template that is no row": lambda c: record_of(c, c.ints(3, n=2)),
    "a template after its record": lambda c: record_of(c, Link(60)),
    "a template of no values": lambda c: record_of(c, c.row(3, "golden.Point", n=0)),
    "a template of an odd count": lambda c: record_of(c, c.row(3, "golden.Point", "x", n=3)),
    "a template that is cut short": lambda c: record_of(c, c.row(3, "golden.Point", "x", n=4)),
    "a template of 65 fields": lambda c: record_of(c, wide_template(c, 65)),
    "a template of flavor 2": lambda c: point(c, flavor=2),
    "a template of flavor 5": lambda c: point(c, flavor=5),
    "a template's flavor in two bytes": lambda c: point(c, flavor=b"\xcc\3"),
    "a template's name that is an int": lambda c: record_of(c, c.template(7, {})),
    "a field's name that is a list": lambda c: record_of(
        c, c.template("golden.Point", {"x": NONE, b"\xa0": NONE})
    ),
    "a default that is not empty": lambda c: point(c, y=LIST_OF_1 + NONE),
    "a default that is an object": lambda c: point(c, y=UTC),
    "a default that is a link": lambda c: point(c, y=row_bytes([ITEM, c.ints(1)])),
    "an invalid default that is not used": lambda c: point(c, 2, NONE, y=b"\x81\xff"),
    "a mask with a bit past the fields": lambda c: point(c, 4, NONE),
    "a mask with too few values": lambda c: point(c, 3, NONE),
    "a reference to a row": lambda c: c.references(c.row(OBJECT, 2, "golden.Vocabulary", 5)),
    "a row as a custom column's name": lambda c: c.column("custom", 1, 0, c.row("date"), c.ints(1)),
    "a row as a coded column's words": lambda c: c.column("coded", 1, c.row("word"), b"\0\0"),
}

# Only building the values shows these, so `verify` need not.
UNBUILDABLE = {
    "a key twice": lambda c: c.row(b"\xb2", "a", "a", b"\1\2"),
    "a key twice, in two forms": lambda c: c.row(b"\xb2\1\xca\1\2"),
    "a bytearray as a key": lambda c: c.row(DICT_OF_1, b"\xd7\0", NONE),
    "a member twice": lambda c: c.row(b"\xda\2\1\1"),
    "a list as a member": lambda c: c.row(b"\xdb\1\xa0"),
    "a field twice": lambda c: record_of(
        c, c.row(3, "golden.Point", "x", "y", "x", b"\1\2\3", n=8)
    ),
}


def assert_both_readers_refuse(frame):
    # The second read of some keys or of a template finds them in a cache.
    for _ in range(3):
        with pytest.raises(UnpackError):
            treepack.unpack(frame)
    with pytest.raises((ValueError, LookupError, TypeError)):
        read(frame, DECODERS)


@pytest.mark.parametrize("name", VALID)
def test_a_valid_form_is_read(name):
    write, expected = VALID[name]
    for frame in frames(in_list(write)):
        for found in read(frame, DECODERS), treepack.unpack(frame), gathered(frame):
            assert_same(found, [expected])
        verify(frame)
        explore(treepack.view(frame), 20)
        outline(frame)


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_refused(name):
    for frame in frames(in_list(DAMAGED[name])):
        assert_both_readers_refuse(frame)
        with pytest.raises(UnpackError):
            verify(frame)


@pytest.mark.parametrize("name", UNBUILDABLE)
def test_keys_and_members_are_hashable_and_distinct(name):
    for frame in frames(in_list(UNBUILDABLE[name])):
        assert_both_readers_refuse(frame)


def test_a_name_column_of_2_to_the_63_items_is_refused_like_any_other():
    craft = Craft()
    name = craft.column("str", 2**63, 4, steps(4), blob=b"date")
    frame = craft.frame(craft.list(craft.column("custom", 1, 0, name, craft.ints(1)), 1))
    for use in treepack.unpack, verify, gathered:
        with pytest.raises(UnpackError, match="too few items"):
            use(frame)


def test_the_largest_row():
    (frame,) = frames(lambda craft: craft.row(bytes(2**21 - 1)))
    assert treepack.unpack(frame) == read(frame) == 0


def test_the_widest_template():
    for frame in frames(lambda c: c.row(RECORD, wide_template(c, 64), 1 << 63, b"\7")):
        fields = read(frame, {"golden.Point": dict})
        assert list(fields.values()) == [None] * 63 + [7]
        assert dict(treepack.view(frame)) == fields


def test_each_record_has_a_new_copy_of_a_default():
    def write(craft):
        template = craft.template("golden.Point", {"x": b"\xa0", "y": b"\xd7\1a"})
        return craft.row(b"\xa2", *[RECORD, template, 0] * 2)

    for frame in frames(write) * 2:
        first, second = treepack.unpack(frame)
        first.x.append(1)
        first.y.append(1)
        assert second == Point([], bytearray(b"a"))


@pytest.mark.parametrize(
    ("feature", "values"), [(ROWS, NONE), (WIDE_TEXT, b"\xb1\x82\xf9a\0")], ids=["rows", "wide"]
)
def test_a_feature_needs_its_bit(feature, values):
    craft = Craft()
    root = craft.row(values)
    # Reading the valid frame first puts its keys in the cache.
    for _ in range(3):
        treepack.unpack(craft.short_frame(root))
    assert_both_readers_refuse(craft.short_frame(root, EXTENSIONS & ~feature))


def _shared(craft, inner):
    return craft.references(craft.custom(2, "golden.Vocabulary", inner))


# What puts `inner` one level deeper, or for a record two.
LEVELS = {
    "a list in a row": lambda c, inner: c.row(LIST_OF_1, ITEM, inner),
    "a dict in a row": lambda c, inner: c.row(DICT_OF_1, "key", ITEM, inner),
    "an object in a row": lambda c, inner: c.row(OBJECT, 2, "golden.Vocabulary", ITEM, inner),
    "a linked list": lambda c, inner: c.row(ITEMS, inner, 1),
    "a list column": lambda c, inner: c.list(c.row(ITEM, inner), 1),
    "a reference": _shared,
}


def nest(craft, inner, levels, wraps):
    for level in range(levels):
        inner = wraps[level % len(wraps)](craft, inner)
    return inner


def assert_depth_limit(write, uses=(treepack.unpack, verify, gathered)):
    """`write(craft, depth)` must return a root with `depth` levels under it."""
    for use in uses:
        for frame in frames(in_list(lambda craft: write(craft, 511))):
            use(frame)
        for frame in frames(in_list(lambda craft: write(craft, 512))):
            with pytest.raises(UnpackError, match="512"):
                use(frame)


@pytest.mark.parametrize("names", [*([name] for name in LEVELS), list(LEVELS)], ids=" / ".join)
def test_depth_is_counted_across_rows_and_columns(names):
    wraps = [LEVELS[name] for name in names]
    assert_depth_limit(lambda craft, depth: nest(craft, craft.row(NONE), depth, wraps))


@pytest.mark.parametrize(
    ("innermost", "height"),
    [
        (lambda c: c.row(b"\xa0"), 1),
        (lambda c: c.row(ITEMS, c.ints(1), 0), 1),
        (point, 2),
        (lambda c: point(c, 1, b"\xa0"), 3),
        (lambda c: c.row(UTC), 4),
    ],
    ids=["empty list", "empty linked list", "record of defaults", "record", "UTC"],
)
def test_the_height_of_the_innermost_value(innermost, height):
    assert_depth_limit(
        lambda craft, depth: craft.row(LIST_OF_1 * (depth - height), ITEM, innermost(craft))
    )


def test_a_default_list_adds_no_depth():
    # A gathered copy stores the list in a column, where it does count.
    assert_depth_limit(
        lambda craft, depth: craft.row(LIST_OF_1 * (depth - 2), ITEM, point(craft, x=b"\xa0")),
        uses=(treepack.unpack, verify),
    )


def test_a_row_in_a_shared_object_counts_at_each_use():
    def write(craft, depth):
        shared = _shared(craft, craft.row(LIST_OF_1 * 299, NONE))
        return craft.row(b"\xa2", ITEM, shared, LIST_OF_1 * (depth - 301), ITEM, shared)

    assert_depth_limit(write)


def test_a_long_chain_of_links_has_no_depth():
    link = [lambda craft, inner: craft.row(ITEM, inner)]
    (frame,) = frames(in_list(lambda craft: nest(craft, craft.row(b"\7"), 50_000, link)))
    assert treepack.unpack(frame) == gathered(frame) == list(treepack.view(frame)) == [7]


def short_frame(**changes):
    """A frame of 64 bytes that holds 7, with some fields changed and a check that matches."""
    craft = Craft(bytes(32))
    frame = bytearray(craft.short_frame(craft.ints(7), REFERENCES))
    offsets = {"features": 6, "length": 8, "structure": 10, "root": 12}
    for name, value in changes.items():
        struct.pack_into("<H", frame, offsets[name], value)
    return with_header_check(frame)


@pytest.mark.parametrize("changes", [{}, {"features": 0x1FF8}, {"structure": 48}], ids=str)
def test_a_valid_short_header(changes):
    assert treepack.unpack(short_frame(**changes)) == read(short_frame(**changes)) == 7


@pytest.mark.parametrize(
    "changes",
    [
        *({"features": bit} for bit in (1, 2, 4, 8192, 32768)),
        *({"length": length} for length in (0, 32, 56, 80)),
        *({"structure": size} for size in (0, 3, 49, 65535)),
        *({"root": position} for position in (0, 16, 47, 52, 65535)),
    ],
    ids=str,
)
def test_an_impossible_short_header(changes):
    assert_both_readers_refuse(short_frame(**changes))


def test_every_flipped_bit_of_a_short_header_is_noticed():
    for bit in range(16 * 8):
        frame = bytearray(short_frame())
        frame[bit // 8] ^= 1 << bit % 8
        assert_both_readers_refuse(bytes(frame))
