"""Whole training steps, timed beside JAX and PyTorch. Run `python -m tools.bench --help`."""
