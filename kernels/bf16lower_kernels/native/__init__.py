"""Our own kernels for x86 CPUs: Python functions that build LLVM IR, called through XLA's FFI."""

TARGET_PREFIX = "bf16lower$"
