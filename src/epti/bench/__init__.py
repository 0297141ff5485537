"""Benchmarks of EPTI against KPTI, and their reports. docs/bench.md has the method."""
