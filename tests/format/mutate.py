"""Mutations that know the format, so that most of them get past its first checks."""

from format.craft import Craft, Link, constant, table, with_header_crc
from format.reader import KINDS, Reader, parse_column
from format.reader_cursor import Cursor
from format.reader_types import CONTAINERS, VALUES

NAMES = [name.encode() for name in [*VALUES, *CONTAINERS]]
EDGES = [2**bits + step for bits in (7, 8, 16, 31, 32, 40, 62, 63) for step in (-1, 0)]
BYTES = [*range(26), 0x7F, 0x80, 0x81, 0x82, 0x84, 0x88, 0xED, 0xF9, 0xFA, 0xFF, *range(96, 105)]


class _Recorder(Cursor):
    """Notes each field that it reads, in the form that `Craft.fields` takes."""

    def __init__(self, data, start):
        super().__init__(data, start)
        self.fields = []

    def _note(self, read, form=lambda value: value):
        count = len(self.fields)
        value = read()
        self.fields[count:] = [form(value)]
        return value

    def take(self, size):
        take = super().take
        return self._note(lambda: take(size))

    def varint(self):
        return self._note(super().varint)

    def link(self):
        return self._note(super().link, Link)


class Seed:
    """A valid frame, taken apart into columns: (position, blob, fields, referenced positions)."""

    def __init__(self, frame, decoders):
        reader = Reader(frame, decoders)
        reader.tree()
        self.data, self.columns = reader.data, []
        pending, seen = list(reader.columns), set()
        while pending:
            if (position := pending.pop()) in seen:
                continue
            seen.add(position)
            recorder = _Recorder(reader.structure, position)
            column = parse_column(recorder)
            targets = (
                [column.positions[i] for i in range(column.n)] if column.kind == "reference" else []
            )
            self.columns.append((position, getattr(column, "blob", b""), recorder.fields, targets))
            pending += [field.position for field in recorder.fields if isinstance(field, Link)]
        self.columns.sort()


def mutate(seeds, random):
    """A frame made from one seed, whose columns may be changed or linked to another's."""
    seed, donor = random.choice(seeds), random.choice(seeds)
    craft, written = Craft(_bytes(seed.data, random) if random.random() < 0.1 else seed.data), []
    if random.random() < 0.3:
        _write(craft, donor, [], written, random)
    victims = random.choices(range(len(seed.columns)), k=random.choice([0, 1, 1, 1, 1, 2, 2, 4]))
    _write(craft, seed, victims, written, random)
    codec = random.choice([None] * 6 + ["lz4", "zstd"])
    cuts = [random.randrange(4096) for _ in range(random.randrange(4))]
    frame = craft.frame(written[-1], random.random() < 0.1, codec, cuts, random.random() < 0.5)
    if victims and random.random() < 0.9:
        return frame
    end = random.choice([44, 128, len(frame)])
    damaged = with_header_crc(_bytes(frame[:end], random) + frame[end:])
    return damaged if random.random() < 0.9 else frame[: random.randrange(len(frame))]


def _write(craft, seed, victims, written, random):
    moved = {}
    for index, (position, blob, fields, targets) in enumerate(seed.columns):
        fields = [moved[field.position] if isinstance(field, Link) else field for field in fields]
        if targets:
            fields[2:4] = [table(moved[target].position for target in targets)]
        for _ in range(victims.count(index)):
            blob, fields = _column(blob, fields, written, random)
        moved[position] = craft.fields(fields, blob)
        written.append(moved[position])


def _column(blob, fields, written, random):
    links = [at for at, field in enumerate(fields) if isinstance(field, Link)]
    at, roll = random.randrange(len(fields)), random.random()
    if roll < 0.3 and links:
        fields[random.choice(links)] = random.choice(written)
    elif roll < 0.3 and blob:
        blob = _bytes(blob, random)
    elif roll < 0.4 and blob:
        blob = random.choice([*NAMES, blob[:-1], blob * 2])
        fields = [fields[0], 1, len(blob), 0, len(blob)]
    elif roll < 0.45 and written:
        target = random.choice(written).position
        fields = [17, random.choice([1, 2, 300]), constant(target), constant(random.randrange(2))]
    elif roll < 0.5:
        fields[0] = random.choice(list(KINDS))
    elif roll < 0.55:
        fields[at : at + 2] = [constant(random.choice([-1, 1, 1]) * (_number(1, random) >> 1))]
    elif isinstance(fields[at], bytes):
        fields[at] = _bytes(fields[at], random)
    else:
        fields[at] = _number(fields[at] if isinstance(fields[at], int) else 1, random)
    return blob, fields


def _number(value, random):
    near = [0, 1, value + 1, max(value - 1, 0), value * 2, random.randrange(300)]
    return random.choice(near if random.random() < 0.7 else [*EDGES, 2**64 - 1])


def _bytes(raw, random):
    changed = bytearray(raw)
    for _ in range(random.choice([1, 1, 2, 4]) if raw else 0):
        at = random.randrange(len(raw))
        flipped, stepped = raw[at] ^ (1 << random.randrange(8)), raw[at] + random.choice([-1, 1])
        changed[at] = random.choice([flipped, stepped % 256, random.choice(BYTES)])
    return bytes(changed)
