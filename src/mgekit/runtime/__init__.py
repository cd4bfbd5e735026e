"""`Session` and its back ends."""
