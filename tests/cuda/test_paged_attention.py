"""The Triton attention kernels without a GPU: they compile, fit, and compile no more often than they must."""

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_cuda import platform
from hal_cuda.attention.triton import operations
from hal_cuda.common.arguments import divisor
from tests.cuda.compiling import keys_of

pytest.importorskip("triton")

FP8 = torch.float8_e4m3fn
DEFAULTS = dict.fromkeys(["scale", "window", "softcap", "alibi_slopes", "sinks", "out"])


@pytest.fixture
def kernels():
    """What a call would compile."""

    def keys(arch, op, each, *, sequences=3, sizes=(128, 128), dtype=torch.bfloat16, cache=None, page=16, **options):
        with torch.device("meta"):
            q = torch.empty(sequences * each, 8, sizes[0] + 1, dtype=dtype)[..., 1:]
            k, v = (torch.empty(4, page, 2, size, dtype=cache or dtype) for size in sizes)
            table, shard = torch.empty(sequences, 4, dtype=torch.int32), options.pop("shard", None)
            if options.pop("masked", False):
                options["key_ranges"] = torch.empty(len(q), 2, dtype=torch.int32)
        call = OPERATIONS[op].prepare(
            q=q if options.pop("misaligned", False) else q.new_empty(q.shape),
            cache=hal.KVCache(k, v, *[0.5, 0.5] * (cache is not None)),
            batch=hal.Batch.from_lengths(table, [3] * sequences, [each] * sequences, shard=shard),
            **DEFAULTS | {"batch_invariant": False, "return_lse": False, "workspace_bytes": 1 << 29} | options,
        )
        return set(keys_of(getattr(operations, op), call, arch))

    return keys


CALLS = {
    "masked": {"masked": True},
    "256": {"sizes": (256, 256), "dtype": torch.float16, "softcap": 30.0, "shard": hal.Shard(1, 4)},
    "512": {"sizes": (512, 512)},
    "fp8": {"sizes": (192, 128), "cache": FP8},
    "int8": {"cache": torch.int8},
    "fp32": {"sizes": (256, 80), "dtype": torch.float32},
    "misaligned": {"sizes": (16, 16), "misaligned": True},
}


# sm86 has the least shared memory and no FP8, and sm90 and sm100 have tiles and matrix units of their own.
TARGETS = {80: ["misaligned"], 86: ["256", "512", "fp8", "fp32"], 90: ["int8", "masked"], 100: ["512"]}


@pytest.mark.parametrize(("arch", "call"), [(arch, call) for arch, calls in TARGETS.items() for call in calls])
def test_compiles_and_fits(kernels, assert_fits, arch, call):
    prefill, decode = (kernels(arch, op, each, **CALLS[call]) for op, each in [("chunked_prefill", 100), ("decode", 8)])
    assert_fits(with_tiles(prefill | decode), arch)


@pytest.mark.parametrize("arch", [gpu.arch for gpu in platform.GPUS.values()])
def test_the_largest_tile_fits_each_architecture(kernels, assert_fits, arch):
    assert_fits(with_tiles(kernels(arch, "chunked_prefill", 100, batch_invariant=True)), arch)


def test_the_kernels_around_the_main_ones_compile(kernels, assert_fits):
    keys = kernels(80, "chunked_prefill", 100, **CALLS["masked"])
    assert_fits(keys - with_tiles(keys), 80)


def with_tiles(keys):
    return {key for key in keys if key.function.fn.__name__ in ("q_tiled", "attend_work_tile", "split_kv")}


def test_sizes_and_most_options_compile_nothing_new(kernels):
    usual = kernels(90, "chunked_prefill", 100)
    options = {
        "window": 7,
        "sinks": torch.zeros(8, device="meta"),
        "return_lse": True,
        "scale": 0.3,
    }
    for sequences, page in [(1, 1), (16, 48), (17, 16)]:
        assert kernels(90, "chunked_prefill", 16, sequences=sequences, page=page, causal=False, **options) == usual
        assert kernels(90, "decode", 1, sequences=sequences, page=page, **options) <= usual


@pytest.mark.parametrize("value", [1, 2, 3, 7, 16, 48, 544, 2**31 - 1])
def test_division_by_multiplying_is_exact(value):
    _, magic, bits = divisor(value)
    assert magic < 2**32
    last = (2**31 - 1) // value * value
    for n in {0, value - 1, value, last - 1, last, 2**31 - 1}:
        assert n * magic >> 31 + bits == n // value


def test_a_batch_invariant_decode_has_the_same_tiles_whatever_its_neighbours(kernels):
    alone, beside_longer = (kernels(90, "decode", each, batch_invariant=True) for each in (1, 8))
    assert alone == beside_longer
