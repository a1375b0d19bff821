"""Where frames are read from and written to: byte sources, files and streams."""
