"""Programs, checkpoints and inference models as files. docs/files.md describes the formats."""

from staticgraph.hints import hint_module
from staticgraph.io.checkpoint import load, save
from staticgraph.io.inference import load_inference_model, save_inference_model
from staticgraph.io.program_json import from_json, to_json  # noqa: F401 (Program's methods are found here)
from staticgraph.io.weights import load_weights

__all__ = ["load", "load_inference_model", "load_weights", "save", "save_inference_model"]

hint_module(__name__)
