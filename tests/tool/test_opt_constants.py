"""An export with its weights inside shrinks by half, and gives the same answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from opt_runner import opt

from benchmarks.models import transformer
from support import error

STORE = "--bf16-store-constants"


def before_and_after(fun, *args, flags=(STORE,)):
    data = bytes(export.export(jax.jit(fun))(*args).serialize())
    return data, opt(*flags, "--emit=jax-export", stdin=data).data


@pytest.mark.parametrize("flags", [[STORE], ["--bf16-pipeline=matmul=all target=cpu", STORE]])
def test_a_transformer(flags):
    config = transformer.Config(layers=1, width=128, vocabulary=1024, batch=2, length=16)
    params, tokens = transformer.init(config), transformer.tokens(config)
    data, small = before_and_after(lambda t: transformer.logits(params, t), tokens, flags=flags)
    assert len(small) < 0.55 * len(data)
    right, result = (export.deserialize(bytearray(each)).call(tokens) for each in (data, small))
    assert 0 < error(result, right) < 0.02
    assert "result" in opt(*flags, "--check", stdin=data).text


@pytest.mark.parametrize(
    "table",
    [
        np.arange(2**15),
        np.random.default_rng(0).permutation(2**15),
        np.linspace(0, 1, 2**15),
        np.stack(np.meshgrid(*[np.linspace(10, 11, 128)] * 2)),
    ],
)
def test_positions_and_large_integers_stay(table):
    table = jnp.asarray(table, jnp.float32)
    data, same = before_and_after(lambda x: x * table, table)
    assert same == data
