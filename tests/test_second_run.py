"""The pipeline leaves its own output alone, on whole train steps."""

import jax
import pytest
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from benchmarks.models import assorted, transformer
from bf16lower import to_bf16
from bf16lower_passes.declarations import Pipeline
from bf16lower_passes.pipeline import run_passes
from bf16lower_passes.targets import TARGETS

CONFIG = transformer.Config(layers=1, width=64, vocabulary=8192, batch=16)


def tied_loss(params, batch):
    return transformer.loss(params | {"head": params["embedding"].T}, batch)


@pytest.mark.parametrize("stored", [to_bf16, tuple], ids=["bf16", "f32"])
@pytest.mark.parametrize(
    ("loss", "init"), [(tied_loss, transformer.init), (assorted.llama_loss, assorted.init_llama)]
)
@pytest.mark.slow
def test_a_second_run_changes_nothing(loss, init, stored):
    params = jax.eval_shape(lambda: init(CONFIG))
    state = stored((params, jax.eval_shape(transformer.OPTIMIZER.init, params)))
    text = jax.jit(transformer.train_step(loss)).lower(*state, transformer.tokens(CONFIG)).as_text()
    with make_ir_context():
        for target in TARGETS:
            for rounding in ("auto", "stochastic"):
                passes = [Pipeline(matmul="all", target=target, rounding=rounding)]
                once = run_passes(ir.Module.parse(text), passes)
                assert once.changed
                assert not run_passes(once.module, passes).changed, passes
