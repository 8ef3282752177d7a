"""What `make bench` runs."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.models import assorted, convnets, transformer
from benchmarks.models.transformer import Config, Params


@dataclass(frozen=True)
class Workload:
    """Training on `model(params, *batch)`, or decoding with `model(cache, params, *batch)`."""

    model: Callable[..., Any]
    params: Params
    batch: tuple[Any, ...]
    cache: Any = None
    in_bf16: bool = False  # Whether the parameters and all state are stored in bf16.


def _language(config: Config, in_bf16: bool = False) -> Workload:
    batch = (transformer.tokens(config),)
    return Workload(transformer.loss, transformer.init(config), batch, in_bf16=in_bf16)


def _llama() -> Workload:
    return Workload(
        assorted.llama_loss, assorted.init_llama(Config()), (transformer.tokens(Config()),)
    )


def _labelled(shape: tuple[int, ...], classes: int, each_point: bool = False) -> tuple[Any, ...]:
    rng = np.random.default_rng(1)
    labels = rng.integers(classes, size=shape[:-1] if each_point else shape[0], dtype=np.int32)
    return jnp.asarray(rng.standard_normal(shape, np.float32)), jnp.asarray(labels)


def _mlp(rows: int, *widths: int) -> Workload:
    batch = _labelled((rows, widths[0]), widths[-1])
    return Workload(assorted.mlp_loss, assorted.init_mlp(widths), batch)


def _resnet(is_channels_first: bool = False) -> Workload:
    params = convnets.init_resnet((32, 64, 128, 256), classes=10)
    images, labels = _labelled((32, 32, 32, 3), 10)
    if is_channels_first:
        batch = images.transpose(0, 3, 1, 2), labels
        return Workload(convnets.channels_first_resnet_loss, params, batch)
    return Workload(convnets.resnet_loss, params, (images, labels))


def _unet() -> Workload:
    params = convnets.init_unet((32, 64, 128, 256), classes=4)
    return Workload(convnets.unet_loss, params, _labelled((8, 64, 64, 3), 4, each_point=True))


def _resnet_3d() -> Workload:
    batch = _labelled((2, 32, 32, 32, 1), 2, each_point=True)
    return Workload(convnets.resnet_3d_loss, convnets.init_resnet_3d(32, 2, classes=2), batch)


def _dilated() -> Workload:
    params = convnets.init_dilated(128, layers=8, classes=10)
    return Workload(convnets.dilated_loss, params, _labelled((8, 2048, 1), 10))


def _depthwise() -> Workload:
    params = convnets.init_depthwise((24, 24, 48, 48, 96, 96), classes=10)
    return Workload(convnets.depthwise_loss, params, _labelled((32, 32, 32, 3), 10))


def _decoding(batch: int, in_bf16: bool) -> Workload:
    config = dataclasses.replace(Config(), batch=batch)
    inputs = (transformer.tokens(config)[:, 0], jnp.int32(config.length - 1))
    cache = assorted.init_cache(config)
    return Workload(assorted.decode, transformer.init(config), inputs, cache, in_bf16)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "transformer": lambda: _language(Config()),
    "transformer-bf16": lambda: _language(Config(), in_bf16=True),
    "large-vocabulary": lambda: _language(Config(2, 256, 32768, batch=32)),
    "length-1024": lambda: _language(Config(2, 256, batch=4, length=1024)),
    "length-4096": lambda: _language(Config(2, 256, batch=1, length=4096)),
    "llama": _llama,
    "mlp": lambda: _mlp(1024, 1024, 2048, 2048, 1024, 10),
    "resnet": _resnet,
    "resnet-channels-first": lambda: _resnet(is_channels_first=True),
    "unet": _unet,
    "resnet-3d": _resnet_3d,
    "dilated-1d": _dilated,
    "depthwise": _depthwise,
    "decode-1": lambda: _decoding(1, in_bf16=False),
    "decode-1-bf16": lambda: _decoding(1, in_bf16=True),
    "decode-4-bf16": lambda: _decoding(4, in_bf16=True),
    "decode-32": lambda: _decoding(32, in_bf16=False),
    "decode-32-bf16": lambda: _decoding(32, in_bf16=True),
    "tiny": lambda: _mlp(32, 16, 32, 32, 4),
}
