"""Reading the inputs that `convert` turns into a dataset, each as a stream of samples."""

from __future__ import annotations

import os

from treepack.cli._samples import files, folders
from treepack.cli._samples.files import PARQUET, Samples

__all__ = ["PARQUET", "Samples", "find"]


def find(path: str) -> Samples | None:
    """The samples in a file or in a folder of parts. None for a file of another format."""
    return folders.find(path) if os.path.isdir(path) else files.find(path)
