# Compile for four H100s and four TPU v5e chips, with no device present: see docs/accelerators.md.

ACCELERATOR_PYTHON ?= python3.12
GPU_SPEC ?= ../shared/corpus/gpu-specs/h100_sxm.txtpb

# libtpu would ask a cloud metadata server about its machine, so neither compiler gets a network.
# Only root may make a network namespace without a user namespace round it.
OFFLINE = unshare -n $(if $(filter 0,$(shell id -u)),,-r) env PYTHONPATH=examples

.PHONY: check-accelerators check-gpu check-tpu
check-accelerators: check-tpu check-gpu

check-gpu: .venv-gpu/compiler-installed
	$(OFFLINE) .venv-gpu/bin/python benchmarks/accelerators.py gpu --gpu-spec '$(GPU_SPEC)'

check-tpu: .venv-tpu/compiler-installed
	$(OFFLINE) .venv-tpu/bin/python benchmarks/accelerators.py tpu

.venv-gpu/compiler-installed: JAX_EXTRA = cuda13
.venv-tpu/compiler-installed: JAX_EXTRA = tpu
.venv-gpu/compiler-installed .venv-tpu/compiler-installed: pyproject.toml
	$(ACCELERATOR_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'jax[$(JAX_EXTRA)]' --editable '.[examples]'
	touch $@
