"""Benchmarks: `python -m benchmarks --help`. The method is in docs/benchmarks.md."""
