"""The host's C compiler, which both compilers' kernels need once, when they are built."""

import os
import shutil


def c_compiler() -> str | None:
    """The one that Triton takes."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
