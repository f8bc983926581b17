"""docs/reference.md is current and complete, and its examples run."""

import contextlib
import doctest
from importlib.util import find_spec

import networkx
import numpy as np
import pytest
import scipy.special

import staticgraph as sg
from tools import reference

EXAMPLES = {
    name: code
    for name, item in reference.documented()
    if (code := "".join(example.source for example in doctest.DocTestParser().get_examples(item.__doc__ or "")))
}
# Each example runs under the guard of a small classifier's program, after this if it has an entry here.
SETUP = {
    "sg.data sg.program_guard": "leave(); main = sg.Program(); enter(sg.program_guard(main, sg.Program()))",
    "sg.nn.GRU sg.nn.LSTM": "x, lengths = sg.ones([2, 3, 16]), [3, 2]",
    "sg.nn.BatchNorm": "images = sg.ones([2, 3, 4, 4])",
    "sg.nn.Embedding": "ids = [0, 1]",
    "sg.nn.MultiHeadAttention": "tokens = sg.ones([2, 3, 64])",
    "sg.derivative": "t, nu = sg.data('t', ['batch', 64]), 0.1; u = sg.sin(x * t)",
    "sg.hessian sg.hvp": "a = b = weight = direction = net[0].bias",
    "sg.jacobian sg.jvp sg.laplacian": "points = direction = x; source = 1",
    "sg.vmap": "inputs, targets = x, logits",
    "sg.nn.functional_call": "stacked_weights = {'0.bias': sg.ones([3, 2])}",
    "sg.optimizer.Optimizer": "body, head = net, sg.nn.Linear(2, 2)",
    "sg.load_weights": "table = net[0].bias; sg.save({'transformer.wte.weight': np.ones(2)}, 'model.safetensors')",
    "sg.load_inference_model": "sg.save_inference_model('model.safetensors', [x], [logits], exe)",
    "sg.onnx.load": "sg.onnx.export('model.onnx', [x], [logits], exe)",
    "sg.from_torch": "import torch; module, example_x = torch.nn.Linear(64, 2), torch.ones(3, 64)",
    "sg.grad sg.InputSpec sg.no_grad sg.Tensor sg.to_tensor sg.autograd.PyLayer sg.autograd.backward sg.save sg.load "
    "sg.check_grad": "leave(); net = model = sg.nn.Linear(64, 2); x = sg.to_tensor(batch, stop_gradient=False); "
    "y, z, seed = x.sum(), x * x, batch; optimizer = sg.optimizer.SGD(parameters=net.parameters()); "
    "sg.save({'net': net.state_dict()}, 'eager.safetensors')",
}


def test_the_page_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.render(), "run `python -m tools.reference`"


def test_every_public_name_has_a_docstring():
    assert [name for name, item in reference.documented() if not (item.__doc__ or "").strip()] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name == "sg.from_torch" and find_spec("torch") is None:
        pytest.skip("needs torch")
    monkeypatch.chdir(tmp_path)
    main, startup, exe, batch = sg.Program(), sg.Program(), sg.Executor("numpy"), np.ones((3, 64), "float32")
    with contextlib.ExitStack() as stack:
        stack.callback(sg.set_default_dtype, "float32")
        stack.enter_context(sg.program_guard(main, startup))
        x, net = sg.data("x", ["batch", 64]), sg.nn.Sequential(sg.nn.Linear(64, 2), sg.nn.ReLU())
        logits = net(x)
        logits.name, y = "scores", sg.argmax(x[:, :2], 1)
        loss, feed, rng = sg.cross_entropy(logits, y), {"x": batch}, np.random.default_rng(0)
        exe.run(startup)
        names = {**vars(sg.optimizer.lr), **{n: getattr(sg, n) for n in sg.__all__ if n.islower() and "_" in n}}
        names |= locals() | {
            "sg": sg,
            "np": np,
            "scipy": scipy,
            "networkx": networkx,
            "leave": stack.close,
            "enter": stack.enter_context,
        }
        exec(next((code for keys, code in SETUP.items() if name in keys.split()), ""), names)
        exec(EXAMPLES[name], names)
