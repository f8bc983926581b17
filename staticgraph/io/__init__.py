"""Programs, checkpoints and inference models as files. docs/files.md describes the formats."""

from staticgraph.io.checkpoint import load, save
from staticgraph.io.inference import load_inference_model, save_inference_model
from staticgraph.io.opening import open_file
from staticgraph.io.program_json import from_json, to_json
from staticgraph.io.weights import load_weights

__all__ = [
    "from_json", "load", "load_inference_model", "load_weights", "open_file", "save", "save_inference_model", "to_json",
]  # fmt: skip
