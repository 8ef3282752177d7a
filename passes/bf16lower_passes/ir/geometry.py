"""Read a convolution's geometry from its op, and write its axes back."""

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from bf16lower_kernels.convolution.geometry import Geometry, ImageAxes, Span, trimmed
from bf16lower_passes.ir.editor import Editor
from bf16lower_passes.ir.nodes import Node


def axes_of(node: Node) -> tuple[ImageAxes, ImageAxes, ImageAxes]:
    """The axes of a convolution's images, of its kernel and of its result."""
    n = stablehlo.ConvDimensionNumbers(node.attribute("dimension_numbers"))
    kernel = n.kernel_output_feature_dimension, n.kernel_input_feature_dimension
    return (
        ImageAxes(
            n.input_batch_dimension, n.input_feature_dimension, (*n.input_spatial_dimensions,)
        ),
        ImageAxes(*kernel, (*n.kernel_spatial_dimensions,)),
        ImageAxes(
            n.output_batch_dimension, n.output_feature_dimension, (*n.output_spatial_dimensions,)
        ),
    )


def set_axes(
    program: Editor, node: Node, images: ImageAxes, kernel: ImageAxes, result: ImageAxes
) -> None:
    numbers = stablehlo.ConvDimensionNumbers.get(
        *(images.outer, images.inner, list(images.spatial)),
        *(kernel.inner, kernel.outer, list(kernel.spatial)),
        *(result.outer, result.inner, list(result.spatial)),
    )
    program.set_attribute(node, "dimension_numbers", numbers)


def geometry_of(node: Node) -> Geometry:
    axes = images, kernel, result = axes_of(node)
    shapes, rank = [value.shape for value in (*node.inputs, node.output)], len(images.spatial)

    def listed(name: str, default: int) -> list[int]:
        attribute = node.attribute(name)
        return [default] * rank if attribute is None else list(attribute)

    padding = node.attribute("padding")
    lows = np.array(padding)[:, 0].tolist() if padding is not None and rank else [0] * rank
    sizes = ([shape[a] for a in each.spatial] for shape, each in zip(shapes, axes, strict=True))
    steps = (listed(name, 1) for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    by_feature, by_batch = (node.attribute(f"{k}_group_count").value for k in ("feature", "batch"))
    return Geometry(
        batch=shapes[2][result.outer],
        groups=by_feature * by_batch,
        inputs=shapes[1][kernel.inner],
        outputs=shapes[1][kernel.outer] // (by_feature * by_batch),
        spans=tuple(map(trimmed, map(Span, *sizes, lows, *steps))),
        images=images,
        kernel=kernel,
        result=result,
        groups_batch=by_batch > 1,
        reversed=tuple(n for n, is_so in enumerate(listed("window_reversal", 0)) if is_so),
    )
