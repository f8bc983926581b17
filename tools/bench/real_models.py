"""Six models of the size that people train, as PyTorch modules. staticgraph gets them through `from_torch`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tools.bench.kits import Step

RATE = 2e-5
HEAD_WIDTH = 64


class Classifier(nn.Module):
    """A net and its loss. The classes are on axis 1."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.layers(x), label)


class RealModel(NamedTuple):
    module: Classifier
    batch: dict[str, np.ndarray]


def _with_images(module: Classifier, batch: int, side: int, classes: int, is_per_pixel: bool = False) -> RealModel:
    random = np.random.default_rng(1)
    label = random.integers(classes, size=(batch, side, side) if is_per_pixel else batch)
    return RealModel(module, {"x": random.standard_normal((batch, 3, side, side), "float32"), "label": label})


def _with_tokens(module: Classifier, batch: int, length: int, vocab: int, labels: int, classes: int) -> RealModel:
    random = np.random.default_rng(1)
    tokens = random.integers(vocab, size=(batch, length))
    return RealModel(module, {"x": tokens, "label": random.integers(classes, size=labels)})


# Convolutional nets


def _normed(inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, side, stride, padding=side // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _head(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.path = nn.Sequential(*_normed(inputs, outputs, 3, stride), nn.ReLU(True), *_normed(outputs, outputs, 3))
        self.skip = nn.Sequential(*(_normed(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.path(x) + self.skip(x), inplace=True)


def resnet18(batch: int = 8, side: int = 224, depth: int = 8) -> RealModel:
    widths = [64, *(64 << block // 2 for block in range(depth))]
    stem = [*_normed(3, 64, 7, stride=2), nn.ReLU(True), nn.MaxPool2d(3, stride=2, padding=1)]
    return _with_images(Classifier(*stem, *map(BasicBlock, widths, widths[1:]), *_head(widths[-1])), batch, side, 1000)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden, self.has_skip = inputs * expansion, inputs == outputs and stride == 1
        layers = [*_normed(inputs, hidden, 1), nn.ReLU6(True)] if expansion > 1 else []
        layers += [*_normed(hidden, hidden, 3, stride, groups=hidden), nn.ReLU6(True), *_normed(hidden, outputs, 1)]
        self.path = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.path(x) if self.has_skip else self.path(x)


def mobilenet(batch: int = 8, side: int = 224, depth: int = 17) -> RealModel:
    """MobileNetV2."""
    widths = [32, 16, *[24] * 2, *[32] * 3, *[64] * 4, *[96] * 3, *[160] * 3, 320][: depth + 1]
    blocks = [
        InvertedResidual(*widths[i : i + 2], stride=2 if i in (1, 3, 6, 13) else 1, expansion=6 if i else 1)
        for i in range(depth)
    ]
    stem, top = [*_normed(3, 32, 3, stride=2), nn.ReLU6(True)], [*_normed(widths[-1], 1280, 1), nn.ReLU6(True)]
    return _with_images(Classifier(*stem, *blocks, *top, *_head(1280)), batch, side, 1000)


class UNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(map(self.stage, [3, *widths], widths))
        self.decoders = nn.ModuleList(self.stage(fine + coarse, fine) for fine, coarse in zip(widths, widths[1:]))

    @staticmethod
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(*_normed(inputs, outputs, 3), nn.ReLU(True), *_normed(outputs, outputs, 3), nn.ReLU(True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels: list[torch.Tensor] = []
        for encoder in self.encoders:
            levels.append(encoder(F.max_pool2d(levels[-1], 2) if levels else x))
        x = levels.pop()
        for decoder in reversed(self.decoders):
            x = decoder(torch.cat([levels.pop(), F.interpolate(x, scale_factor=2, mode="bilinear")], dim=1))
        return x


def unet(batch: int = 8, side: int = 128, depth: int = 4) -> RealModel:
    module = Classifier(UNet([16 << level for level in range(depth)]), nn.Conv2d(16, 4, 1))
    return _with_images(module, batch, side, classes=4, is_per_pixel=True)


# Transformers


class MeanOverTokens(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.mean(dim=1)


def bert(batch: int = 8, length: int = 128, width: int = 768, depth: int = 6, vocab: int = 30_522) -> RealModel:
    options: dict[str, Any] = {"dropout": 0.0, "activation": "gelu", "batch_first": True}
    blocks = [nn.TransformerEncoderLayer(width, width // HEAD_WIDTH, 4 * width, **options) for _ in range(depth)]
    module = Classifier(nn.Embedding(vocab, width), *blocks, MeanOverTokens(), nn.Linear(width, 2))
    return _with_tokens(module, batch, length, vocab, labels=batch, classes=2)


class LowRankAdapter(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(frozen.in_features, rank, False), nn.Linear(rank, frozen.out_features, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + 2 * self.up(self.down(x))


def _heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)


def _rotary(x: torch.Tensor) -> torch.Tensor:
    angles = torch.outer(torch.arange(x.shape[2]).float(), torch.logspace(0, -4, HEAD_WIDTH // 2))
    (real, imaginary), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, key_width: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width, eps=1e-5)
        self.query, self.key, self.value = (nn.Linear(width, n, False) for n in (width, key_width, key_width))
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
        self.mix, self.down = (nn.Linear(n, width, False) for n in (width, hidden))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = _heads(self.query(normed)), _heads(self.key(normed)), _heads(self.value(normed))
        attended = F.scaled_dot_product_attention(_rotary(query), _rotary(key), value, is_causal=True, enable_gqa=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _language_model(blocks: list[LlamaBlock], batch: int, length: int, vocab: int) -> RealModel:
    width = blocks[0].mix.out_features
    top = [nn.RMSNorm(width, eps=1e-5), nn.Flatten(0, 1), nn.Linear(width, vocab, False)]
    module = Classifier(nn.Embedding(vocab, width), *blocks, *top)
    return _with_tokens(module, batch, length, vocab, labels=batch * length, classes=vocab)


def lora(batch: int = 1, length: int = 512, depth: int = 10, vocab: int = 16_384) -> RealModel:
    blocks = [LlamaBlock(576, 192, 1536) for _ in range(depth)]
    model = _language_model(blocks, batch, length, vocab)
    model.module.requires_grad_(False)
    for block in blocks:
        block.query, block.value = LowRankAdapter(block.query, 8), LowRankAdapter(block.value, 8)
    return model


def long(batch: int = 1, length: int = 4096, depth: int = 2, vocab: int = 256) -> RealModel:
    return _language_model([LlamaBlock(256, 256, 512) for _ in range(depth)], batch, length, vocab)


REAL_MODELS: dict[str, Callable[..., RealModel]] = {
    f.__name__: f for f in (resnet18, mobilenet, unet, bert, lora, long)
}


# One AdamW step on each side


def build(model: RealModel) -> tuple[Any, Any, Any]:
    """The training program, its startup program and its loss. PyTorch's copy of the weights is let go."""
    import staticgraph as sg

    layer = sg.from_torch(model.module, tuple(map(torch.from_numpy, model.batch.values())))
    model.module.to("meta")
    main, startup = sg.Program(), sg.Program()
    with sg.program_guard(main, startup):
        loss = layer(*(sg.data(name, array.shape, array.dtype) for name, array in model.batch.items()))
        sg.optimizer.AdamW(RATE).minimize(loss)
    return main, startup, loss


def our_trainer(model: RealModel) -> Step:
    import staticgraph as sg

    (main, startup, loss), executor = build(model), sg.Executor()
    executor.run(startup)
    return lambda: float(executor.run(main, model.batch, [loss])[0])


def torch_trainer(model: RealModel) -> Step:
    module = model.module.to(memory_format=torch.channels_last)
    adamw = torch.optim.AdamW([weight for weight in module.parameters() if weight.requires_grad], RATE, fused=True)

    def step() -> float:
        x, label = map(torch.from_numpy, model.batch.values())
        loss = module(x.to(memory_format=torch.channels_last) if x.ndim == 4 else x, label)
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.item()

    return step


TRAINERS = {"staticgraph": our_trainer, "PyTorch": torch_trainer}
