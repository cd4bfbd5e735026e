"""The wrappers around a graph: test cases, appended graphs, Lite packages and ciphers."""
