"""Three random testers, which share `seeds.py`.

- Programs (`__main__.py`): `generate` writes a `script` from the `families` and `science`, through a `writer`.
  `compare` checks it, as a `case`, within its `rounding`, and `shrink` makes a failure small.
- Training steps (`training.py`), of the `networks`.
- Python under `to_static` (`python.py`).
"""
