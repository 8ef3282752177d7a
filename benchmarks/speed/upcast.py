"""What the upcast pass costs a bf16 transformer's forward pass, and what it gains."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.harness import tables
from benchmarks.harness.timing import race, relative_error, side_by_side
from benchmarks.models import transformer
from bf16lower import Policy, precision_lower, to_bf16


def careless_loss(params: transformer.Params, batch: jax.Array) -> jax.Array:
    """Each token's loss, with nothing widened by hand."""

    def norm(p: transformer.Params, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, algorithm="stable") * p["scale"] + p["bias"]

    x, size = params["embedding"][batch[:, :-1]], transformer.Config.head_size
    for block in params["blocks"]:
        qkv = jnp.split(norm(block["norm1"], x) @ block["qkv"], 3, -1)
        q, k, v = (part.reshape(*x.shape[:2], -1, size) for part in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e30))
        x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ block["out"]
        x += jax.nn.gelu(norm(block["norm2"], x) @ block["up"]) @ block["down"]
    log_probabilities = jax.nn.log_softmax(norm(params["norm"], x) @ params["head"])
    return -jnp.take_along_axis(log_probabilities, batch[:, 1:, None], -1).astype(jnp.float32)


def main() -> None:
    config = transformer.Config()
    params, batch = to_bf16(transformer.init(config)), transformer.tokens(config)
    exact = jax.jit(careless_loss)(jax.tree.map(jnp.float32, params), batch)
    contestants, temporary, errors = {}, {}, {}
    for name, upcast in {"without the pass": False, "with the pass": True}.items():
        compiled = (
            precision_lower(careless_loss, Policy(upcast=upcast)).lower(params, batch).compile()
        )
        contestants[name] = functools.partial(compiled, params, batch)
        temporary[name] = f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.1f} MiB"
        errors[name] = f"{relative_error(contestants[name](), exact):.3%}"
    columns = {"temporary memory": temporary, "error against f32": errors}
    tables.show(side_by_side(race(contestants, rounds=31), columns))


if __name__ == "__main__":
    main()
