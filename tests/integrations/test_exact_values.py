"""Ordinary values of records, checkpoints and tables come back as themselves, and still work."""

import copy
import datetime
import io
import ipaddress
import pickle
import random
import time
from typing import Generic, TypeVar

import dateutil.parser
import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
import pytz
import torch
from dateutil import relativedelta, tz
from PIL import Image
from strictest import assert_identical
from tensordict import NonTensorStack, TensorDict

import treepack
from support.roundtrip import feature_bits, refusal
from support.states import state_of, with_state
from treepack import UnpackError, pack, unpack

LIBRARY_VALUES = 1024
Item = TypeVar("Item")


def round_trip(value):
    frame = pack(value)
    assert feature_bits(frame) & LIBRARY_VALUES
    back = unpack(frame, trusted=True)
    assert_identical(back, value)
    return back


class Box(pydantic.BaseModel, Generic[Item]):
    item: Item


class Shelf(pydantic.BaseModel):
    plain: Box[int]
    nested: Box[list[Box[datetime.date]]]


def test_a_model_with_generic_fields():
    shelf = Shelf(plain={"item": 1}, nested={"item": [{"item": "2020-01-01"}]})
    frame = pack(shelf)
    back = unpack(frame, trusted=True)
    assert back == shelf and type(back.nested) is type(shelf.nested)
    treepack.register(Shelf)
    with pytest.raises(UnpackError, match=r"Box\[int\].*not registered"):
        unpack(frame)
    treepack.register(Box)
    assert type(unpack(frame).plain) is type(shelf.plain)


class Visit(pydantic.BaseModel):
    at: datetime.datetime
    opens: datetime.time
    page: pydantic.HttpUrl
    store: pydantic.RedisDsn
    address: pydantic.IPvAnyAddress
    network: pydantic.IPvAnyNetwork


class Patch(msgspec.Struct):
    at: datetime.datetime
    name: str | msgspec.UnsetType = msgspec.UNSET


def test_parsed_records():
    visit = Visit(
        at="2020-01-01T00:00:00Z",
        opens="09:00-03:00",
        page="https://bücher.example",
        store="redis://cache",
        address="::1",
        network="10.0.0.0/8",
    )
    assert repr(round_trip(visit)) == repr(visit)
    patch = msgspec.json.decode('{"at": "2020-01-01T00:00:00Z"}', type=Patch)
    assert round_trip(patch).name is msgspec.UNSET


@pytest.mark.parametrize(
    "zone",
    [
        *(tz.UTC, tz.tzoffset(None, 3600), tz.gettz("America/New_York"), tz.gettz("UTC")),
        *(tz.tzstr("EST5EDT"), tz.tzstr("GMT+3"), tz.tzstr("GMT+3", True), tz.tzlocal()),
    ],
    ids=repr,
)
def test_dateutil_s_zones(zone):
    times = [datetime.datetime(2020, 11, 1, 1, 30, fold=fold, tzinfo=zone) for fold in (0, 1)]
    back = round_trip(times)
    assert [it.isoformat() for it in back] == [it.isoformat() for it in times]
    assert back[1] - back[0] == times[1] - times[0]


def test_a_column_in_dateutil_s_zone():
    round_trip(pd.Series(pd.date_range("2020-10-31", periods=3, tz="dateutil/America/New_York")))


def test_pytz_s_zones_keep_their_period():
    zone = pytz.timezone("America/New_York")
    round_trip([zone.localize(datetime.datetime(2020, 11, 1, 1, 30), dst) for dst in (True, False)])
    assert round_trip(zone) is zone


@pytest.fixture
def set_local_zone(monkeypatch):
    def set_zone(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


def test_a_local_zone_is_the_sender_s_or_an_error(set_local_zone):
    set_local_zone("UTC0")
    fixed = pack([dateutil.parser.parse("2020-07-01T12:00Z"), datetime.datetime.now(tz.tzlocal())])
    set_local_zone("EST5EDT,M3.2.0,M11.1.0")
    seasonal = pack(datetime.datetime(2020, 7, 1, 12, tzinfo=tz.tzlocal()))
    assert [it.utcoffset() for it in unpack(fixed)] == [datetime.timedelta(0)] * 2
    assert unpack(seasonal).isoformat() == "2020-07-01T12:00:00-04:00"
    set_local_zone("JST-9")
    with pytest.raises(UnpackError, match="local zone"):
        unpack(seasonal)


def test_generators_go_on_where_they_were():
    draws = {
        random.Random(1): lambda it: [it.gauss() for _ in range(701)],
        np.random.RandomState(1): lambda it: it.standard_normal(701).tolist(),
        np.random.RandomState(np.random.Philox(1)): lambda it: it.standard_normal(701).tolist(),
        torch.Generator().manual_seed(1): lambda it: torch.randn(701, generator=it).tolist(),
    }
    for generator, draw in draws.items():
        for _ in range(3):
            first, second = round_trip([generator, generator])
            assert first is second and draw(first) == draw(generator)


def test_torch_s_version_still_compares_as_one():
    assert round_trip(torch.__version__) > "2.0.0"


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_is_still_one(persistent):
    module = torch.nn.Module()
    module.scale = round_trip(torch.nn.Buffer(torch.ones(2), persistent=persistent))
    assert (len(list(module.buffers())), len(module.state_dict())) == (1, persistent)


def test_a_tensor_keeps_its_own_attributes():
    weight, sparse = torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()
    weight._no_weight_decay, weight.scale, sparse._note = True, 0.5, "a"
    first, second, bare, _ = round_trip([weight, weight, torch.nn.Parameter(weight.data), sparse])
    assert first is second and not vars(bare)
    assert unpack(pack(weight), arrays="numpy").tolist() == [1, 1]
    assert treepack.view(pack({"weight": weight}))["weight"].tolist() == [1, 1]
    weight._hook = len
    assert refusal({"weight": weight}, "builtin_function").path.startswith('tree["weight"]')


def test_an_array_of_an_unknown_library_is_refused():
    class Exporter:
        __dlpack__, __dlpack_device__ = np.ones(2).__dlpack__, np.ones(2).__dlpack_device__

    assert refusal([Exporter()], "numpy.from_dlpack").path == "tree[0]"


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array([1, 2]), pa.array([0.5, None]), pa.array([], pa.string()), pa.nulls(2)),
        *(pa.array([[1], None, [2, 3]])[1:], pa.array(["a", "b", "a"]).dictionary_encode()),
        *(pa.array([{"a": 1}]), pa.array([bytes(16)], pa.uuid())),
    ],
    ids=lambda array: str(array.type),
)
def test_arrow_s_columns(array):
    round_trip([array, pa.chunked_array([array, array[:1]]), pa.chunked_array([], array.type)])


def test_record_arrays():
    table = pd.DataFrame({"id": [1, 2], "name": ["a", "bc"]})
    assert round_trip(table.to_records()).name.tolist() == ["a", "bc"]
    numbers = np.zeros((2, 3), np.dtype([("a", "u1"), ("b", "f8", 2)], align=True))
    assert round_trip(numbers.view(np.recarray)).b.shape == (2, 3, 2)
    round_trip(np.arange(2).view(np.recarray))


OFFSETS = [
    *(
        getattr(pd.offsets, name)(2)
        for name in pd.offsets.__all__
        if name not in ("BaseOffset", "Tick")
    ),
    pd.DateOffset(years=1, day=31, nanoseconds=5, weekday=relativedelta.FR(-1), normalize=True),
    pd.offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"]),
    pd.offsets.BusinessDay(offset=datetime.timedelta(hours=1)),
    pd.offsets.CustomBusinessDay(weekmask="Sun Mon", holidays=["2020-01-05"]),
    pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("Tue", ["2020-01-07"])),
]


@pytest.mark.parametrize("offset", OFFSETS, ids=repr)
def test_pandas_offsets(offset):
    start = pd.Timestamp("2020-01-01 11:30")
    assert start + round_trip(offset) == start + offset


def test_an_index_keeps_its_holidays():
    holidays = pd.offsets.CustomBusinessDay(holidays=["2020-01-02"])
    round_trip(pd.date_range("2020", periods=3, freq=holidays))
    tuesdays = pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar("Tue"))
    days = pd.date_range("2020", periods=3, freq=tuesdays)
    assert days[0] + round_trip(days).freq == days[1]


def test_pandas_dtypes():
    names = "Int8", "Float64", "boolean", "str", "string[python]", "category", "period[M]"
    names += "datetime64[ms, Asia/Tokyo]", "interval[int64, left]", "int8[pyarrow]"
    dtypes = [*map(pd.api.types.pandas_dtype, names), pd.CategoricalDtype(["b", "a"], True)]
    assert list(map(repr, round_trip(dtypes))) == list(map(repr, dtypes))
    round_trip(pd.Series(dtypes, dtype=object))


def every_column():
    days = pd.date_range("2020", periods=3)
    columns = [[3, 1, 2], [0.5, None, 2], days, days.tz_localize("UTC"), days.to_period("D")]
    columns += [days - days[0], pd.interval_range(0, 3), pd.Categorical(list("aba"))]
    columns += [pd.array([1, None, 0], dtype) for dtype in ("Int64", "Float32", "boolean")]
    return pd.DataFrame(dict(enumerate(columns)))


@pytest.mark.parametrize(
    "method",
    [
        *("cumsum", "cumprod", "cummin", "cummax", "diff", "ffill", "interpolate", "median"),
        *("rank", "sort_values", "value_counts", "duplicated", "mode", "round", "argsort"),
    ],
)
def test_columns_from_bytes_compute_as_the_originals_do(method):
    frame = pack(every_column())
    for name, column in every_column().items():
        try:
            expected = getattr(column, method)()
        except (TypeError, NotImplementedError):
            continue
        assert_identical(getattr(unpack(frame)[name], method)(), expected)


@pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2 does not copy on write by default")
def test_columns_from_bytes_can_be_assigned_to():
    table = every_column()
    trees = [table, *(column for _, column in table.items())]
    for back, expected in zip(unpack(pack(trees)), copy.deepcopy(trees), strict=True):
        back.iloc[0] = expected.iloc[0] = expected.iloc[2]
        assert_identical(back, expected)


def test_a_tensordict_with_a_string_for_each_row():
    rows = [TensorDict({"x": torch.ones(3) * at, "name": name}) for at, name in enumerate("ab")]
    batch = torch.stack(rows).contiguous()
    assert round_trip(batch)[1]["name"] == "b"
    round_trip(torch.stack([batch, batch], 1).contiguous().refine_names("row", "copy").lock_())
    round_trip(TensorDict({"x": torch.ones(2), "name": NonTensorStack("a", "b")}, [2], "cpu"))


@pytest.mark.parametrize("form", ["JPEG", "MPO", "PNG", "GIF", "TIFF", "BMP", "WEBP", "PPM"])
def test_an_opened_image_is_as_after_pickle(form):
    image, file = Image.linear_gradient("L").resize((16, 8)).convert("RGB"), io.BytesIO()
    frames = {"save_all": True, "append_images": [image.resize((4, 2))]} if form == "MPO" else {}
    image.save(file, form, **frames)
    expected = pickle.loads(pickle.dumps(Image.open(file)))
    back = unpack(pack(Image.open(file)))
    assert back.format == form
    assert vars(expected).keys() <= vars(back).keys()
    for again in pickle.loads(pickle.dumps(back)), copy.deepcopy(back), unpack(pack(back)):
        assert again.__getstate__() == expected.__getstate__()


def test_a_jpeg_that_was_stored_without_its_components_can_be_pickled():
    _, state = state_of(image := Image.new("RGB", (2, 2), "red"))
    back = unpack(with_state("PIL.JpegImagePlugin.JpegImageFile", (*state[:5], "a.jpg")))
    assert pickle.loads(pickle.dumps(back)).tobytes() == image.tobytes()


def test_a_generator_cannot_read_past_its_words():
    name, (device, words) = state_of(torch.Generator().manual_seed(0))
    words[8:12].view("i4")[0] = words[16:24].view("u8")[0] = 624
    with pytest.raises(UnpackError):
        unpack(with_state(name, (device, words)))


DAMAGED = [
    ("torch.Generator", ("cpu", np.zeros(3, "u1"))),
    ("random.Random", (np.full(625, 625, "u4"), None)),
    ("numpy.RandomState", (({"bit_generator": "MT19937", "state": {"pos": 999}}, None), None)),
    ("dateutil.tzfile", "/etc/localtime"),
    ("dateutil.tzfile", "../zoneinfo/UTC"),
    ("pytz.timezone", ("UTC", (1, 2, 3))),
    ("pandas.offset", ("BaseOffset", 1, False, {}, None)),
    ("pandas.offset", ("CustomBusinessDay", 1, False, {"holidays": range(10**12)}, None)),
    ("pandas.dtype", "int64"),
    ("pyarrow.Array", pa.record_batch({"a": [1], "b": [2]})),
    ("tensordict.NonTensorStack", ([1], 0, None)),
    ("ipaddress.IPv4Address", ipaddress.IPv4Address(1)),
    ("memoryview", np.array([None])),
    ("word vectors", (None, np.zeros(1, "u8"), np.zeros((2, 2)))),
    ("word vectors", (None, np.zeros(0, "u8"), np.zeros((0, 2**40)))),
]


@pytest.mark.parametrize(("name", "state"), DAMAGED, ids=[name for name, _ in DAMAGED])
def test_a_damaged_state_is_refused(name, state):
    with pytest.raises(UnpackError):
        unpack(with_state(name, state))


def test_a_dataset_s_frames_name_the_feature(tmp_path):
    samples = [{"from": ipaddress.IPv4Address(number)} for number in range(3)]
    with treepack.Writer(tmp_path) as writer:
        writer.extend(samples)
    assert list(treepack.Dataset(tmp_path)) == samples
    [shard] = tmp_path.glob("*.tpk")
    assert b"library values" in shard.read_bytes()
