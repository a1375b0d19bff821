"""The building blocks of docs/format.md: varints, links, ints and offsets."""


def check(rule):
    if not rule:
        raise ValueError("the frame breaks a rule of the format")


def distinct(container, items):
    """`container(items)`, which must not have merged any of them."""
    built = container(items)
    check(len(built) == len(items))
    return built


class Vector:
    """`n` values made on demand, since a constant vector may be very long."""

    def __init__(self, n, value):
        self._n, self._value = n, value

    def __getitem__(self, i):
        check(0 <= i < self._n)
        return self._value(i)


class Cursor:
    """Reads fields one after another, from `start`. Links count back from there."""

    def __init__(self, data, start):
        self.data, self.start, self.at = data, start, start

    def take(self, size):
        check(self.at + size <= len(self.data))
        self.at += size
        return self.data[self.at - size : self.at]

    def byte(self):
        return self.take(1)[0]

    def varint(self):
        value = 0
        for shift in range(0, 70, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        check(byte < 0x80 and value < 2**64)
        return value

    def text(self):
        return self.take(self.varint()).decode()

    def link(self):
        distance = self.varint()
        check(distance >= 1)
        return self.start - distance

    def position(self):
        """A row names a column by its position, not by its distance."""
        return self.varint()

    def links(self, count):
        return [self.link() for _ in range(count)]

    def ints(self, n):
        form = self.byte()
        if form:
            return self._table(n, form & 0x7F, signed=form > 0x80)
        z = self.varint()
        return Vector(n, lambda _: -(z + 1) // 2 if z % 2 else z // 2)

    def offsets(self, n):
        form = self.byte()
        if form:
            ends = self._table(n, form, signed=False)
        else:
            step = self.varint()
            ends = Vector(n, lambda i: (i + 1) * step)

        def span(i):
            start = ends[i - 1] if i else 0
            check(start <= ends[i])
            return range(start, ends[i])

        return Vector(n, span)

    def _table(self, n, width, signed):
        check(width in (1, 2, 4, 8))
        raw = self.take(n * width)
        return Vector(
            n, lambda i: int.from_bytes(raw[i * width : (i + 1) * width], "little", signed=signed)
        )
