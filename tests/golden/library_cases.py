"""Golden frames of other libraries' types. A case must not change once it has a file."""

import datetime
import decimal
import io

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pydantic_core
import pytz
import torch
from dateutil import relativedelta, tz
from PIL import Image
from PIL.PngImagePlugin import iTXt
from PIL.TiffImagePlugin import IFDRational
from scipy import sparse
from tensordict import NonTensorStack, TensorDict
from torch.torch_version import TorchVersion

from golden.cases import case, counting
from support import models

LIBRARY_CASES = []


@case(LIBRARY_CASES, "libraries/records")
def records():
    return {name: make(1, "b") for name, make in models.MAKERS.items()}


@case(LIBRARY_CASES, "libraries/pandas")
def of_pandas():
    days = pd.date_range("2020-10-24", periods=3, tz="Europe/Paris", name="day", unit="us")
    frame = pd.DataFrame(
        {
            "float": [0.5, np.nan, 2],
            "int": pd.array([1, None, 3], "UInt8"),
            "other float": counting("f8", 3),
            "nullable": pd.array([None, 1.5, 2], "Float32"),
            "bool": pd.array([True, None, False]),
            "object": pd.Series([{"a": 1}, pd.NA, pd.NaT], dtype=object).values,
            "category": pd.Categorical([3, None, 1], [3, 2, 1], ordered=True),
            "naive": counting("i8", 3).view("M8[s]"),
            "zoned": days,
            "span": counting("i8", 3).view("m8[ms]"),
            "period": pd.period_range("2020-01", periods=3, freq="M"),
            "interval": pd.interval_range(0, 3),
            "python": pd.array(["a", None, "名"], "string[python]"),
            "arrow": pd.array(["a", None, "名"], "string[pyarrow]"),
            "lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
        },
        days,
    )
    frame.columns = frame.columns.astype(object)
    frame.attrs["source"] = "test"
    levels = pd.MultiIndex.from_arrays([[1, 1, None], [0.5, 1.5, 0.5]], names=["a", None])
    return {
        "frame": frame,
        "series": pd.Series(counting("i2", 3), levels, name=("x", 1)),
        "range": pd.RangeIndex(9, 0, -2, name="n"),
        **{name: pd.Index(frame[name]) for name in ("category", "span", "period", "interval")},
        "scalars": [days[1], days[0] - days[1], frame["period"].iloc[0], pd.Interval(0, 1.5)],
    }


@case(LIBRARY_CASES, "libraries/pandas_spans")
def of_pandas_spans():
    spans = pd.array(counting("i8", 3).view("m8[ms]"))
    return {"spans": spans, "none": spans[:0]}


@case(LIBRARY_CASES, "libraries/arrow")
def of_arrow():
    field = pa.field("id", pa.int32(), nullable=False, metadata={"unit": "m"})
    schema = pa.schema([field, ("text", pa.dictionary(pa.int8(), pa.string()))], {"by": "test"})
    batch = pa.record_batch([[1, 2], ["a", None]], schema=schema)
    return {"batch": batch, "table": pa.Table.from_batches([batch, batch.slice(1)])}


@case(LIBRARY_CASES, "libraries/polars")
def of_polars():
    columns = {
        "text": ["a", None],
        "enum": pl.Series(["b", None], dtype=pl.Enum(["c", "b"])),
        "day": [datetime.date(2020, 1, 1), None],
        "price": [decimal.Decimal("1.50"), None],
        "nested": [{"a": [1]}, {"a": []}],
    }
    return {"frame": pl.DataFrame(columns), "series": pl.Series([1.5, None])}


@case(LIBRARY_CASES, "libraries/scipy")
def of_scipy():
    dense = counting("f4", 2, 4) % 3
    forms = "csr", "csc", "bsr", "coo", "dia", "dok", "lil"
    names = [f"{form}_{kind}" for form in forms for kind in ("array", "matrix")]
    return {name: getattr(sparse, name)(dense) for name in names}


@case(LIBRARY_CASES, "libraries/pillow")
def of_pillow():
    color, indexed = Image.fromarray(counting("u1", 2, 3, 3)), Image.fromarray(counting("u1", 2, 3))
    color.info = {"dpi": IFDRational(72, 1), "title": iTXt("名", "ja", "key")}
    indexed.putpalette(bytes(range(24)), "RGBA")
    color.save(file := io.BytesIO(), "PNG")
    return {"color": color, "indexed": indexed, "opened": Image.open(file)}


@case(LIBRARY_CASES, "libraries/torch")
def of_torch():
    dense = torch.arange(8.0).reshape(2, 4) % 3
    rows = [dense, dense[:1]]
    entries = {"x": dense, "inner": {"y": dense[:, 0]}, "note": "text"}
    return {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "bsc": dense.to_sparse_bsc((1, 2)),
        "nested": torch.nested.nested_tensor(rows),
        "jagged": torch.nested.nested_tensor(rows, layout=torch.jagged),
        "TensorDict": TensorDict(entries, [2], names=["batch"]),
    }


@case(LIBRARY_CASES, "libraries/parsed")
def of_parsers():
    summer = datetime.datetime(2020, 7, 1, 12)
    return {
        "TzInfo": pydantic.TypeAdapter(datetime.datetime).validate_python("2020-07-01T12:00+05:30"),
        "HttpUrl": pydantic.HttpUrl("https://example.com/a?b=1"),
        "PostgresDsn": pydantic.PostgresDsn("postgres://user@one:1,two:2/name"),
        "Url": pydantic_core.Url("s3://bucket/key"),
        "MultiHostUrl": pydantic_core.MultiHostUrl("redis://one,two/0"),
        "UNSET": msgspec.UNSET,
        "tzutc": tz.UTC,
        "tzoffset": tz.tzoffset("BRT", -10800),
        "tzfile": tz.gettz("Europe/Paris"),
        "tzstr": tz.tzstr("GMT+3", posix_offset=True),
        "pytz": pytz.timezone("Europe/Paris").localize(summer),
        "fixed": [pytz.utc, pytz.FixedOffset(90)],
    }


@case(LIBRARY_CASES, "libraries/table_parts")
def of_table_parts():
    zoned = pa.timestamp("s", "Asia/Tokyo")
    return {
        "Array": pa.array([1, None], zoned),
        "ChunkedArray": pa.chunked_array([["a"], [None, "b"]], pa.string()),
        "Schema": pa.schema([("at", zoned)], {"by": "test"}),
        "dtypes": [pd.UInt8Dtype(), pd.CategoricalDtype([3, 1], True), pd.CategoricalDtype()],
        "quarter": pd.offsets.QuarterEnd(2, startingMonth=2),
        "holidays": pd.offsets.CustomBusinessDay(holidays=["2020-01-02"]),
        "relative": pd.DateOffset(months=1, weekday=relativedelta.MO(2)),
    }


@case(LIBRARY_CASES, "libraries/checkpoint")
def of_a_checkpoint():
    weight = torch.nn.Parameter(torch.ones(2))
    weight._no_weight_decay = True
    return {
        "version": TorchVersion("2.4.0"),
        "Generator": torch.Generator().manual_seed(7),
        "Parameter": weight,
        "Buffer": torch.nn.Buffer(torch.ones(3), persistent=False),
        "TensorDict": TensorDict({"name": NonTensorStack("a", "b")}, [2]),
    }


@case(LIBRARY_CASES, "libraries/photographs")
def of_photographs():
    image = Image.new("L", (8, 8), 128)
    image.save(single := io.BytesIO(), "JPEG")
    image.save(several := io.BytesIO(), "MPO", save_all=True, append_images=[image])
    # The encoder's own details are no part of the case.
    opened = {"JPEG": Image.open(single), "MPO": Image.open(several)}
    for photograph in opened.values():
        photograph.load()
        photograph.info = {}
    return opened
