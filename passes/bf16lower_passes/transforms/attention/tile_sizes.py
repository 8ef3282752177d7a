"""The cost model: whether tiles pay on a target, and how large they are."""

import math

from bf16lower_passes.rewrites.tiling.loop import Grid
from bf16lower_passes.targets import AttentionTiles

_FEWEST_ROWS = 16
MOST_WIDTHS = 4  # Of the keys that tiles visit. Each is a copy of a tile's ops to compile.


def is_worth_tiling(
    local: tuple[int, ...], lengths: tuple[int, int], tiles: AttentionTiles
) -> bool:
    """`local` is the shape of one device's scores, and `lengths` counts queries and keys."""
    return min(lengths) >= tiles.shortest and math.prod(local) >= tiles.fewest_scores


def choose_grid(
    local: tuple[int, ...], queries: int, keys: int, batch: list[int], tiles: AttentionTiles
) -> Grid:
    """Cut the queries, and then as many of the `batch` axes as it takes, from the outside in."""
    length = local[queries]
    # Matmuls run faster on more rows. With a block for each width, no less is skipped.
    rows = min(max(length // MOST_WIDTHS, tiles.rows), 2 * tiles.rows)
    uncut = math.prod(size for axis, size in enumerate(local) if axis not in (queries, *batch))
    rows = int(max(min(rows, tiles.most_elements / uncut), _FEWEST_ROWS))
    most = min(tiles.elements, tiles.most_elements)
    near = sorted(range(rows // 2 + 1, rows * 3 // 2), key=lambda n: abs(n - rows))
    sizes = {queries: next((n for n in near if length % n == 0), min(length, rows))}
    elements = math.prod(local) // length * sizes[queries]
    for axis in batch:
        whole = local[axis]
        fitting = (n for n in range(whole, 0, -1) if elements // whole * n <= most)
        size = next((n for n in fitting if whole % n == 0), 1)
        if size < whole:
            sizes[axis], elements = size, elements // whole * size
    return Grid(local, queries, keys, sizes)
