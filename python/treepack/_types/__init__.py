"""How each Python type is stored, and how the codec finds that out.

A *kind* (`kind`) converts the objects of one type to simpler trees and back. The native module asks
`packing` for the kind of a class, and `unpacking` for the kind of a name in a frame. Both look at
the user's registrations (`registry`) first, and then at the built-in types, which `table` lists.
"""
