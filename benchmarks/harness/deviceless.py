"""Compile for a GPU or TPU that is not there."""

import argparse
import ctypes
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax._src import cloud_tpu_init
from jax.experimental.topologies import get_topology_desc

DEVICELESS_CUDNN = "--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
GPU_SPEC = Path("../shared/corpus/gpu-specs/h100_sxm.txtpb")


def absent_devices(target: str, gpu_spec: Path, gpus: int = 4) -> Sequence[Any]:
    if target == "gpu":
        os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
        spec, topology = gpu_spec.read_text(), f"1x1x{gpus}"
        return get_topology_desc(platform="cuda", target_config=spec, topology=topology).devices
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
        TPU_WORKER_HOSTNAMES="localhost",
    )
    # Only then does JAX write Pallas kernels in a version that the installed libtpu reads.
    cloud_tpu_init.running_in_cloud_tpu_vm = True
    return get_topology_desc("v5e:2x2", "tpu").devices


def deviceless_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gpu-spec", type=Path, default=GPU_SPEC, help="XLA's H100 description")
    parser.add_argument("--dump", type=Path, help="a folder for the optimized HLO")
    return parser


def check_offline(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Stop with a message unless a compile with no device can go ahead."""
    if options.target == "gpu" and not options.gpu_spec.is_file():
        parser.error(
            f"there is no H100 description at {options.gpu_spec}; pass XLA's h100_sxm.txtpb as "
            "--gpu-spec, or to make as GPU_SPEC."
        )
    if any(name != "lo" for _, name in socket.if_nameindex()):
        parser.error(
            "this process has a network, where libtpu would call a cloud metadata server; "
            "run it under `unshare -n`, as `make check-accelerators` does."
        )
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)


def allow_cudnn_attention(parser: argparse.ArgumentParser) -> None:
    """With no device, cuDNN still needs a flag and the driver's library."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        parser.error(
            "cuDNN needs libcuda.so.1; install conda-forge's cuda-compat, and pass its folder "
            "cuda-compat in LD_LIBRARY_PATH, or to make as CUDA_DRIVER."
        )
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {DEVICELESS_CUDNN}"
