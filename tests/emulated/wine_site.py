"""Python's `sitecustomize` under Wine 8, which ends the process at a call that it lacks."""

import _winapi
import os


def _parent_id():
    import multiprocessing

    return multiprocessing.parent_process().pid


# torch calls it.
os.getppid = _parent_id
# Without it, `shutil` copies a file itself.
del _winapi.CopyFile2
