"""How each framework spells the models' ops, and one Adam step that takes NumPy arrays and returns the loss."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tools.bench.models import Model

RATE = 1e-4
Step = Callable[[], float]


class Kit:
    """What the frameworks have in common. A subclass adds its ops as attributes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.library, name)

    def derivatives(self, field: Any, inputs: list[Any], orders: list[int]) -> tuple[Any, list[list[Any]]]:
        u = field(*inputs)
        series = [[first] for first in self.gradients(u, inputs)]
        for terms, x, order in zip(series, inputs, orders):
            for _ in range(order - 1):
                terms += self.gradients(terms[-1], [x])
        return u, series

    def lstm(self, xs: Any, input_weight: Any, hidden_weight: Any, bias: Any) -> Any:
        recurrent = hidden_weight.T

        def advance(state: Any, x: Any) -> Any:
            write, forget, candidate, read = self.split(x + state[0] @ recurrent, 4, 1)
            memory = self.sigmoid(forget) * state[1] + self.sigmoid(write) * self.tanh(candidate)
            hidden = self.sigmoid(read) * self.tanh(memory)
            return (hidden, memory), hidden

        blank = self.zeros(xs.shape[1:], xs.dtype)
        return self.scan(advance, (blank, blank), xs @ input_weight.T + bias)[1]


class Staticgraph(Kit):
    def __init__(self) -> None:
        import staticgraph as sg

        self.library, self.embed = sg, sg.embedding
        self.gelu = partial(sg.gelu, approximate=True)
        self.convolve, self.halve = partial(sg.conv2d, padding=1), partial(sg.max_pool2d, kernel_size=2)
        self.attend = partial(sg.scaled_dot_product_attention, is_causal=True)

    def build(self, model: Model) -> tuple[Any, Any, Any]:
        """The training program, its startup program and its loss."""
        sg = self.library
        main, startup = sg.Program(), sg.Program()
        with sg.program_guard(main, startup):
            weights = {name: sg.create_parameter(a.shape, a.dtype, name, a) for name, a in model.weights.items()}
            loss = model.loss(self, weights, {name: sg.data(name, a.shape, a.dtype) for name, a in model.batch.items()})
            sg.optimizer.Adam(RATE).minimize(loss)
        return main, startup, loss

    def trainer(self, model: Model, **options: Any) -> Step:
        (main, startup, loss), executor = self.build(model), self.library.Executor(**options)
        executor.run(startup)
        return lambda: float(executor.run(main, model.batch, [loss])[0])


class Torch(Kit):
    def __init__(self) -> None:
        import torch

        self.torch, self.library = torch, torch.nn.functional
        self.concat, self.split, self.embed = torch.cat, torch.chunk, self.embedding
        self.gelu = partial(self.library.gelu, approximate="tanh")
        self.halve = partial(self.max_pool2d, kernel_size=2)
        self.attend = partial(self.scaled_dot_product_attention, is_causal=True)

    def gradients(self, y: Any, xs: list[Any]) -> list[Any]:
        return list(self.torch.autograd.grad(y.sum(), xs, create_graph=True))

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.library.layer_norm(x, x.shape[-1:], weight, bias)

    def convolve(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.conv2d(x.to(memory_format=self.torch.channels_last), weight, bias, padding=1)

    def lstm(self, xs: Any, input_weight: Any, hidden_weight: Any, bias: Any) -> Any:
        blank, weights = xs.new_zeros(1, *xs.shape[1:]), [input_weight, hidden_weight, bias, bias.new_zeros(bias.shape)]
        options = {"num_layers": 1, "dropout": 0.0, "train": True, "bidirectional": False, "batch_first": False}
        return self.torch.lstm(xs, [blank, blank], weights, has_biases=True, **options)[0]

    def trainer(self, model: Model) -> Step:
        torch = self.torch
        weights = {name: torch.nn.Parameter(torch.tensor(a)) for name, a in model.weights.items()}
        adam = torch.optim.Adam(weights.values(), lr=RATE, fused=True)

        def step() -> float:
            batch = {name: torch.as_tensor(a) for name, a in model.batch.items()}
            for name in model.differentiates:
                batch[name].requires_grad = True
            loss = model.loss(self, weights, batch)
            loss.backward(inputs=[*weights.values()])
            adam.step()
            adam.zero_grad()
            return loss.item()

        return step


class Jax(Kit):
    """Images are channels-last inside its convolutions, which is what XLA runs fastest on a CPU."""

    def __init__(self) -> None:
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.jax, self.library = jax, jax.numpy
        self.relu, self.gelu, self.sigmoid, self.scan = jax.nn.relu, jax.nn.gelu, jax.nn.sigmoid, jax.lax.scan
        self.concat = self.concatenate

    def slope(self, field: Any, place: int) -> Any:
        return self.jax.grad(lambda *inputs: field(*inputs).sum(), argnums=place)

    def derivatives(self, field: Any, inputs: list[Any], orders: list[int]) -> tuple[Any, list[list[Any]]]:
        series = []
        for place, order in enumerate(orders):
            slopes = [self.slope(field, place)]
            for _ in range(order - 1):
                slopes.append(self.slope(slopes[-1], place))
            series.append([slope(*inputs) for slope in slopes])
        return field(*inputs), series

    def embed(self, ids: Any, table: Any) -> Any:
        return table[ids]

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return weight * self.jax.nn.standardize(x) + bias

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return -self.take_along_axis(self.jax.nn.log_softmax(logits), labels.reshape(-1, 1), axis=1).mean()

    def convolve(self, x: Any, weight: Any, bias: Any) -> Any:
        x, weight = self.moveaxis(x, 1, 3), weight.transpose(2, 3, 1, 0)
        y = self.jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return self.moveaxis(y + bias, 3, 1)

    def halve(self, x: Any) -> Any:
        images, channels, rows, columns = x.shape
        cells = self.moveaxis(x, 1, 3).reshape(images, rows // 2, 2, columns // 2, 2, channels)
        return self.moveaxis(cells.max(axis=(2, 4)), 3, 1)

    def attend(self, *qkv: Any) -> Any:
        return self.jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in qkv), is_causal=True).swapaxes(1, 2)

    def trainer(self, model: Model) -> Step:
        jax, each = self.jax, self.jax.tree.map
        jax.config.update("jax_enable_x64", model.dtype == "float64")

        def adam(state: Any, batch: Any) -> Any:
            weights, means, squares, steps = state
            loss, grads = jax.value_and_grad(partial(model.loss, self))(weights, batch)
            means = each(lambda mean, g: mean + 0.1 * (g - mean), means, grads)
            squares = each(lambda square, g: square + 0.001 * (g * g - square), squares, grads)
            rate, scale = RATE / (1 - 0.9 ** (steps + 1)), 1 / (1 - 0.999 ** (steps + 1))
            weights = each(lambda w, m, v: w - rate * m / (self.sqrt(v * scale) + 1e-8), weights, means, squares)
            return (weights, means, squares, steps + 1), loss

        compiled = jax.jit(adam, donate_argnums=0)
        state = (
            *(each(make, model.weights) for make in (self.array, self.zeros_like, self.zeros_like)),
            self.zeros((), model.dtype),
        )

        def step() -> float:
            nonlocal state
            state, loss = compiled(state, model.batch)
            return float(loss)

        return step


class JaxForward(Jax):
    """Derivatives by forward mode, which suits a net with one or two inputs."""

    def slope(self, field: Any, place: int) -> Any:
        def along(*inputs: Any) -> Any:
            def varied(x: Any) -> Any:
                return field(*[x if i == place else other for i, other in enumerate(inputs)])

            return self.jax.jvp(varied, (inputs[place],), (self.ones_like(inputs[place]),))[1]

        return along


KITS: dict[str, Any] = {"staticgraph": Staticgraph, "JAX": Jax, "JAX forward": JaxForward, "PyTorch": Torch}
