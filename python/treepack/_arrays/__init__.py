"""Array libraries: `library` has the interface and the table, and each library has a file."""
