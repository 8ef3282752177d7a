"""Run a script with int16 wherever `matmul="all"` would use bf16, however small the matmul.

python tests/native/force_int16.py script.py [arguments]
"""

import os
import runpy
import sys

if __name__ == "__main__":
    os.environ["XLA_FLAGS"] = f"{os.getenv('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    import bf16lower  # noqa: F401
    from bf16lower_kernels.native.instructions import Cpu
    from bf16lower_passes.rewrites import native
    from bf16lower_passes.transforms.cpu import convolution_kernels
    from bf16lower_passes.transforms.precision import autocast

    def is_wanted(options):
        return options.target == "cpu" and options.compute == "bfloat16" and options.matmul != "off"

    def fits(kernels, node):
        return node.name != "convolution" or kernels.cost(node) is not None

    Cpu.speed = lambda *_: 2.0
    autocast._is_int16_wanted = is_wanted
    native.Native.gains = fits
    native.FEWEST_FLOPS, convolution_kernels._SET_UP = 1, float("inf")
    sys.argv.pop(0)
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")
