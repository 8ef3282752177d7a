"""A convolution's shapes and window, as plain values. This module does not import JAX."""

import itertools
import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Span:
    """An axis: `out[o] = Σₖ kernel[k] · images[(o · stride + k · dilation − low) / gap]`."""

    size: int = 1  # Of the images.
    taps: int = 1  # The kernel's size.
    count: int = 1  # The result's size.
    low: int = 0  # The padding before the images. A negative one crops them.
    stride: int = 1
    dilation: int = 1
    gap: int = 1  # The images' own dilation, as in a transposed convolution.

    @property
    def reach(self) -> int:
        """How much of the padded images it reads."""
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def high(self) -> int:
        """The padding after the images."""
        return self.reach - self.low - ((self.size - 1) * self.gap + 1)

    @property
    def margins(self) -> tuple[int, int]:
        """How many pixels it reads before the images and after them, with no gaps between."""
        return max(self.low, 0) // self.gap, max(self.high, 0) // self.gap

    @property
    def period(self) -> int:
        """After so many results, the same taps meet a pixel and not a gap."""
        return self.gap // math.gcd(self.gap, self.stride)

    def stretches(self) -> list["Stretch"]:
        """All the results, grouped by the taps that meet a pixel, and not a gap or the padding."""
        found, step = [], self.period * self.stride // self.gap
        for phase in range(min(self.period, self.count)):
            count = len(range(phase, self.count, self.period))
            places = (phase * self.stride + n * self.dilation - self.low for n in range(self.taps))
            pixels = {n: at // self.gap for n, at in enumerate(places) if at % self.gap == 0}
            ends = {-((at - edge) // step) for at in pixels.values() for edge in (0, self.size)}
            for first, last in itertools.pairwise(
                [0, *sorted(n for n in ends if 0 < n < count), count]
            ):
                moved = ((tap, at + first * step) for tap, at in pixels.items())
                met = tuple((tap, at) for tap, at in moved if 0 <= at < self.size)
                found.append(Stretch(phase + first * self.period, last - first, step, met))
        return found

    def swapped(self) -> "Span":
        """With the images and the kernel in each other's place. The result is then reversed."""
        low = (self.count - 1) * self.stride - self.low
        return Span(self.taps, self.size, self.count, low, self.stride, self.gap, self.dilation)


@dataclass(frozen=True)
class Stretch:
    """Results of one span, a period apart, at which the same taps meet pixels."""

    first: int
    count: int
    step: int  # In pixels, from one result to the next.
    met: tuple[tuple[int, int], ...]  # Each such tap, and its pixel at the first result.


@dataclass(frozen=True)
class ImageAxes:
    """Where an array has its two kinds of features, and its spatial axes."""

    outer: int  # The batch, or a kernel's output features.
    inner: int  # The features, or a kernel's input features.
    spatial: tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """In each of `groups`, `batch` images with `inputs` features become as many with `outputs`."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    spans: tuple[Span, ...]
    images: ImageAxes
    kernel: ImageAxes
    result: ImageAxes
    groups_batch: bool = False  # The groups divide the images' batch, and not their features.
    reversed: tuple[int, ...] = ()  # The spans along which the kernel is read backwards.

    @property
    def taps(self) -> int:
        return math.prod(span.taps for span in self.spans)

    @property
    def positions(self) -> int:
        return math.prod(span.count for span in self.spans)

    @property
    def gaps(self) -> int:
        return math.prod(span.gap for span in self.spans)

    @property
    def multiply_adds(self) -> int:
        """With those of the zeros in the gaps."""
        return self.batch * self.groups * self.inputs * self.outputs * self.taps * self.positions

    @property
    def is_better_swapped(self) -> bool:
        """Whether swapping the operands would turn all gaps into dilations, which are free."""
        return self.gaps > 1 and all(span.dilation == 1 for span in self.spans)

    def swapped(self) -> "Geometry":
        """With the images and the kernel in each other's place. The result is then reversed."""
        result = replace(self.result, outer=self.result.inner, inner=self.result.outer)
        arrays = {"images": self.kernel, "kernel": self.images, "result": result}
        spans = tuple(span.swapped() for span in self.spans)
        return replace(self, batch=self.outputs, outputs=self.batch, spans=spans, **arrays)  # type: ignore[arg-type]

    def reversed_along(self, spans: set[int]) -> "Geometry":
        return replace(self, reversed=tuple(sorted(spans.symmetric_difference(self.reversed))))

    @property
    def is_weight_gradient(self) -> bool:
        """Whether it is shaped like one: the kernel is a whole image, and the result is small."""
        is_batch_inside = self.images.inner < self.images.outer
        return self.taps > self.positions and (is_batch_inside or self.taps > 4 * self.positions)


def trimmed(span: Span) -> Span:
    """Without the strides and dilations that an axis of size 1 never uses."""
    return replace(
        span,
        stride=span.stride if span.count > 1 else 1,
        dilation=span.dilation if span.taps > 1 else 1,
        gap=span.gap if span.size > 1 else 1,
    )
