"""`cooperative` and `persistent` without a GPU: they compile, plan and are chosen. The suite checks their answers."""

import itertools
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hal
from hal_cuda import platform
from hal_cuda.topk.cute import config
from hal_cuda.topk.cute.launch import config_for

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
H100 = platform.GPUS["sm90"]

needs_dsl = pytest.mark.skipif(bool(list(platform.needs_dsl())), reason="the CuTe DSL is not installed")


def reachable(arch):
    plans = [
        config.plan_topk(torch.float32, cluster_size, 100_000, 8, H100.shared_bytes)
        for cluster_size in ([1, 4] if arch >= 90 else [1])
    ]
    calls = itertools.product(DTYPES, [False, True], [1, 4096], plans)
    return list(dict.fromkeys(config_for(H100._replace(arch=arch), *call) for call in calls))


def name(topk_config):
    flags = [flag for flag in ("clustered", "two_ctas_per_sm", "strided") if getattr(topk_config, flag)]
    return "-".join([f"sm{topk_config.arch}", str(topk_config.dtype).removeprefix("torch."), *flags])


@needs_dsl
@pytest.mark.filterwarnings("error:.*deprecated::hal_cuda")
@pytest.mark.parametrize("topk_config", [reachable(80)[5], *reachable(90)[::3], reachable(100)[0]], ids=name)
def test_compiles(topk_config, tmp_path):
    from hal_cuda.topk.cute.kernel import compile_topk

    target = tmp_path / "kernel.o"
    compile_topk(topk_config).export_to_c(object_file_path=str(target), function_name="topk")
    assert f"-arch sm_{topk_config.arch}".encode() in target.read_bytes()


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    dtype=st.sampled_from(DTYPES),
    max_len=st.integers(0, 2**31 - 1),
    k=st.integers(1, 5000) | st.integers(1, 2**31 - 1),
    shared_bytes=st.sampled_from([99 << 10, 163 << 10, 227 << 10]),
)
def test_every_plan_keeps_what_the_kernel_relies_on(dtype, max_len, k, shared_bytes):
    plan = config.plan_topk(dtype, 1, max_len, k, shared_bytes)
    assert plan.shared_bytes <= shared_bytes
    assert plan.capacity >= config.MIN_CAPACITY
    assert plan.capacity % config.FILTERED_TILE == 0
    assert k <= plan.max_unsampled < 2**31
    if k <= 4096:
        assert plan.max_unsampled == config.MAX_UNSAMPLED


@pytest.mark.parametrize(("multiprocessors", "cluster_size"), [(132, 16), (114, 8), (78, 8), (16, 8)])
def test_only_a_full_gpu_gets_the_largest_clusters(multiprocessors, cluster_size):
    assert config.topk_cluster_size(1, 1 << 20, multiprocessors) == cluster_size


@pytest.fixture
def explain(monkeypatch, pretend_gpu):
    monkeypatch.setattr(platform, "needs_dsl", tuple)
    backend = pretend_gpu(90).get_backend("cuda")
    return lambda rows, columns, **options: backend.explain("topk", torch.empty(1).expand(rows, columns), 8, **options)


@pytest.mark.parametrize(
    ("rows", "columns", "options", "kernel"),
    [
        (1, 100_000, {}, "cooperative"),
        (20, 30_000, {}, "cooperative"),
        (60, 100_000, {}, "cooperative"),
        (60, 30_000, {}, "persistent"),
        (100, 100_000, {}, "persistent"),
        (1, 5000, {}, "persistent"),
        (1, 100_000, {"max_len": 5000}, "persistent"),
        (1000, 5000, {"kernel": "cooperative"}, "cooperative"),
    ],
)
def test_few_long_rows_get_a_cluster(explain, rows, columns, options, kernel):
    assert explain(rows, columns, **options).kernel == kernel


def test_triton_takes_over_without_the_dsl(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(platform, "interpreting", lambda: True)
    monkeypatch.setitem(sys.modules, "cutlass", None)
    explanation = hal.Registry().get_backend("cuda").explain("topk", torch.empty(1, 100_000), 8)
    assert explanation.kernel == "per_row"
    assert "needs cutlass" in explanation.reasons["persistent"][0]
