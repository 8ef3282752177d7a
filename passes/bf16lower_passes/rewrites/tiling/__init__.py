"""The tiler: run a set of ops in a loop over slices, so that its large values never exist whole.

`rows` finds how to cut ops that can share one loop, such as a head's. `region` does so for ops of
a forward and a backward pass that lie far apart. Both write a `recipe`, which `loop` runs.
"""
