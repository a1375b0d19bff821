"""Writer, Dataset and the commands that take a folder."""
