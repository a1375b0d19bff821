"""The kinds of user-defined classes that need no hooks: dataclasses, named tuples and enums."""
