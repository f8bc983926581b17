"""Seeded random programs, run every way that staticgraph can and compared. See docs/reliability.md."""
