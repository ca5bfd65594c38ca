"""The `warmup` hook. Kernels compile only in `bind`, so binding one to a call shows what the call needs."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions
from typing import Any

import torch

import hal
from hal_cuda import platform
from hal_cuda.compile import disk_cache, tasks
from hal_cuda.compile.disk_cache import DiskCache
from hal_cuda.compile.tasks import CompileTask, RequiredKernel

REQUIRED_KERNELS_FILE = "needs.pickle"


@hal.hookimpl
def warmup(call: hal.WarmupCall) -> list[hal.Prepared]:
    """Compile and load every kernel that the model can reach. This launches nothing and allocates no GPU tensor."""
    device, disk = call.device, disk_cache.at(call.cache_dir)
    if device is None:  # a warmup without a device exists to fill the folder, so a temporary fallback is of no use
        disk = disk._replace(fallback=None)
    elif device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    gpu = _gpu_by_name(str(call.arch)) if device is None else platform.gpu(device)
    with platform.targeting(gpu):
        required = [(task, load_on and device) for task, load_on in _reachable(call, gpu, disk)]
    absent = [task for task, load_on in required if device is None or not tasks.is_loaded(task, load_on)]
    seconds = dict(_build_missing(absent, disk, gpu.arch, call))
    if device is not None:
        for task, load_on in required:
            tasks.get_or_compile(task, load_on, disk)
    return [hal.Prepared(task.name, task.details, task in seconds, seconds.get(task, 0.0)) for task, _ in required]


def required_kernels(kernel: hal.Kernel, record: Any) -> list[RequiredKernel]:
    """Return the kernels that running the call `record` would compile."""
    with tasks.collecting() as required:
        kernel.bind(record)
    return required


def _reachable(call: hal.WarmupCall, gpu: platform.Gpu, disk: DiskCache) -> list[RequiredKernel]:
    """Return every kernel that the model can reach. The list is cached, as the search is slower than loading them."""
    if platform.interpreting() or not (fingerprint := call.fingerprint()):
        return call.reachable(required_kernels)
    entry = "-".join(map(str, [fingerprint, *gpu, *(found.version for found in distributions(name="triton"))]))
    if stored := disk.find(entry, REQUIRED_KERNELS_FILE):
        required: list[RequiredKernel] = pickle.loads(stored.read_bytes())
        return required
    required = call.reachable(required_kernels)
    if not disk.write_error():
        disk.add(entry, REQUIRED_KERNELS_FILE, tasks.pickled(required))
    return required


def _gpu_by_name(arch: str) -> platform.Gpu:
    if (gpu := platform.GPUS.get(arch.lower().replace("_", "").removesuffix("a"))) is None:
        raise hal.InvalidInput(f"arch must be one of {', '.join(platform.GPUS)}, got {arch!r}")
    if platform.interpreting():
        raise hal.BackendUnavailable(f"Triton cannot compile for {arch} while it interprets: unset TRITON_INTERPRET")
    if torch.version.hip:
        raise hal.BackendUnavailable(f"compiling for {arch} needs a CUDA or CPU build of torch, got a ROCm build")
    if reasons := [*platform.needs_packages("cuda", "triton"), *platform.needs_ptxas(gpu.arch)]:
        raise hal.BackendUnavailable(f"compiling for {arch} {reasons[0]}")
    return gpu


def _build_missing(
    wanted: Sequence[CompileTask], disk: DiskCache, arch: int, call: hal.WarmupCall
) -> Iterator[tuple[CompileTask, float]]:
    """Build the tasks that are not on disk. Of several ranks that start at once, one builds and the others wait."""
    from hal_cuda.compile import pool

    if not (missing := [task for task in wanted if not task.is_stored(disk)]):
        return
    if write_error := disk.write_error():
        disk.report_write_error(write_error)
    call.progress(0, len(missing))
    with disk.lock(f"{call.spec} on {arch}"):
        remaining = [task for task in missing if not task.is_stored(disk)]
        call.progress(done := len(missing) - len(remaining), len(missing))
        with contextlib.closing(pool.build(remaining, disk, call.jobs, arch)) as results:
            for count, built in enumerate(results, done + 1):
                call.progress(count, len(missing))
                yield built
    # Logging is off in the workers, so warn here if they had to use the fallback folder.
    if (
        disk.fallback
        and disk.fallback.exists()
        and not all(task.is_stored(disk._replace(fallback=None)) for task in remaining)
    ):
        disk.report_write_error(f"{disk.folder} did not take every kernel")
