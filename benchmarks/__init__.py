"""Measurements, which are no tests. Run each as `python -m benchmarks.NAME`."""
