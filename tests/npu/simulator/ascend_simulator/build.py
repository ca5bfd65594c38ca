"""Builds the stand-in for CANN's libraries: `python build.py FOLDER`. It needs gcc, and imports no torch."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

LIBRARY = "libsimulated_cann.so"
NAMES_IN_CANN = ["hccl", "ascendcl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel", "opapi", "nnopbase"]


def wanted_symbols():
    """All that torch-npu's libraries link to or look up."""
    libraries = (Path(importlib.util.find_spec("torch_npu").origin).parent / "lib").glob("*.so")
    pattern = re.compile(rb"\0((?:acl[a-zA-Z]|rt[A-Z]|Msprof)\w+)(?=\0)")
    names = {name.decode() for library in libraries for name in pattern.findall(library.read_bytes())}
    return names | {f"{name}GetWorkspaceSize" for name in names if name.startswith("aclnn")}


def definition(name):
    if re.fullmatch(r"aclnn\w+(?<!WorkspaceSize)|aclopCompileAndExecute\w*|aclrtMem(cpy|set)\w*", name):
        return f"LAUNCHES({name})"
    return f"CREATES({name})" if re.match("acl(op)?Create", name) else f"SUCCEEDS({name})"


def build(folder):
    source = Path(__file__).with_name("runtime.c").read_text()
    rest = sorted(wanted_symbols() - set(re.findall(r"\w+", source)))
    source = "\n".join([source, *map(definition, rest)])
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / LIBRARY], input=source, text=True, check=True)
    for name in NAMES_IN_CANN:
        (folder / f"lib{name}.so").unlink(missing_ok=True)
        (folder / f"lib{name}.so").symlink_to(LIBRARY)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
