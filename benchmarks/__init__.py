"""The benchmark beside other libraries: `python -m benchmarks`. docs/benchmarks.md has the method."""
