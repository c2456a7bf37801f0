"""Streaming from a real S3 server through delay and faults: `python -m benchmarks.remote`."""
