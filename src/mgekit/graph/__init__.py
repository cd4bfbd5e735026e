"""The immutable graph, the operator registry, and the interpreters that walk them."""
