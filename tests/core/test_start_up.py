"""What importing hal must not do. Each test needs an interpreter in which nothing has happened yet."""

START = """
import os, sys
import torch
before = set(sys.modules)
import hal
assert "reference" in [info.name for info in hal.list_backends()]
assert not hal.default_registry().failures
assert not torch.cuda.is_initialized()
if os.fork() == 0:
    if torch.cuda.device_count():
        torch.zeros(1, device="cuda")
    os._exit(0)
assert os.wait()[1] == 0, "a forked child could not start CUDA"
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
CALL = "import hal, torch; print(hal.get_backend('reference').topk(torch.eye(2), 1).tolist())"


def test_listing_backends_imports_no_compiler_and_starts_no_context(fresh_python):
    imported = set(fresh_python("-c", START).split())
    assert "hal_cuda" in imported
    assert not imported & {"triton", "cutlass", "quack", "tvm_ffi", "flashinfer", "deep_select", "vllm"}
    assert not imported & {"hal_conformance", "pytest", "hypothesis", "rich"}


def test_a_home_that_cannot_be_written_does_no_harm(fresh_python, tmp_path):
    (tmp_path / "file").touch()
    home = str(tmp_path / "file" / "home")  # unlike a mode, this stops root too
    assert fresh_python("-c", CALL, HOME=home, XDG_CACHE_HOME=home).strip() == "[[0], [1]]"
