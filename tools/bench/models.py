"""Seven models, each written once against a `Kit` of ops that every framework supplies."""

from __future__ import annotations

from typing import Any

import numpy as np


class Model:
    """`weights` and `batch` are NumPy arrays; `loss` gets them as the framework's own values."""

    differentiates: tuple[str, ...] = ()  # the entries of the batch that the loss takes derivatives by

    def __init__(self, dtype: str) -> None:
        self.dtype, self.random = dtype, np.random.default_rng(1)
        self.weights: dict[str, np.ndarray] = {}
        self.batch: dict[str, np.ndarray] = {}

    def draw(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return (scale * self.random.standard_normal(shape)).astype(self.dtype)

    def add_linear(self, name: str, inputs: int, outputs: int) -> None:
        self.weights[f"{name}.weight"] = self.draw(inputs, outputs, scale=inputs**-0.5)
        self.weights[f"{name}.bias"] = np.zeros(outputs, self.dtype)

    def add_layers(self, widths: list[int]) -> None:
        self.layers = [f"layer{i}" for i in range(len(widths) - 1)]
        for name, inputs, outputs in zip(self.layers, widths, widths[1:]):
            self.add_linear(name, inputs, outputs)

    def through_layers(self, w: dict[str, Any], x: Any, activation: Any) -> Any:
        for name in self.layers[:-1]:
            x = activation(linear(w, name, x))
        return linear(w, self.layers[-1], x)

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        raise NotImplementedError


def linear(w: dict[str, Any], name: str, x: Any) -> Any:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


class Mlp(Model):
    def __init__(self, dtype: str, batch: int = 128, widths: tuple[int, ...] = (784, 512, 512, 10)) -> None:
        super().__init__(dtype)
        self.add_layers(list(widths))
        self.batch = {"x": self.draw(batch, widths[0]), "label": self.random.integers(widths[-1], size=batch)}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        return kit.cross_entropy(self.through_layers(w, batch["x"], kit.relu), batch["label"])


class Tiny(Mlp):
    def __init__(self, dtype: str, batch: int = 32, widths: tuple[int, ...] = (64, 64, 10)) -> None:
        super().__init__(dtype, batch, widths)


class Burgers(Model):
    """A physics-informed net with first and second derivatives."""

    differentiates = ("x", "t")

    def __init__(self, dtype: str, batch: int = 2048, width: int = 64, depth: int = 4) -> None:
        super().__init__(dtype)
        self.add_layers([2] + [width] * depth + [1])
        self.batch = {name: self.draw(batch, 1) for name in ("x", "t", "force")}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        def field(x: Any, t: Any) -> Any:
            return self.through_layers(w, kit.concat([x, t], 1), kit.tanh)

        u, [[u_x, u_xx], [u_t]] = kit.derivatives(field, [batch["x"], batch["t"]], [2, 1])
        error = u_t + u * u_x - 0.01 * u_xx - batch["force"]
        return (error * error).mean()


class Beam(Model):
    """A physics-informed net with a fourth derivative."""

    differentiates = ("x",)

    def __init__(self, dtype: str, batch: int = 512, width: int = 32, depth: int = 3) -> None:
        super().__init__(dtype)
        self.add_layers([1] + [width] * depth + [1])
        self.batch = {name: self.draw(batch, 1) for name in ("x", "force")}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        u, [along_x] = kit.derivatives(lambda x: self.through_layers(w, x, kit.tanh), [batch["x"]], [4])
        error = along_x[-1] + u - batch["force"]
        return (error * error).mean()


class Cnn(Model):
    def __init__(
        self, dtype: str, batch: int = 64, side: int = 32, channels: tuple[int, ...] = (3, 32, 64, 64)
    ) -> None:
        super().__init__(dtype)
        self.stages = [f"conv{i}" for i in range(len(channels) - 1)]
        for name, inputs, outputs in zip(self.stages, channels, channels[1:]):
            self.weights[f"{name}.weight"] = self.draw(outputs, inputs, 3, 3, scale=(9 * inputs) ** -0.5)
            self.weights[f"{name}.bias"] = np.zeros(outputs, dtype)
        self.add_layers([channels[-1] * (side // 2 ** len(self.stages)) ** 2, 128, 10])
        self.batch = {"x": self.draw(batch, channels[0], side, side), "label": self.random.integers(10, size=batch)}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        x = batch["x"]
        for name in self.stages:
            x = kit.halve(kit.relu(kit.convolve(x, w[f"{name}.weight"], w[f"{name}.bias"])))
        return kit.cross_entropy(self.through_layers(w, x.reshape(x.shape[0], -1), kit.relu), batch["label"])


class Gpt(Model):
    def __init__(
        self,
        dtype: str,
        batch: int = 12,
        length: int = 64,
        width: int = 128,
        heads: int = 4,
        depth: int = 4,
        vocab: int = 65,
    ) -> None:
        super().__init__(dtype)
        self.heads, self.blocks = heads, [f"block{i}" for i in range(depth)]
        self.weights |= {
            name: self.draw(n, width, scale=width**-0.5) for name, n in (("token", vocab), ("place", length))
        }
        for name in ["last", *(f"{block}.norm{i}" for block in self.blocks for i in (1, 2))]:
            self.weights |= {f"{name}.weight": np.ones(width, dtype), f"{name}.bias": np.zeros(width, dtype)}
        for block in self.blocks:
            for name, inputs, outputs in (("qkv", 1, 3), ("mix", 1, 1), ("up", 1, 4), ("down", 4, 1)):
                self.add_linear(f"{block}.{name}", inputs * width, outputs * width)
        self.add_linear("head", width, vocab)
        self.batch = {name: self.random.integers(vocab, size=(batch, length)) for name in ("x", "label")}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        def normed(name: str) -> Any:
            return kit.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"])

        x = kit.embed(batch["x"], w["token"]) + w["place"]
        for block in self.blocks:
            parts = kit.split(linear(w, f"{block}.qkv", normed(f"{block}.norm1")), 3, 2)
            q, k, v = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
            x = x + linear(w, f"{block}.mix", kit.attend(q, k, v).swapaxes(1, 2).reshape(x.shape))
            x = x + linear(w, f"{block}.down", kit.gelu(linear(w, f"{block}.up", normed(f"{block}.norm2"))))
        logits = linear(w, "head", normed("last"))
        return kit.cross_entropy(logits.reshape(-1, logits.shape[-1]), batch["label"].reshape(-1))


class Lstm(Model):
    def __init__(self, dtype: str, batch: int = 20, length: int = 35, width: int = 200, vocab: int = 10_000) -> None:
        super().__init__(dtype)
        self.weights |= {name: self.draw(4 * width, width, scale=width**-0.5) for name in ("input", "hidden")}
        self.weights |= {"token": self.draw(vocab, width), "gates": np.zeros(4 * width, dtype)}
        self.add_linear("head", width, vocab)
        self.batch = {name: self.random.integers(vocab, size=(length, batch)) for name in ("x", "label")}

    def loss(self, kit: Any, w: dict[str, Any], batch: dict[str, Any]) -> Any:
        states = kit.lstm(kit.embed(batch["x"], w["token"]), w["input"], w["hidden"], w["gates"])
        return kit.cross_entropy(linear(w, "head", states.reshape(-1, states.shape[-1])), batch["label"].reshape(-1))


MODELS: dict[str, type[Model]] = {kind.__name__.lower(): kind for kind in (Tiny, Mlp, Burgers, Beam, Cnn, Gpt, Lstm)}
