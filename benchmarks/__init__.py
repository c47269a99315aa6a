"""Stagewire beside its peers. `make bench` runs everything; see docs/performance.md."""
