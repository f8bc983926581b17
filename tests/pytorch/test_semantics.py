"""What PyTorch code means carries over: views, writes, gradients that are stopped or replaced, modes and sizes."""

import copy
import pickle

import numpy as np
import pytest

import staticgraph as sg
from staticgraph.errors import InvalidTypeError, InvalidValueError, UnsupportedError

torch = pytest.importorskip("torch")

from tests.support.torch_comparing import DYNAMIC, assert_close, tensors_in  # noqa: E402

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    sg.seed(0)


class Calls(nn.Module):
    """`function(self, x)`, with these attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, item in attributes.items():
            setattr(self, name, item)

    def forward(self, x):
        return self.function(self, x)


def recorded(layer, shape, dtype="float32"):
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        x = sg.data("x", shape, dtype)
        x.stop_gradient = dtype != "float32"
        results = layer(x)
    exe = sg.Executor(backend="numpy")
    exe.run(startup)
    return exe, main, x, results


def check_function(function, example=(3, 4), other=None):
    """The value and the gradient, eagerly and in a program; with `other`, traced with dynamic sizes and run at it."""
    module = Calls(lambda self, x: function(x * 1))
    dynamic = other and ({i: DYNAMIC for i, size in enumerate(other) if size != example[i]},)
    layer = sg.from_torch(module, (torch.randn(example),), dynamic_shapes=dynamic)
    x = torch.randn(other or example, requires_grad=True)
    wanted = module(x)
    weights = torch.randn(wanted.shape)
    (wanted * weights).sum().backward()

    ours = sg.to_tensor(x.detach().numpy(), stop_gradient=False)
    result = layer(ours)
    (result * weights.numpy()).sum().backward()
    exe, main, fed, y = recorded(layer, [None] * x.ndim)
    with sg.program_guard(main):
        (grad,) = sg.gradients((y * weights.numpy()).sum(), [fed])
    for got in [(result, ours.grad), exe.run(main, {"x": ours.numpy()}, [y, grad])]:
        assert_close(got[0], wanted)
        assert_close(got[1], x.grad)


def write_through_a_chain_of_views(x):
    row = x[1]
    x.t()[1:3].mul_(x.t()[0:2].clone())
    x.view(2, -1).permute(1, 0)[::2, 0] = 5.0
    return x * row


def write_through_overlapping_views(x):
    left, right = x[:, :2], x[:, 2:]
    left.add_(right.clone().sin())
    x.diagonal().zero_()
    x.narrow(0, 1, 2).flatten()[3:].sub_(1)
    return torch.cat([left, right * x[:, 1:3]])


def write_to_a_copy(x):
    x.t().reshape(-1).zero_()  # not contiguous, so no view
    x.t().contiguous().add_(1)
    x.contiguous().add_(2)
    x.to(torch.float32).mul_(3)
    return x


def write_without_a_gradient(x):
    with torch.no_grad():
        x[0].mul_(3)
        scale = x.sum()
    x.detach()[1] = 7.0
    x.data.add_(1)
    return x * x * scale + x.detach()


def use_a_tensor_again_after_no_grad(x):
    with torch.no_grad():
        scale = F.dropout(x.float().flatten(1), training=False).mean()  # each returns `x` itself
    with torch.inference_mode():
        shift = x.sum()
    return x * scale + shift


def write_with_masks_and_indices(x):
    x[x < -0.5] = 0.25
    x[torch.tensor([0, 2]), 1:3] += x[1, :2].clone()
    return x.masked_fill_(x > 1, 1.0)


def change_a_shape_in_place(x):
    y = x[1:]
    y.unsqueeze_(0).transpose_(1, 2)
    y[0, 0] = 2.0
    return x + y.sum()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context, g):
        return -context.factor * g, None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        y = (x > 0).float()
        context.save_for_backward(x, y)
        return y, x.argmax()

    @staticmethod
    def backward(context, g, _):
        x, y = context.saved_tensors
        g = g.clone()
        g[x.abs() > 1] = 0
        return g * (1 + y)


reverse = Reverse.apply


def custom_gradients(x):
    return reverse(x, 2.0) * Spike.apply(x)[0]


def checkpoints(x):
    from torch.utils.checkpoint import checkpoint

    return checkpoint(torch.sin, checkpoint(torch.tanh, x, use_reentrant=False), use_reentrant=True)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x, (x,))


def loop(x):
    from torch._higher_order_ops import while_loop

    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin() * 2), (torch.tensor(0), x))[1]


def a_number_from_a_tensor(x):
    return x * x.max().item()


def complex_numbers(x):
    spectrum = torch.fft.rfft(x, norm="ortho") * torch.view_as_complex(x.view(3, 2, 2))[:, :1].conj()
    spectrum.imag[:, 1] *= 2
    return torch.fft.irfft(spectrum) + spectrum.abs()[:, :1]


def linear_algebra(x):
    gram = x @ x.T + torch.eye(3)
    return torch.linalg.solve(torch.linalg.cholesky(gram), x) * gram.logdet()


def smooth_at_zero(x):
    zeros = x - x.detach()
    return F.elu(zeros) + F.selu(zeros) + torch.sinc(zeros) + F.linear(x[None], x[0], x[1, 1]).T


def a_bound_from_a_tensor(x):
    return x * (torch.randint(5, (x[0, 0] * 0 + 100).long().item(), (3, 4)) >= 5)


def narrow_integers(x):
    return x * ((x.abs() * 40).to(torch.uint8) * 9 - 200)


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_chain_of_views, write_through_overlapping_views, write_to_a_copy, write_without_a_gradient,
        write_with_masks_and_indices, change_a_shape_in_place, custom_gradients, checkpoints, narrow_integers,
        use_a_tensor_again_after_no_grad, a_number_from_a_tensor,
        *(pytest.param(function, marks=pytest.mark.slow) for function in (branch, loop)),
        complex_numbers, linear_algebra, smooth_at_zero, a_bound_from_a_tensor,
    ],
)  # fmt: skip
def test_a_function_and_its_gradient(function):
    check_function(function)


def arithmetic_on_sizes(x):
    rows, columns = x.shape
    x[:, -1] = 0
    part = x[:, : columns // 2] / rows**0.5 + torch.arange(columns // 2) / columns
    return torch.cat([part.flatten(), x[1:].flatten(), x.new_full((rows + 1,), columns)])


def scaled_size(x):
    return F.interpolate(x[None], scale_factor=1.5, mode="linear")


def global_pooling(x):
    return F.max_pool1d(F.max_pool1d(x, 2), x.size(1) // 2)


@pytest.mark.parametrize("function", [arithmetic_on_sizes, scaled_size, global_pooling, custom_gradients])
def test_dynamic_sizes(function):
    check_function(function, (4, 6), (3, 9))


def test_a_size_that_breaks_what_the_trace_assumed_is_an_error():
    module = Calls(lambda self, x: x * 2 if x.shape[0] % 2 == 0 else x)
    layer = sg.from_torch(module, (torch.ones(4, 3),), dynamic_shapes=({0: DYNAMIC},))
    exe, main, _, y = recorded(layer, [None, None])
    assert exe.run(main, {"x": np.ones((6, 3), "f")}, [y])[0].sum() == 36
    for run in (layer, lambda x: exe.run(main, {"x": x}, [y])):
        with pytest.raises(InvalidValueError, match=r"holds only for sizes with .*x\.shape\[0\]"):
            run(np.ones((5, 3), "f"))
        with pytest.raises(InvalidValueError, match=r"expected 3 for x.shape\[1\].*dynamic_shapes"):
            run(np.ones((6, 2), "f"))


class Nested(nn.Module):
    def forward(self, x, state, scale=1):
        return {"sum": x + state["a"] * scale, "rest": (None, [x * 2])}


def test_arguments_and_results_are_nested_alike():
    x = torch.ones(2)
    layer = sg.from_torch(Nested(), (x, {"a": x}), {"scale": 3})  # one tensor twice, yet two inputs
    results = layer(scale=3, state={"a": np.array([1.0, 2.0])}, x=torch.zeros(2))
    assert results["sum"].tolist() == [3, 6] and results["rest"][0] is None and results["rest"][1][0].shape == (2,)
    with pytest.raises(InvalidValueError, match="traced with scale=3, got 4"):
        layer(x, {"a": x}, 4)
    with pytest.raises(InvalidTypeError, match="expected the arguments that the module was traced with"):
        layer(x, {"b": x}, 3)
    with pytest.raises(InvalidTypeError, match="expected float32 for x"):
        layer(sg.ones([2], "float64"), {"a": x}, 3)


def test_tied_frozen_and_half_precision_weights():
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(torch.bfloat16)
    module[1].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    module.register_buffer("unsaved", torch.ones(2), persistent=False)
    x = torch.randn(2, 3)
    layer, wide = sg.from_torch(module, (x.bfloat16(),)), copy.deepcopy(module).float()
    assert {name: p.stop_gradient for name, p in layer.named_parameters()} == {
        "0.weight": False, "0.bias": True, "1.bias": False,
    }  # fmt: skip
    assert list(layer.state_dict()) == list(module.state_dict())

    layer(x).sum().backward()
    sg.optimizer.SGD(1.0, parameters=layer.parameters()).step()
    wide(x).sum().backward()
    torch.optim.SGD(wide.parameters(), 1.0).step()
    layer.copy_to(module)
    for name, wanted in wide.state_dict().items():
        assert_close(layer.state_dict()[name], wanted)
        torch.testing.assert_close(module.state_dict()[name], wanted.bfloat16())

    layer.set_state_dict({name: torch.zeros_like(value) for name, value in module.state_dict().items()})
    assert not layer(x).numpy().any() and wide[0].weight.any()


def test_copy_to_another_module_writes_nothing():
    layer, other = sg.from_torch(nn.Linear(2, 3), (torch.ones(2),)), nn.Linear(4, 3)
    before = other.bias.detach().clone()
    with pytest.raises(InvalidValueError, match=r"'weight' is \[3,4\], not \[3,2\]"):
        layer.copy_to(other)
    with pytest.raises(InvalidValueError, match="none of this layer's weights"):
        layer.copy_to(nn.Linear(2, 3), sg.Scope())
    assert torch.equal(other.bias, before)
    _, main, _, _ = recorded(layer, [2])
    with pytest.warns(UserWarning, match="pass exe.scope"):
        layer.copy_to(nn.Linear(2, 3))
    assert main.all_parameters()[0].name.endswith("/weight")


def stochastic_depth(self, x):
    if self.training:
        x = x * x.new_empty(x.shape[0], 1).bernoulli_(0.5).div_(0.5)
    x += 1
    return x


def in_every_mode(layer, x):
    """The results in a program, its test clone, eagerly, converted, and eagerly after eval()."""
    exe, main, _, y = recorded(layer, x.shape)
    in_programs = [exe.run(program, {"x": x}, [y])[0] for program in (main, main.clone(for_test=True))]
    return *in_programs, layer(x).numpy(), sg.to_static(layer)(x).numpy(), layer.eval()(x).numpy()


@pytest.mark.parametrize(
    "noise", [nn.Dropout(0.5), nn.Dropout(0.5, inplace=True), Calls(lambda self, x: stochastic_depth(self, x * 1) - 1)]
)
def test_noise_follows_our_train_mode(noise):
    x = np.ones((400, 1), "f")
    module = nn.Sequential(noise, nn.Dropout(0.9).eval())
    in_program, in_clone, eagerly, converted, evaluated = in_every_mode(sg.from_torch(module, (torch.ones(400, 1),)), x)
    for noisy in (in_program, eagerly, converted):
        assert set(noisy.flat) == {0, 2} and 0.8 < noisy.mean() < 1.2
    assert (in_clone == 1).all() and (evaluated == 1).all()
    assert module.training and noise.training and not module[1].training


def count_calls(self, x):
    self.calls += 1
    if self.training:
        self.mean = 0.5 * self.mean + 0.5 * x.mean()
    return self.frozen(self.norm(x)) + self.calls


def test_buffers_move_as_they_do_in_pytorch():
    module = Calls(count_calls, norm=nn.BatchNorm1d(2), frozen=nn.BatchNorm1d(2).eval())
    module.register_buffer("calls", torch.zeros(()))
    module.register_buffer("mean", torch.zeros(()))
    x = torch.randn(5, 2) + 10
    layer = sg.from_torch(module, (x,))
    exe, main, _, y = recorded(layer, x.shape)
    for _ in range(2):
        wanted = module(x)
        assert_close(layer(x), wanted)
        assert_close(exe.run(main, {"x": x.numpy()}, [y])[0], wanted)
    for name, wanted in module.state_dict().items():
        assert_close(layer.state_dict(exe.scope)[name], wanted, what=name)
    assert_close(layer.eval()(x), module.eval()(x))
    for name, wanted in module.state_dict().items():
        assert_close(layer.state_dict()[name], wanted, what=name)


def test_results_that_differ_by_mode():
    layer = sg.from_torch(Calls(lambda self, x: (x * 2, x * 3) if self.training else x * 4), (torch.ones(1),))
    exe, main, _, results = recorded(layer, [1])
    assert exe.run(main, {"x": [1.0]}, list(results)) == [2, 3]
    with pytest.raises(InvalidValueError, match="call the layer after eval"):
        exe.run(main.clone(for_test=True), {"x": [1.0]}, list(results))
    assert layer.eval()(np.ones(1)).item() == 4


def unsupported_ops(self, x):
    x.nonzero()  # never used
    kept = x[x > 0]
    return kept.sum() + torch.special.airy_ai(x)


def test_every_unsupported_op_is_listed_with_its_line():
    with pytest.raises(UnsupportedError) as caught:
        sg.from_torch(Calls(unsupported_ops), (torch.ones(3),))
    line = unsupported_ops.__code__.co_firstlineno
    listed = caught.value.message.splitlines()[1:]
    assert listed == [
        f"  index (needs a shape that depends on data), at {__file__}:{line + 2}",
        f"  special_airy_ai, at {__file__}:{line + 3}",
    ]


def test_state_that_is_no_buffer_is_an_error():
    with pytest.raises(UnsupportedError, match="changes 'count' in place; make it a buffer"):
        sg.from_torch(Calls(lambda self, x: x * self.count.add_(1), count=torch.zeros(1)), (torch.ones(3),))


def test_a_branch_on_data_is_an_error():
    with pytest.raises(UnsupportedError, match="cannot trace") as caught:
        sg.from_torch(Calls(lambda self, x: x if x.sum() > 0 else -x), (torch.ones(3),))
    assert "torch.cond" in caught.value.message and caught.value.source.file == __file__
    assert "training" not in vars(nn.Module)


def test_high_level_ops_stay_whole_and_keep_their_names():
    block = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    _, main, _, _ = recorded(sg.from_torch(nn.Sequential(block), (torch.ones(2, 3, 4),)), [2, 3, 4])
    scopes = {op.type: op.origin.scope for op in main.global_block().ops}
    assert scopes["scaled_dot_product_attention"].endswith("/0/self_attn") and scopes["layer_norm"].endswith("/0/norm2")
    assert "<B>linear1</B>" in main.to_dot(scope="0", depth=0)
    assert "0: TransformerEncoderLayer" in main.to_dot(depth=1)


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # PyTorch's own, when it copies a nest's structure
def test_a_layer_can_be_copied_and_saved(tmp_path):
    module, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), torch.ones(4, 2)
    layer = sg.from_torch(module, (x,))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.parameters()[0] is not layer.parameters()[0]
        assert_close(twin(x), module(x))
    exe, _, fed, y = recorded(layer, [4, 2])
    sg.save_inference_model(tmp_path / "model", [fed], tensors_in(y), exe)
    program, _, fetches = sg.load_inference_model(tmp_path / "model", exe := sg.Executor(backend="numpy"))
    assert_close(exe.run(program, {"x": x.numpy()}, fetches)[0], module(x))


def test_a_layer_has_higher_derivatives_and_takes_other_weights():
    module = nn.Sequential(nn.Linear(1, 3), nn.SiLU(), Calls(lambda self, x: reverse(x, 2.0) ** 2), nn.Linear(3, 1))
    x = torch.randn(4, 1, requires_grad=True)
    layer = sg.from_torch(module, (x,))
    (slope,) = torch.autograd.grad(module(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    exe, main, fed, y = recorded(layer, [4, 1])
    with sg.program_guard(main):
        (ours,) = sg.gradients(sg.gradients(y, [fed]), [fed])
    assert_close(exe.run(main, {"x": x.detach().numpy()}, [ours])[0], curvature)
    biases = sg.to_tensor([[0.0], [1.0]])
    low, high = sg.vmap(lambda bias: sg.nn.functional_call(layer, {"3.bias": bias}, x))(biases)
    assert_close(high - low, np.ones((4, 1)))


def test_hooks_on_gradients_raise_a_warning():
    module = nn.Linear(2, 2)
    module.weight.register_hook(lambda grad: grad * 2)
    with pytest.warns(UserWarning, match="hooks on gradients"):
        sg.from_torch(module, (torch.ones(2),))


def test_parameters_that_share_only_memory_raise_a_warning():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    module[1].weight.data = module[0].weight.data
    with pytest.warns(UserWarning, match="'0.weight' and '1.weight' share memory"):
        sg.from_torch(module, (torch.ones(2),))
