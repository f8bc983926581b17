"""Files are read and written in pieces, may come in shards, and tell nothing of the machine that wrote them."""

import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import staticgraph as sg
from staticgraph.io.opening import open_file

MB = 1 << 20
READ_BUFFER = io.DEFAULT_BUFFER_SIZE / MB  # Python's own: 8 KB, and 128 KB from 3.14


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] / MB
    finally:
        tracemalloc.stop()


def model(size):
    with sg.program_guard(main := sg.Program(), sg.Program()):
        x = sg.data("x", [1])
        y = x * sg.create_parameter([size], name="large") + sg.create_parameter([1], name="small")
    exe = sg.Executor("numpy")
    exe.scope.update(large=np.arange(size, dtype="float32"), small=np.ones(1, "float32"))
    exe.run(main, {"x": [1]}, [y])
    return main, x, y, exe


def test_saving_takes_no_copy_and_loading_only_what_it_returns(tmp_path):
    (main, x, y, exe), path, extra = model(4 * MB), tmp_path / "file", {"seen": np.arange(MB)}
    assert peak_of(lambda: sg.save(main, path, exe, extra))[1] < 2
    assert safetensors.numpy.load_file(path)["large"][-1] == 4 * MB - 1
    other = sg.Executor("numpy")
    loaded, peak = peak_of(lambda: sg.load(main, path, other))
    assert peak < 24 + 4 and loaded["seen"][-1] == MB - 1 and np.array_equal(other.scope["large"], exe.scope["large"])
    weights, peak = peak_of(lambda: sg.load_weights(path, ["small"]))
    assert weights == {"small": 1} and peak < 4
    assert peak_of(lambda: sg.save_inference_model(path, [x], [y], exe))[1] < 2
    assert peak_of(lambda: sg.load_inference_model(path, sg.Scope()))[1] < 16 + 4


def test_only_the_named_weights_are_read_and_widened_in_pieces(tmp_path):
    half = (np.arange(4 * MB) % 1000).astype("float16")
    safetensors.numpy.save_file({"half": half, "pair": np.ones(2, "float32")}, tmp_path / "file")
    assert peak_of(lambda: sg.load_weights(tmp_path / "file", ["pair"]))[1] < 0.1 + READ_BUFFER
    weights, peak = peak_of(lambda: sg.load_weights(tmp_path / "file"))
    assert peak < 16 + 4 and weights["half"].dtype == "float32" and np.array_equal(weights["half"], half)


@pytest.fixture
def index(tmp_path):
    safetensors.numpy.save_file({"a": np.ones(2, "float16"), "c": np.arange(3)}, tmp_path / "one.safetensors")
    safetensors.numpy.save_file({"b": np.zeros(1)}, tmp_path / "two.safetensors")

    def write(**shards):
        shards = {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"} | shards
        (tmp_path / "index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}), "utf-8")
        return tmp_path / "index.json"

    return write


def test_a_sharded_checkpoint_is_read_through_its_index(index):
    weights = sg.load_weights(index())
    assert {name: array.tolist() for name, array in weights.items()} == {"a": [1, 1], "b": [0], "c": [0, 1, 2]}
    assert weights["a"].dtype == "float32" and list(open_file(index()).arrays) == ["a", "b", "c"]
    assert list(sg.load_weights(index(b="absent"), ["c", "a"])) == ["c", "a"]
    with pytest.raises(KeyError, match="no 'd'"):
        sg.load_weights(index(), "d")


@pytest.mark.parametrize(
    "shard, message",
    [("absent", "absent"), ("one.safetensors", "lacks 'b'"), ("index.json", "not a safetensors"), (3, "a string"),
     ("../two.safetensors", "in the folder"), ("/two.safetensors", "in the folder"), ("C:two", "in the folder")],
)  # fmt: skip
def test_a_wrong_index_is_refused(index, shard, message):
    with pytest.raises(sg.Error, match=message):
        sg.load_weights(index(b=shard))


def test_no_saved_file_names_a_folder(tmp_path):
    main, x, y, exe = model(2)
    sg.save(main, tmp_path / "checkpoint", exe)
    sg.save_inference_model(tmp_path / "model", [x], [y], exe)
    (tmp_path / "program").write_text(main.to_json(), "utf-8")
    for path in tmp_path.iterdir():
        assert Path(__file__).parents[1].name.encode() not in path.read_bytes()
    program, _, (fetch,) = sg.load_inference_model(tmp_path / "model", exe)
    assert fetch.op.source == f"{Path(__file__).name}:{y.op.source.line}"


def test_exporting_to_onnx_takes_no_copy(tmp_path):
    onnx = pytest.importorskip("onnx")
    _, x, y, exe = model(4 * MB)
    sg.onnx.export(tmp_path / "model.onnx", [x], [y], exe)  # for its imports
    assert peak_of(lambda: sg.onnx.export(tmp_path / "model.onnx", [x], [y], exe))[1] < 2
    weights = {tensor.name: tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert np.array_equal(onnx.numpy_helper.to_array(weights["large"]), exe.scope["large"])
