"""Speed, size and memory beside other libraries. Run with `make bench`."""
