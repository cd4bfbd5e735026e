"""Serialization of operators: the dump and load contexts, and the codec of each operator."""
