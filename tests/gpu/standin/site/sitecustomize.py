"""Python imports this at startup in each process that a test starts."""

import os

if "TREEPACK_STANDIN_FOLDER" in os.environ:
    import gpu  # noqa: F401 - it installs the stand-in
