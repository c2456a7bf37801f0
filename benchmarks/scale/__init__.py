"""The index and the stream at the size of all Open X-Embodiment. `python -m benchmarks.scale --help`."""
