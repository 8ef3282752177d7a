"""`convnets` in PyTorch, channels last in memory, with PyTorch's own fused layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.rivals.torch_models import cross_entropy

Params = Any
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def as_stored(name: str, leaf: Tensor) -> Tensor:
    """A kernel as PyTorch's layers hold it, so that no step has to turn it round."""
    if name != "kernel":
        return leaf
    layout = _CHANNELS_LAST.get(leaf.ndim, torch.contiguous_format)
    return leaf.movedim((-1, -2), (0, 1)).contiguous(memory_format=layout)


def _conv(params: Params, x: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    kernel, bias = params["kernel"], None if "scale" in params else params["bias"]
    padding, groups = kernel.shape[-1] // 2 * dilation, x.shape[1] // kernel.shape[1]
    return _CONVOLUTIONS[x.ndim](x, kernel, bias, stride, padding, dilation, groups)


def _conv_norm(params: Params, x: Tensor, stride: int = 1) -> Tensor:
    y = _conv(params, x, stride)
    return F.batch_norm(y, None, None, params["scale"], params["bias"], training=True)


def resnet_loss(params: Params, images: Tensor, labels: Tensor) -> Tensor:
    x = F.relu(_conv_norm(params["stem"], images.movedim(-1, 1)))
    for number, block in enumerate(params["blocks"]):
        stride = 2 if number else 1
        inner = _conv_norm(block["second"], F.relu(_conv_norm(block["first"], x, stride)))
        x = F.relu(inner + _conv_norm(block["skip"], x, stride))
    return cross_entropy(x.mean((2, 3)) @ params["head"], labels)


def channels_first_resnet_loss(params: Params, images: Tensor, labels: Tensor) -> Tensor:
    return resnet_loss(params, images.movedim(1, -1).contiguous(), labels)


def unet_loss(params: Params, images: Tensor, labels: Tensor) -> Tensor:
    def pair(layers: Params, x: Tensor) -> Tensor:
        return F.relu(_conv(layers[1], F.relu(_conv(layers[0], x))))

    x, skips = images.movedim(-1, 1), []
    for layers in params["down"][:-1]:
        skips.append(pair(layers, x))
        x = F.max_pool2d(skips[-1], 2)
    x = pair(params["down"][-1], x)
    for level in params["up"]:
        kernel = level["grow"]["kernel"].transpose(0, 1).flip(2, 3)
        x = F.conv_transpose2d(x, kernel, level["grow"]["bias"], stride=2)
        x = pair(level["pair"], torch.cat([skips.pop(), x], 1))
    return cross_entropy(_conv(params["head"], x).movedim(1, -1), labels)


def resnet_3d_loss(params: Params, volumes: Tensor, labels: Tensor) -> Tensor:
    x = F.relu(_conv_norm(params["stem"], volumes.movedim(-1, 1)))
    x = x.contiguous(memory_format=torch.channels_last_3d)  # One channel leaves it open.
    for first, second in params["blocks"]:
        x = F.relu(x + _conv_norm(second, F.relu(_conv_norm(first, x))))
    return cross_entropy(_conv(params["head"], x).movedim(1, -1), labels)


def dilated_loss(params: Params, signals: Tensor, labels: Tensor) -> Tensor:
    x = _conv(params["stem"], signals.movedim(-1, 1))
    for number, layer in enumerate(params["layers"]):
        x = x + _conv(layer["mix"], F.relu(_conv(layer["wide"], x, dilation=2**number)))
    return cross_entropy(x.mean(2) @ params["head"], labels)


def depthwise_loss(params: Params, images: Tensor, labels: Tensor) -> Tensor:
    x = F.silu(_conv_norm(params["stem"], images.movedim(-1, 1)))
    for block in params["blocks"]:
        keeps_width = len(block["project"]["bias"]) == x.shape[1]
        inner = F.silu(_conv_norm(block["expand"], x))
        inner = F.silu(_conv_norm(block["depthwise"], inner, 1 if keeps_width else 2))
        inner = _conv_norm(block["project"], inner)
        x = x + inner if keeps_width else inner
    return cross_entropy(x.mean((2, 3)) @ params["head"], labels)
