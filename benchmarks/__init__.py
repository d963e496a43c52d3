"""Side-by-side benchmarks. `python -m benchmarks --help` lists the suites."""
