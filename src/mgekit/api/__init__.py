"""The high-level API: one function for each command. Each returns a report and prints nothing."""
