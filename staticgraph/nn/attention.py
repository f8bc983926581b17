"""Attention, and the transformer block. Inputs are [batch, length, width]."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from staticgraph import ops
from staticgraph.errors import InvalidTypeError
from staticgraph.ir.flags import checks_flags
from staticgraph.ir.value import DTypeLike, Value, ValueLike
from staticgraph.nn.arguments import count, probability, require
from staticgraph.nn.common import Dropout, Linear
from staticgraph.nn.layer import Layer
from staticgraph.nn.normalization import LayerNorm


class MultiHeadAttention(Layer):
    """Projects queries, keys and values, attends in `num_heads` heads, and projects the result.

    `dropout` applies to the attention weights. `kdim` and `vdim` are the keys' and values' widths, if they differ.

    >>> mixed = sg.nn.MultiHeadAttention(64, 4)(tokens)
    """

    @checks_flags
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        kdim: int | None = None,
        vdim: int | None = None,
        *,
        bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        width, self.num_heads = count(self, "embed_dim", embed_dim), count(self, "num_heads", num_heads)
        require(self, width % num_heads == 0, f"a number of heads that divides {width}", num_heads)
        self.dropout = probability(self, "dropout", dropout)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            Linear(width if size is None else size, width, bias=bias, dtype=dtype) for size in (None, kdim, vdim, None)
        )

    def _heads(self, x: Any) -> Any:
        require(self, x.ndim >= 2, "inputs of shape [...,length,width]", x)
        return x.reshape(*x.shape[:-1], self.num_heads, x.shape[-1] // self.num_heads).swapaxes(-2, -3)

    @checks_flags
    def forward(
        self,
        query: ValueLike,
        key: ValueLike | None = None,
        value: ValueLike | None = None,
        attn_mask: ValueLike | None = None,
        is_causal: bool = False,
    ) -> Value:
        """`key` defaults to `query`, and `value` to `key`.

        `attn_mask` broadcasts to [batch, heads, queries, keys]. It is True where attention is allowed, or else a
        float to add to the scores.
        """
        key = query if key is None else key
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(key if value is None else value)
        mixed = ops.scaled_dot_product_attention(
            self._heads(q), self._heads(k), self._heads(v), attn_mask, is_causal,
            dropout_p=self.dropout if self.training else 0.0,
        ).swapaxes(-2, -3)  # fmt: skip
        return self.out_proj(mixed.reshape(*mixed.shape[:-2], q.shape[-1]))


class TransformerEncoderLayer(Layer):
    """Self-attention and then a two-layer perceptron, each with dropout, a residual path and a layer norm.

    `activation` is "relu", "gelu", "silu" or a function. A GPT block has `normalize_before=True`, and is called with
    `is_causal=True`.

    >>> block = sg.nn.TransformerEncoderLayer(64, 4, 256)
    """

    @checks_flags
    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        dropout: float = 0.1,
        activation: str | Callable[[Value], Value] = "relu",
        *,
        normalize_before: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            require(self, activation in ("relu", "gelu", "silu"), "'relu', 'gelu' or 'silu'", repr(activation))
        elif not callable(activation):
            raise InvalidTypeError(f"{type(self).__name__}: expected an activation, got {activation!r:.80}")
        self.activation = getattr(ops, activation) if isinstance(activation, str) else activation
        self.normalize_before = normalize_before
        self.self_attn = MultiHeadAttention(d_model, nhead, dropout, dtype=dtype)
        self.linear1 = Linear(d_model, dim_feedforward, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, dtype=dtype)
        self.norm1, self.norm2 = LayerNorm(d_model, dtype=dtype), LayerNorm(d_model, dtype=dtype)
        self.dropout = Dropout(dropout)

    def _residual(self, x: Any, norm: Layer, branch: Any) -> Any:
        return x + self.dropout(branch(norm(x))) if self.normalize_before else norm(x + self.dropout(branch(x)))

    @checks_flags
    def forward(self, x: ValueLike, attn_mask: ValueLike | None = None, is_causal: bool = False) -> Value:
        x = self._residual(x, self.norm1, lambda h: self.self_attn(h, attn_mask=attn_mask, is_causal=is_causal))
        return self._residual(x, self.norm2, lambda h: self.linear2(self.dropout(self.activation(self.linear1(h)))))
