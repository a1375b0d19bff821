"""Checks an entry of the type table against the module that it names."""

from treepack._types import built_in, packing, unpacking
from treepack._types.kind import CONTAINER, REGISTERED, VALUE, ReadOptions

# The first release could read these without a feature bit.
FIRST_RELEASE = {
    *("complex", "range", "slice", "Decimal", "UUID", "Ragged"),
    *("PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"),
    *("Counter", "OrderedDict", "SimpleNamespace", "defaultdict", "deque"),
    *("date", "datetime", "time", "timedelta", "timezone", "ZoneInfo"),
    *("numpy.objects", "numpy.strings", "numpy.fields", "numpy.str_", "numpy.bytes_"),
    *("numpy.void", "numpy.MaskedArray", "numpy.masked"),
}


def check_entry(entry):
    module = built_in.load(entry.kinds)
    for cls, kind in module.by_class.items():
        assert packing.kind_of_class(cls)[0].split is kind.split, f"{cls} does not lead to its kind"
        assert built_in.is_reserved(cls) == entry.is_reserved
    options = ReadOptions(True, True, None, is_lazy=False, is_view=False)
    for (flavor, name), kind in module.by_name.items():
        assert (flavor == REGISTERED) == entry.is_adapter
        if flavor in (VALUE, CONTAINER, REGISTERED):
            paths = [path for path, _ in built_in.modules_for_name(flavor, name)]
            assert entry.kinds in paths, f"the table lacks the name {name!r}"
            assert unpacking.kind_named(flavor, name, options)[0].name == name
        if flavor in (VALUE, CONTAINER):
            assert kind.feature or name in FIRST_RELEASE, f"{name!r} needs a feature"
    if not entry.is_adapter:
        names = {name for _, name in module.by_name}
        assert {name for name in entry.names or () if name[-1] not in ".:"} <= names
