"""Eager mode."""

__all__: list[str] = []
