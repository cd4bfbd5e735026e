"""mgekit's benchmarks, for Linux. Run `python -m benchmarks --help` in the repository's root."""
