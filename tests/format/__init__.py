"""The frame format, checked against docs/format.md and against damaged frames."""
