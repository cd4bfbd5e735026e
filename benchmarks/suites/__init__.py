"""One module for each suite, with `run_suite(options)` and, optionally, `add_arguments(parser)`."""
