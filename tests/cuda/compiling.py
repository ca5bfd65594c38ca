"""What a CUDA kernel would compile, found without a GPU."""

import subprocess

from hal_cuda import platform
from hal_cuda.warmup import required_kernels


def keys_of(function, call, arch=90):
    """Return the key of each kernel that a plugin's `function` needs for that record, in the order of loading."""
    with platform.targeting(platform.GPUS[f"sm{arch}"]):
        return [task.key for task, _ in required_kernels(function.hal_kernel, call)]


def disassembled(task, folder):
    """Compile a `CuteTask`, and return its SASS."""
    from triton import knobs

    task.compiler(task.key).export_to_c(object_file_path=str(folder / "kernel.o"), function_name="kernel")
    data = (folder / "kernel.o").read_bytes()
    (folder / "kernel.cubin").write_bytes(data[data.index(b"\x7fELF", 4) :])
    command = [knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
