"""Strategies for the types of other libraries."""

import argparse
import array
import datetime
import io
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import polars.testing.parametric as polars_strategies
import pyarrow as pa
import pytz
import torch
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from tensordict import TensorDict

from support import models, strategies

seeds = st.integers(0, 2**16).map(np.random.default_rng)
units = st.sampled_from(["s", "ms", "us", "ns"])
zones = st.sampled_from(
    [
        *(None, datetime.UTC, datetime.timezone(datetime.timedelta(hours=-3))),
        *(zoneinfo.ZoneInfo("Europe/Paris"), pytz.timezone("Asia/Tokyo"), pytz.FixedOffset(90)),
    ]
)
texts = st.text(max_size=20)
labels = st.none() | texts | st.integers(0, 9)


def some(values, count):
    return st.lists(st.none() | values, min_size=count, max_size=count)


@st.composite
def pandas_columns(draw, count):
    numbers = draw(seeds).integers(0, 100, count)
    days = pd.date_range("2021-10-30", periods=count, freq="7h", tz=draw(zones), unit=draw(units))
    small, words = draw(some(st.integers(0, 99), count)), draw(some(texts, count))
    makers = [
        lambda: numbers.astype(draw(st.sampled_from(["?", "u1", "i8", "f4", "f8", "c16"]))),
        lambda: pd.array(
            small, draw(st.sampled_from(["Int8", "UInt64", "Float32", "int8[pyarrow]"]))
        ),
        lambda: pd.array([(it and it > 50) or None for it in small], "boolean"),
        lambda: pd.array(
            words, draw(st.sampled_from(["str", "string[python]", "string[pyarrow]"]))
        ),
        lambda: pd.Categorical(words, ordered=draw(st.booleans())),
        lambda: pd.cut(numbers, [0, 10, 50]),
        lambda: pd.Index(draw(some(texts | st.integers() | st.dates(), count)), object),
        lambda: days,
        lambda: days.where(numbers > 20),
        lambda: pd.timedelta_range("1s", periods=count, freq="2min", unit=draw(units)),
        lambda: pd.period_range(
            "2020", periods=count, freq=draw(st.sampled_from(["M", "3D", "Q"]))
        ),
        lambda: pd.interval_range(0, periods=count, closed="left"),
    ]
    return draw(st.sampled_from(makers))()


def indexes(count):
    plain = st.builds(pd.Index, pandas_columns(count), name=labels)
    levels = st.lists(some(texts, count) | some(st.integers(0, 3), count), min_size=1, max_size=3)
    ranges = st.builds(pd.RangeIndex, st.just(range(5, 5 + 2 * count, 2)), name=labels)
    return plain | ranges | levels.map(pd.MultiIndex.from_arrays)


@st.composite
def frames(draw):
    count, width = draw(st.integers(0, 6)), draw(st.integers(0, 5))
    columns = {at: pd.Series(draw(pandas_columns(count))) for at in range(width)}
    frame = pd.DataFrame(columns, range(count))
    frame.index, frame.columns = draw(indexes(count)), draw(indexes(width))
    frame.attrs = draw(st.dictionaries(texts, st.integers(), max_size=1))
    return frame.iloc[draw(st.slices(count)), draw(st.slices(width))] if count * width else frame


series = st.integers(0, 6).flatmap(
    lambda count: st.builds(
        lambda values, index, name: pd.Series(values, name=name).set_axis(index),
        *(pandas_columns(count), indexes(count), labels),
    )
)
ticks = st.integers(0, 2 * 10**9)
times = st.builds(
    lambda at, unit, zone: pd.Timestamp(at, unit=unit, tz=zone).as_unit(unit), ticks, units, zones
) | st.builds(lambda span, unit: pd.Timedelta(np.timedelta64(-span, unit)), ticks, units)

_ARROW_COLUMNS = [
    (pa.bool_(), st.booleans()),
    (pa.int16(), st.integers(-9, 9)),
    (pa.null(), st.none()),
    (pa.string(), texts),
    (pa.string_view(), texts),
    (pa.large_binary(), st.binary(max_size=5)),
    (pa.timestamp("us", "Asia/Tokyo"), st.integers(0, 10**12)),
    (pa.decimal128(5, 2), st.decimals(0, 9, places=2)),
    (pa.dictionary(pa.int8(), pa.string(), ordered=True), st.sampled_from("abc")),
    (pa.list_(pa.string_view()), st.lists(texts, max_size=2)),
    (pa.struct([("a", pa.binary_view())]), st.fixed_dictionaries({"a": st.binary(max_size=20)})),
    (pa.map_(pa.string(), pa.int8()), st.dictionaries(texts, st.integers(0, 9), max_size=2)),
    (pa.uuid(), st.binary(min_size=16, max_size=16)),
]


@st.composite
def arrow_tables(draw):
    kinds = draw(st.lists(st.sampled_from(_ARROW_COLUMNS), min_size=1, max_size=3))
    metadata = st.none() | st.dictionaries(texts, texts, min_size=1, max_size=2)
    fields = [pa.field(draw(texts), kind, metadata=draw(metadata)) for kind, _ in kinds]
    schema, batches = pa.schema(fields, draw(metadata)), []
    for count in draw(st.lists(st.integers(0, 9), max_size=3)):
        columns = [pa.array(draw(some(values, count)), kind) for kind, values in kinds]
        batches.append(pa.record_batch(columns, schema=schema))
    whole = batches[0] if len(batches) == 1 else pa.Table.from_batches(batches, schema)
    return whole.slice(min(len(whole), draw(st.integers(0, 3))), draw(st.integers(0, 20)))


@st.composite
def scipy_matrices(draw):
    form = draw(st.sampled_from(["csr", "csc", "bsr", "coo", "dia", "dok", "lil"]))
    cls = getattr(sparse, f"{form}_{draw(st.sampled_from(['array', 'matrix']))}")
    shape = draw(st.tuples(st.integers(1, 6), st.integers(1, 6)))
    if cls in (sparse.coo_array, sparse.csr_array) and draw(st.booleans()):
        shape = shape[:1] if form == "csr" else (*shape, 2)
    dtype = draw(st.sampled_from(["?", "i2", "f4", "f8", "c16"]))
    matrix = cls((draw(seeds).integers(0, 9, shape) // 6).astype(dtype))
    if hasattr(matrix, "indptr") and draw(st.booleans()):
        matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
    return matrix


@st.composite
def images(draw):
    mode, size = draw(st.sampled_from(Image.MODES)), draw(st.tuples(*[st.integers(0, 11)] * 2))
    image = Image.new(mode, size)
    image.frombytes(draw(seeds).bytes(len(image.tobytes())))
    if mode in ("P", "PA"):
        image.putpalette(draw(seeds).bytes(48), draw(st.sampled_from(["RGB", "RGBA"])))
    if mode in ("L", "RGB") and all(size) and draw(st.booleans()):
        form = draw(st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "BMP", "WEBP", "PPM"]))
        image.save(file := io.BytesIO(), form, dpi=(72, 72))
        return Image.open(file)
    image.info = draw(st.dictionaries(texts, st.binary(max_size=3), max_size=2))
    return image


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64]))
    dense = torch.from_numpy(draw(seeds).integers(0, 9, (4, 6)) // 6).to(dtype)
    rows = [dense[:count] for count in draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    lengths = torch.tensor([1, 0]), torch.tensor([2, 3])
    makers = [
        *(dense.to_sparse, dense.to_sparse_csr, dense.to_sparse_csc),
        lambda: dense.to_sparse(1),
        lambda: dense.to_sparse_bsr((2, 3)),
        lambda: torch.sparse_coo_tensor([[1, 0, 1]], dense[0, :3], (2,), check_invariants=True),
        lambda: torch.nested.nested_tensor(rows),
        lambda: jagged,
        lambda: jagged.transpose(1, 2),
        lambda: torch.nested.narrow(dense[:2], 1, *lengths, layout=torch.jagged),
    ]
    tensor = draw(st.sampled_from(makers))()
    return tensor.detach().requires_grad_(dtype.is_floating_point and draw(st.booleans()))


@st.composite
def tensor_dicts(draw):
    values = torch.from_numpy(draw(seeds).random((2, 3)))
    entries = {"x": values.bfloat16(), "inner": {"y": values > 0.5}, "note": draw(texts)}
    shape, names = draw(st.sampled_from([([], None), ([2], ["rows"]), ([2, 3], [None, "b"])]))
    device = draw(st.sampled_from([None, "cpu"]))
    return TensorDict(entries, shape, device, names, lock=draw(st.booleans()))


WITHOUT_ARROW_FORM = [pl.Int128, pl.UInt128]
STRATEGIES = {
    "records": st.builds(
        lambda make, x, y: make(x, y),
        *(st.sampled_from(list(models.MAKERS.values())), st.integers(), texts),
    ),
    "standard": st.one_of(
        st.fractions(),
        strategies.dtypes,
        seeds,
        st.builds(array.array, st.just("d"), st.lists(st.floats())),
        st.builds(argparse.Namespace, rate=st.floats()),
        st.builds(OSError, st.integers(0, 40), texts, texts),
    ),
    "DataFrame": frames(),
    "Series": series,
    "Index": st.integers(0, 6).flatmap(indexes),
    "times": times,
    "pyarrow": arrow_tables(),
    "polars": polars_strategies.dataframes(max_cols=3, excluded_dtypes=WITHOUT_ARROW_FORM)
    | polars_strategies.series(excluded_dtypes=WITHOUT_ARROW_FORM),
    "scipy": scipy_matrices(),
    "PIL": images(),
    "torch": tensors(),
    "TensorDict": tensor_dicts(),
}
