"""Support for optional libraries, with one module or folder for each."""
