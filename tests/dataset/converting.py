"""Making a dataset with `convert`, through the `cli` fixture."""

import os

from support.memory import peak_growth
from support.programs import run_function
from treepack import Dataset
from treepack.cli import main


def converted(cli, source):
    status, _, err = cli("convert", "--force", source, "converted")
    assert (status, err) == (0, "")
    return list(Dataset("converted"))


def refusal(cli, source):
    """The one line that says why."""
    status, out, err = cli("convert", source, "refused")
    assert (status, out, err.count("\n"), os.path.exists("refused")) == (1, "", 1, False)
    return err


def memory_to_convert(source):
    """In a new process, since Arrow would reuse the memory that wrote the source."""
    paths = map(os.path.abspath, (source, "converted"))
    return int(run_function(print_memory_to_convert, *paths).split()[-1])


def print_memory_to_convert(source, folder):
    import pyarrow.parquet

    # Its first conversion imports pandas, if that is installed.
    pyarrow.array([1]).to_numpy()
    print(peak_growth(lambda: main(["convert", "--compress", "lz4", source, folder])))
