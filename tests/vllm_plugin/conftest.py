"""Whole vLLM engines on a CPU, with hal's reference as their attention. `scripts/test-vllm` runs these tests."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch

from tests import interpreting

HOST = str(Path(__file__).with_name("host"))
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",  # vLLM prepares its inputs with Triton kernels
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ON_A_CPU = {
    "dtype": "float32",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "gpu_memory_utilization": 0.05,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}

# The variables would disturb the other tests, so these run only in the environment that the script makes.
if os.environ.get("HAL_TEST_VLLM") and importlib.util.find_spec("vllm"):
    os.environ.update(VARIABLES, PYTHONPATH=os.pathsep.join(filter(None, [HOST, os.environ.get("PYTHONPATH")])))
    sys.path.append(HOST)
    interpreting.speed_up()
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def forked_workers(monkeypatch):
    """Forking saves importing vLLM in each worker. They sleep between steps, where vLLM's would spin for a second."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

    monkeypatch.setattr(SpinCondition, "__init__", functools.partialmethod(SpinCondition.__init__, busy_loop_s=0))
    monkeypatch.setattr(
        "vllm.v1.executor.multiproc_executor.get_mp_context", lambda: multiprocessing.get_context("fork")
    )


@pytest.fixture
def two_ranks(monkeypatch, forked_workers):
    """Settings for decode context parallelism."""
    from vllm.v1.attention.ops.dcp import CorrectAttnCPOutKernel

    # vLLM counts these, and an interpreted kernel lacks the list.
    monkeypatch.setattr(CorrectAttnCPOutKernel.kernel, "constexprs", [11, 12, 13], raising=False)
    return {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}


@pytest.fixture
def batch_invariant(monkeypatch):
    """Ask for batch invariance, but keep torch's operators: vLLM's replacements need a GPU."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)


@pytest.fixture
def exact_casts(monkeypatch):
    """Have Triton's interpreter round fp32 to the nearest FP8 or bf16 number, as a GPU does."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    narrow = {"fp8e4nv": (torch.float8_e4m3fn, torch.uint8), "bf16": (torch.bfloat16, torch.uint16)}

    def exact(values, source, target, mode):
        if source.name != "fp32" or target.name not in narrow:
            return convert(values, source, target, mode)
        dtype, bits = narrow[target.name]
        limit = torch.finfo(dtype).max
        return torch.tensor(values).clamp(-limit, limit).to(dtype).view(bits).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", exact)


def zero_pages(zeroer, pages):
    """Clear newly allocated pages as vLLM's kernel does, which takes the interpreter longer than the model's step."""
    if zeroer._meta is not None:
        for address, stride, size in zip(*(part.tolist() for part in zeroer._meta[:3]), strict=True):
            for page in pages:
                ctypes.memset(address + 4 * stride * page, 0, 4 * size)  # vLLM counts in int32


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Start an engine for a model of transformers, or for a name. Steps of 32 tokens cut the prompts into chunks."""
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    # vLLM inspects each new architecture in another process, which takes ten seconds to import it.
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function())
    monkeypatch.setattr("hal_vllm.mla.MAX_ABSORBED_QUERIES", 8)  # so that steps of 32 tokens take both of MLA's paths
    monkeypatch.setattr("vllm.v1.worker.utils.KVBlockZeroer.zero_block_ids", zero_pages)
    collect = gc.collect
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # vLLM's many collections are half of a small engine's time

    @contextlib.contextmanager
    def engine(model, backend, **settings):
        if not isinstance(model, str):
            model.save_pretrained(tmp_path)
            model, settings = str(tmp_path), {"skip_tokenizer_init": True, **settings}
        defaults = {"max_model_len": 256, "kv_cache_memory_bytes": 2**23, **ON_A_CPU}
        llm = None
        collect()  # an earlier engine that was collected later would take this one's process groups with it
        try:
            llm = LLM(model, attention_backend=backend, **defaults | settings)
            yield llm
        finally:
            if llm is not None:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()

    return engine
