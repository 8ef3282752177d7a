"""Write each program's lowered module and its report, for every target, into a folder.

It uses only public names, so that it runs with the code of any commit.
"""

import contextlib
import fnmatch
import functools
import importlib
import io
import pkgutil
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax

import demo
import gpt2
import resnet
from benchmarks.accelerators import workloads as examples
from benchmarks.check.programs import JOBS
from benchmarks.models import deep_networks, masked_attention, sharded_models, transformer
from benchmarks.models.workloads import WORKLOADS
from bf16lower import Policy, precision_lower, to_bf16, with_8bit_state
from bf16lower_tools.main import main as bf16_opt

TARGETS = ("cpu", "cpu-bf16", "gpu", "gpu-old", "tpu", "unknown")
CORPUS = Path(__file__).resolve().parents[3] / "shared" / "corpus"
DEFAULT, SMALLEST = Policy(), Policy(memory_budget="min")


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def workload(name):
    made = WORKLOADS[name]()
    stored = to_bf16 if made.in_bf16 else lambda tree: tree
    if made.cache is not None:
        return made.model, (*stored((made.cache, made.params)), *made.batch), DEFAULT
    state = stored((made.params, transformer.OPTIMIZER.init(made.params)))
    return transformer.train_step(made.model), (*state, *made.batch), DEFAULT


def deep_network(name):
    network = deep_networks.NETWORKS[name]()
    return network.gradient(), network.arguments, SMALLEST


def attention(name):
    loss = masked_attention.loss_with(masked_attention.SPELLINGS[name]["by hand"])
    size = masked_attention.Size(layers=2)
    return (
        jax.grad(loss),
        jax.eval_shape(lambda: masked_attention.arguments(size, "bias" in name)),
        DEFAULT,
    )


def sharded(layout):
    model = sharded_models.sharded_model(layout)
    return model.gradient, (model.params, model.tokens), DEFAULT


def job(name):
    made, policy = JOBS[name](np.random.default_rng(0)), Policy(matmul="all")
    state = to_bf16((made.params, made.optimizer.init(made.params)))
    step = examples.gradient_step(made.loss, made.optimizer)
    batch = made.batch(np.random.default_rng(1))
    return step, (dict(zip(("params", "opt_state"), state, strict=True)), batch), policy


def example(name):
    made = examples.WORKLOADS[name]()
    return made.step, (made.state, made.batch), DEFAULT


def demo_in_8_bits():
    params, optimizer = demo.init(0), with_8bit_state(optax.adamw(1e-3))
    args = to_bf16(params), optimizer.init(params), demo.load_text(1)[0][0]
    return demo.make_step(optimizer), args, DEFAULT


def gpt2_logits(width=768):
    sizes = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    shapes = {f"h.0.{name}": (m * width, n * width) for name, (m, n) in sizes.items()}
    shapes |= dict.fromkeys(["h.0.ln_1", "h.0.ln_2", "ln_f"], (width,))
    shapes |= {"wte": (50257, width), "wpe": (1024, width)}
    weights = {f"{name}.weight": shaped(*shape) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": shaped(shape[-1]) for name, shape in shapes.items()}
    return gpt2.GPT2(1, 12).logits, (weights, shaped(4, 1024, dtype="int32")), DEFAULT


def resnet_logits():
    layers = [("conv1", "bn1", (64, 3, 7, 7))]
    for stage, width in enumerate((64, 128, 256, 512), 1):
        for number, inputs in enumerate((max(width // 2, 64), width)):
            at = f"layer{stage}.{number}"
            layers += [(f"{at}.conv1", f"{at}.bn1", (width, inputs, 3, 3))]
            layers += [(f"{at}.conv2", f"{at}.bn2", (width, width, 3, 3))]
            if inputs < width:
                layers += [(f"{at}.downsample.0", f"{at}.downsample.1", (width, inputs, 1, 1))]
    weights = {"fc.weight": shaped(1000, 512), "fc.bias": shaped(1000)}
    for conv, norm, shape in layers:
        names = ("running_mean", "running_var", "weight", "bias")
        weights |= {f"{norm}.{name}": shaped(shape[0]) for name in names}
        weights[f"{conv}.weight"] = shaped(*shape)
    return resnet.logits, (weights, shaped(2, 3, 224, 224)), DEFAULT


# Each gives a function, its arguments and a policy.
PROGRAMS = {
    f"{make.__name__}-{name}".replace(" ", "_"): functools.partial(make, name)
    for make, names in [
        (workload, WORKLOADS),
        (deep_network, deep_networks.NETWORKS),
        (attention, masked_attention.SPELLINGS),
        (sharded, sharded_models.LAYOUTS),
        (job, JOBS),
        (example, examples.WORKLOADS),
    ]
    for name in names
} | {f"example-{make.__name__}": make for make in (demo_in_8_bits, gpt2_logits, resnet_logits)}


def lower_module(path, stem):
    """A refusal's message stands in for the module."""
    for target in TARGETS:
        flags = [str(path), f"--bf16-pipeline=target={target} matmul=all"]
        outputs = {"mlir": []} | (
            {} if "testdata" in path.parent.name else {"json": ["--report=json"]}
        )
        for suffix, further in outputs.items():
            output = Path(f"{stem}.{target}.{suffix}")
            with contextlib.redirect_stderr(io.StringIO()) as messages:
                if bf16_opt([*flags, *further, "-o", str(output)]):
                    output.write_text(messages.getvalue(), "utf-8")


def lower_program(make, stem):
    fun, args, policy = make()
    for target in TARGETS:
        lowered = precision_lower(fun, policy, target=target)
        Path(f"{stem}.{target}.mlir").write_text(lowered.lower(*args).as_text(), "utf-8")
        Path(f"{stem}.{target}.json").write_text(lowered.report(*args).to_json(), "utf-8")


def import_all():
    """Or each fork of bf16-opt would import the passes anew."""
    for name in ("bf16lower_passes", "bf16lower_kernels", "bf16lower_tools"):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)


def main(folder, only):
    warnings.simplefilter("ignore")  # The reports have them.
    import_all()
    folders = ("stablehlo-testdata", "exports", "hlo")
    paths = (path for name in folders for path in sorted(CORPUS.glob(f"{name}/*")))
    # bf16-opt forks, so it comes before anything that starts JAX's backend.
    work = {f"corpus-{path.name}": functools.partial(lower_module, path) for path in paths}
    work |= {name: functools.partial(lower_program, make) for name, make in PROGRAMS.items()}
    if not (names := fnmatch.filter(work, only)):
        sys.exit(f"No program's name matches {only}; try a pattern like 'workload-*'.")
    Path(folder).mkdir(parents=True)
    for name in names:
        work[name](Path(folder, name))
        jax.clear_caches()


if __name__ == "__main__":
    main(*sys.argv[1:])
