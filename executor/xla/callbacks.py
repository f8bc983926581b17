"""Ops that run Python, such as `custom_op`: the device waits while the host calls them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from staticgraph.executor.interpreter import compute
from staticgraph.executor.xla.failures import Failures, is_ok
from staticgraph.ir.dtypes import bool_, int64, is_complex
from staticgraph.ir.graph import Op
from staticgraph.ir.value import Spec

_TICKET = Spec((), int64)


def call_python(
    op: Op, operands: Sequence[Array | None], status: Array, failures: Failures
) -> tuple[list[Array], Array]:
    """The results and the new status. Reading the status keeps calls in order, and stops them after a failure.

    Arrays cross as bytes: JAX calls back on threads where its 64-bit types may be off, and would narrow them.
    """
    specs = [_TICKET, *(output.spec for output in op.outputs)]

    def on_host(should_run: Array, *given: Array | None) -> list[np.ndarray]:
        results = [np.zeros(*spec) for spec in specs]
        try:
            if should_run:
                arrays = [
                    None if x is None else np.array(raw).view(x.dtype).reshape(x.shape)
                    for raw, x in zip(given, op.operands)
                ]
                results[1:] = compute(op, arrays)
        except BaseException as error:
            results[0][...] = failures.keep(error)
        return [result.reshape(-1).view("uint8") for result in results]

    sizes = [jax.ShapeDtypeStruct((math.prod(spec.shape) * spec.dtype.itemsize,), "uint8") for spec in specs]
    returned = io_callback(on_host, sizes, is_ok(status), *(None if x is None else _to_bytes(x) for x in operands))
    ticket, *results = map(_from_bytes, returned, specs)
    return results, failures.check(status, ticket != 0, ticket, failures.collect)


def _to_bytes(x: Array) -> Array:
    if is_complex(x.dtype):
        x = jnp.stack([x.real, x.imag], -1)
    return (x.astype("uint8") if x.dtype == bool_ else lax.bitcast_convert_type(x, "uint8")).ravel()


def _from_bytes(raw: Array, spec: Spec) -> Array:
    if is_complex(spec.dtype):
        return lax.complex(*jnp.unstack(_from_bytes(raw, Spec((*spec.shape, 2), np.finfo(spec.dtype).dtype)), axis=-1))
    if spec.dtype is bool_:
        return raw.reshape(spec.shape) != 0
    return lax.bitcast_convert_type(jnp.reshape(raw, (*spec.shape, spec.dtype.itemsize)), spec.dtype)
