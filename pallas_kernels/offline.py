"""Compile for a GPU on a machine with none, and read what each kernel takes of the card.

Needs JAX's CUDA plugin, ptxas and JAX_PLATFORMS=cpu. Use one process for each architecture: XLA remembers kernels by
their source alone, and would report success for a second architecture without compiling.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from pallas_kernels.attention import ignoring_triton_deprecation


class Card(NamedTuple):
    """A GPU to compile for."""

    name: str
    capability: tuple[int, int]
    shared_bytes: int  # the most that one program can have
    memory_bytes: int = 80 * 2**30


CARDS = {
    "sm_80": Card("NVIDIA A100-SXM4-80GB", (8, 0), 163 * 1024),
    "sm_89": Card("NVIDIA GeForce RTX 4090", (8, 9), 99 * 1024, 24 * 2**30),
    "sm_90": Card("NVIDIA H100 80GB HBM3", (9, 0), 227 * 1024, 81559 * 2**20),
    "sm_100": Card("NVIDIA B200", (10, 0), 227 * 1024, 180 * 10**9),
    "sm_120": Card("NVIDIA RTX PRO 6000", (12, 0), 99 * 1024, 96 * 10**9),
}
KERNEL_NAMES = ("paged_attention", "attention_received", "grouped_product", "quantized_product")


class Resources(NamedTuple):
    """What one kernel takes of the card. The lists have the distinct figures of its variants in a program."""

    kernel: str
    registers: list[int]
    shared_bytes: list[int]
    spilled_bytes: int
    serialized: bool  # ptxas could not keep wgmma asynchronous


@dataclass(frozen=True)
class Compiled:
    """What the compilers report about one program."""

    kernels: list[Resources]
    hlo: str
    launches: str  # XLA's thunks, one a line, indented under the command buffer that replays them
    memory: Any  # JAX's memory analysis


def compile_for(
    card: Card, jitted: Any, *arguments: Any, options: dict[str, Any] | None = None, every_kernel: bool = False
) -> Compiled:
    """Compile a jitted function for a card that need not be present.

    `arguments` may be shapes. Those that are sharded over `fake_devices` stay so, and the others are replicated.
    The result lists the kernels of `KERNEL_NAMES`, and with `every_kernel` also any other that spills, such as XLA's.
    """
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(arguments) if _is_sharded(leaf)]
    mesh = meshes[0] if meshes else jax.sharding.Mesh(fake_devices(card, 1), ("card",))
    replicated = jax.NamedSharding(mesh, jax.P())

    def on_mesh(leaf: Any) -> Any:
        return leaf if _is_sharded(leaf) else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=replicated)

    with (
        tempfile.TemporaryDirectory() as dump_to,
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        ignoring_triton_deprecation(),
    ):
        dumps = Path(dump_to)
        os.environ.update(MOSAIC_GPU_DUMP_TO=dump_to, MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_RESOURCES="1")
        dump_options = {"xla_dump_to": dump_to, "xla_dump_emitter_re": "ptx"}
        compiled = jitted.lower(*jax.tree.map(on_mesh, arguments)).compile(dump_options | (options or {}))
        launches = "".join(path.read_text() for path in dumps.glob("*thunk_sequence_after_thunk_passes.txt"))
        resources = [_read_resources(kernel, dumps, launches) for kernel in KERNEL_NAMES]
        if every_kernel:
            resources += _other_spills(dumps)
        return Compiled(list(filter(None, resources)), compiled.as_text(), launches, compiled.memory_analysis())


def _is_sharded(shape: Any) -> bool:
    return isinstance(getattr(shape, "sharding", None), jax.NamedSharding)


def _read_resources(kernel: str, dumps: Path, launches: str) -> Resources | None:
    """Run ptxas on a kernel's dumped PTX, and read its report. Returns None if the program lacks the kernel."""
    report = "".join(_run_ptxas(path) for path in dumps.glob("*.ptx") if _has_kernel(path, kernel))
    if not report:
        return None
    # Mosaic states its shared memory in files of its own, which cannot be matched to their PTX on every version.
    mosaic_report = "".join(path.read_text() for path in dumps.glob(f"{kernel}*.resources.txt"))
    shared_bytes = _distinct_numbers(r"smem_scratch_bytes=(\d+)", mosaic_report)
    shared_bytes += _distinct_numbers(rf"{kernel}.*(?:shared_memory: |shmem_bytes=)(\d+)", launches)
    registers = _distinct_numbers(r"Used (\d+) registers", report)
    spilled_bytes = max(_distinct_numbers(r"(\d+) bytes spill stores", report))
    return Resources(kernel, registers, shared_bytes, spilled_bytes, serialized="Performance Loss" in report)


def _other_spills(dumps: Path) -> list[Resources]:
    """Return the kernels outside `KERNEL_NAMES` that spill."""
    spills = []
    for path in dumps.glob("*.ptx"):
        if _has_kernel(path, "") and not any(_has_kernel(path, kernel) for kernel in KERNEL_NAMES):
            pattern = r"(?s)properties for (\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
            for kernel, spilled_bytes, registers in re.findall(pattern, _run_ptxas(path)):
                if int(spilled_bytes):
                    spills.append(Resources(kernel, [int(registers)], [], int(spilled_bytes), serialized=False))
    return spills


def _has_kernel(ptx_file: Path, kernel: str) -> bool:
    return re.search(rf"\.entry \w*{kernel}", ptx_file.read_text()) is not None


def _run_ptxas(ptx_file: Path) -> str:
    """Return what ptxas says of each kernel in the file."""
    ptxas = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas"), None) or shutil.which("ptxas")
    target = re.findall(r"\.target (\w+)", ptx_file.read_text())[0]
    command = [str(ptxas), "-v", "--gpu-name", target, str(ptx_file), "-o", os.devnull]
    return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def _distinct_numbers(pattern: str, text: str) -> list[int]:
    return sorted(set(map(int, re.findall(pattern, text))))


def fake_devices(card: Card, count: int) -> Any:
    """Return `count` JAX devices that describe the card, and can be compiled for but not run on.

    Only the capability and the shared memory matter to our kernels. The rest is an H100's, for XLA's cost model.
    Without a driver version, XLA would keep cuBLAS out of its command buffers.
    """
    limits = {
        "threads_per_warp": 32, "threads_per_block_limit": 1024, "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16, "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024, "shared_memory_per_block_optin": card.shared_bytes,
        "shared_memory_per_core": card.shared_bytes + 1024,
        "block_dim_limit_x": 2**31 - 1, "block_dim_limit_y": 2**16 - 1, "block_dim_limit_z": 2**16 - 1,
        "driver_version": "\"13.0.0\"", "runtime_version": "\"13.0.0\"",
        "core_count": 132, "fpus_per_core": 128, "clock_rate_ghz": 1.98,
        "device_memory_size": 80 * 2**30, "memory_bandwidth": 3352 * 10**9, "l2_cache_size": 50 * 2**20,
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*card.capability),
    }  # fmt: skip
    description = (
        f"gpu_device_info {{ {' '.join(f'{name}: {value}' for name, value in limits.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{card.name}" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 19 }"
    )
    return topologies.get_topology_desc("offline", "cuda", target_config=description, topology=f"1x1x{count}").devices
