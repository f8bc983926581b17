"""PaddlePaddle's and PyTorch's names and keywords get an error that gives ours, and stay missing."""

import abc
import copy
import functools
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import staticgraph as sg
from staticgraph.hints.search import PACKAGES
from staticgraph.hints.table import KEYWORDS, MEMBERS, NAMES

MODULES = [importlib.import_module(f"staticgraph{package}") for package in PACKAGES]


@pytest.fixture
def things():
    with sg.program_guard(main := sg.Program(), sg.Program()):
        v = sg.data("v", [2, 3])
    net, schedule, exe = sg.nn.Linear(3, 3), sg.optimizer.lr.StepDecay(0.1, 2), sg.Executor("numpy")
    opt = sg.optimizer.Adam(parameters=net.parameters())
    return {
        "sg": sg,
        "nn": sg.nn,
        "x": sg.ones([2, 3]),
        "v": v,
        "net": net,
        "opt": opt,
        "schedule": schedule,
        "exe": exe,
        "main": main,
    }


def failure(kind, code, things):
    with pytest.raises(kind) as caught:
        exec(code, things)
    assert isinstance(caught.value, sg.Error) and caught.value.source == "<string>:1", code
    return str(caught.value)


def test_names(things):
    for code, hint in {
        "sg.randn": "sg.normal(shape)",
        "sg.fc": "sg.nn.Linear(",
        "sg.static.nn.fc": "sg.Program",
        "sg.float32": "'float32'",
        "sg.Linear": "use sg.nn.Linear ",
        "sg.cholesky": "use sg.linalg.cholesky ",
        "sg.optim": "use sg.optimizer ",
        "sg.CPUPlace": "no places",
        "sg.tanhh": "did you mean 'tanh'",
        "nn.Module": "use sg.nn.Layer ",
        "nn.Conv2d": "use sg.nn.Conv2D ",
        "nn.MultiheadAttention": "sg.nn.MultiHeadAttention",
        "nn.MSELoss": "use sg.mse_loss ",
        "nn.CrossEntropyLoss": "sg.cross_entropy(",
        "nn.Mish": "sg.softplus",
        "nn.fc": "sg.nn.Linear(",
        "nn.relu": "use sg.relu ",
        "nn.functional": "sg.relu",
        "nn.utils": "grad_clip=",
        "nn.initializer.xavier_uniform_": "sg.nn.initializer.XavierUniform",
        "nn.initializer.zeros_": "initializer.Constant",
        "sg.optimizer.RMSprop": "sg.optimizer.RMSProp",
        "sg.optimizer.lr.StepLR": "StepDecay",
        "sg.linalg.cond": "singular values",
        "sg.linalg.matmul": "use sg.matmul ",
        "sg.autograd.Function": "PyLayer",
        "sg.distributed.get_rank": "rank()",
        "x.view": "x.reshape(",
        "x.unsqueeze": "sg.expand_dims(",
        "v.softmax": "sg.softmax(x, ...)",
        "v.numel": "x.size",
        "v.set_value": "exe.scope",
        "x.add_": "sg.add(x, ...), and keep the result",
        "x.cuda": "no places",
        "x.requires_grad = True": "x.stop_gradient = False",
        "net.load_state_dict": "set_state_dict",
        "net.zero_grad": "clear_gradients",
        "net.to": "no places",
        "opt.zero_grad": "clear_grad",
        "schedule.step": "by itself",
        "main.state_dict": "exe.scope",
        "exe.close": "clear_cache",
        "exe.scope.find_var": "scope[name]",
    }.items():
        assert hint in failure(AttributeError, code, things), code


def test_imports(things):
    for code, hint in {
        "import staticgraph.nn.functional as F": "sg.relu",
        "import staticgraph.optim": "sg.optimizer",
        "from staticgraph.nn import Module": "sg.nn.Layer",
        "from staticgraph.optimizer.lr import StepLR": "StepDecay",
        "from staticgraph.io import DataLoader": "no data loaders",
        "from staticgraph import randn": "sg.normal",
    }.items():
        with pytest.raises(ImportError, match=hint) as caught:
            exec(code, things)
        assert caught.value.source == "<string>:1"
    assert importlib.util.find_spec("staticgraph.no_such_module") is None


def test_keywords(things):
    for code, hint in {
        "sg.sum(x, dim=1)": "sum: unexpected keyword argument 'dim'; use axis=",
        "v.mean(dim=1, keepdim=True)": "use axis=; unexpected keyword argument 'keepdim'; use keepdims=",
        "x.flatten(start_dim=1)": "use start_axis=",
        "sg.transpose(x, perm=[1, 0])": "use axes=",
        "sg.cross_entropy(input=x, label=x)": "use logits=; unexpected keyword argument 'label'; use labels=",
        "x.reshape(shape=[6])": "by position",
        "x.transpose(dim0=0, dim1=1)": "swapaxes",
        "sg.zeros(2, 3)": "as in [2, 3]",
        "sg.var(x, unbiased=True)": "ddof=1",
        "sg.zeros([2], device='cpu')": "no places",
        "sg.to_tensor(1.0, requires_grad=True)": "stop_gradient=False",
        "sg.fft.fft(x, dim=0)": "use axis=",
        "sg.sum(x, axsi=1)": "did you mean 'axis'",
        "sg.sum(x, nonsense=1)": "it takes x, axis, keepdims",
        "sg.optimizer.Adam(net.parameters(), lr=0.1)": "Adam: unexpected keyword argument 'lr'; use learning_rate=",
        "sg.optimizer.Adam(net.parameters(), 0.1)": "parameters=layer.parameters()",
        "sg.optimizer.SGD(0.1, momentum=0.9)": "sg.optimizer.Momentum",
        "sg.optimizer.AdamW(betas=(0.9, 0.99))": "beta1=",
        "nn.LayerNorm(3, eps=1e-3)": "use epsilon=",
        "sg.layer_norm(x, epsilon=1e-3)": "use eps=",
        "nn.Linear(2, 3, bias_attr=False)": "use bias=",
        "nn.ReLU(inplace=True)": "ReLU: unexpected keyword argument 'inplace'. An op returns a new value",
        "nn.Softmax(dim=1)": "use axis=",
        "nn.LSTM(2, 3, batch_first=True)": "comes first by default",
        "nn.MultiHeadAttention(3, 1)(x, key_padding_mask=x)": "MultiHeadAttention: unexpected",
        "net.set_state_dict({}, strict=False)": "layer.state_dict()",
        "opt.minimize(v, parameter_list=[])": "use parameters=",
        "x.backward(gradient=x)": "use grad_tensor=",
        "sg.Executor(place=None)": "no places",
        "exe.run(main, return_numpy=True)": "always NumPy arrays",
        "sg.program_guard(main_program=main)": "use main=",
        "sg.vmap(sg.tanh, in_dims=0)": "use in_axes=",
        "sg.to_static(sg.tanh, full_graph=True)": "whole function",
        "sg.load('a', map_location='cpu')": "no places",
    }.items():
        assert hint in failure(TypeError, code, things), code


def test_every_constructor_of_a_layer_or_optimizer_has_the_hints(things):
    modules = (sg.nn, sg.optimizer, sg.optimizer.lr, sg.nn.initializer)
    for item in (getattr(module, name) for module in modules for name in module.__all__):
        if isinstance(item, type) and item is not sg.optimizer.lr.LRScheduler:
            required = [p for p in inspect.signature(item).parameters.values() if p.default is p.empty and p.kind < 2]
            assert "no places" in failure(
                TypeError, "item(*ones, device=0)", {"item": item, "ones": [1] * len(required)}
            )


def test_a_type_error_in_the_users_own_code_is_left_alone():
    class Mine(sg.nn.Layer):
        def forward(self, x, scale=1):
            return (lambda: x)(dim=scale)

    with pytest.raises(TypeError, match="lambda.*unexpected keyword") as caught:
        Mine()(1, scale=2)
    assert not isinstance(caught.value, sg.Error)
    layer = Mine()
    layer.forward = functools.partial(Mine.forward, layer)
    with pytest.raises(TypeError, match="unexpected keyword"):
        layer(1, dim=2)


def test_a_hint_is_no_alias(things):
    owners = {"Value": "x", "Layer": "net", "Optimizer": "opt", "LRScheduler": "schedule", "Program": "main"}
    owners = {place: things[name] for place, name in owners.items()}
    owners |= {"Value": things["v"], "Executor": things["exe"], "Scope": things["exe"].scope}
    for place, owner in owners.items():
        for name in " ".join(MEMBERS[place]).split():
            assert not hasattr(owner, name) and name not in dir(owner), (place, name)
    assert not {"view", "softmax"} & {*dir(sg.Tensor), *dir(sg.Variable), *dir(things["x"])}
    assert all(hasattr(sg.Tensor, name) for name in dir(sg.Tensor))
    for name in " ".join(NAMES).split():
        module, _, name = name.rpartition(".")
        assert not [m for m in MODULES[: None if module else 2] if m.__name__.endswith(module) and hasattr(m, name)], (
            name
        )


def test_layers_keep_their_own_attributes_errors_and_bases():
    class Forwarding:
        def __getattr__(self, name):
            if name != "cuda":
                raise AttributeError(name)
            return "theirs"

    class Mine(sg.nn.Layer, abc.ABC):
        @property
        def children(self):
            return self.misspelt

    layer = Mine()
    layer.type = "mine"
    assert copy.deepcopy(layer).type == "mine"
    with pytest.raises(AttributeError, match="misspelt"):
        _ = layer.children
    assert type("Both", (sg.nn.Layer, Forwarding), {})().cuda == "theirs"


def test_each_hint_names_what_exists(things):
    hints = [*NAMES.values(), *KEYWORDS.values(), *(hint for table in MEMBERS.values() for hint in table.values())]
    roots = {"sg": sg, "x": things["x"], "layer": things["net"], "optimizer": things["opt"], "exe": things["exe"]}
    roots["program"] = things["main"]
    paths = {path for hint in hints for path in re.findall(rf"(?<![\w.])(?:{'|'.join(roots)})(?:\.\w+)+", hint)}
    assert len(paths) > 150
    for path in paths:
        root, *parts = path.split(".")
        functools.reduce(getattr, parts[: None if root == "sg" else 1], roots[root])


def test_each_keyword_that_is_offered_is_one_of_ours():
    items = [getattr(module, name) for module in MODULES for name in getattr(module, "__all__", ())]
    items += [method for item in items if isinstance(item, type) for method in [item.__init__, *vars(item).values()]]
    ours = {name for item in items if inspect.isfunction(item) for name in inspect.signature(item).parameters}
    offered = {name for hint in KEYWORDS.values() if not (" " in hint and hint[0].isupper()) for name in hint.split()}
    assert offered <= ours


def test_nothing_is_searched_until_an_error_is_shown():
    script = "import sys, staticgraph as sg; from staticgraph import nn; hasattr(sg, 'randn'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "staticgraph.nn" in loaded and "staticgraph.hints.search" not in loaded
