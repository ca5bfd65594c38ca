"""The Hopper kernels without a GPU: when they are chosen, and that they fit and compile."""

import itertools
import re

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal_cuda import platform
from hal_cuda.attention.cute.params import MAX_QUEUELESS_SEQUENCES
from hal_cuda.attention.params import Traits
from hal_cuda.attention.sm90 import operations
from hal_cuda.attention.sm90.configs import QUAD_ROWS, SMALL_BYTES, Sm90Config
from hal_cuda.common.arguments import Int32, int32, int64, types_of
from hal_cuda.compile.binding import BoundKernel
from hal_cuda.compile.cute_cache import CuteTask
from hal_cuda.warmup import required_kernels
from tests.cuda.compiling import disassembled
from tests.cuda.test_deepseek_v4 import attention

pytest.importorskip("triton")
pytest.importorskip("cutlass")

USUAL = {"scale": 0.1, "batch_invariant": False, "return_lse": False, "out": None, "workspace_bytes": 1 << 29}


def make_call(op, *, tokens=2, heads=16, size=128, page=64, dtype=torch.bfloat16, fp8=False, shard=None, **options):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    batch = hal.Batch(empty(2, 8, dtype=torch.int32), empty(2, dtype=torch.int32), shard=shard)
    if op == "compressed_attention":
        return attention(fp8, heads)
    if options.pop("fp8_q", False):
        latents, q = (empty(*shape, 576, dtype=torch.float8_e4m3fn) for shape in [(4, page), (tokens, heads)])
        options |= {"cache": hal.MLACache.from_packed(latents, 0.5), "q_latent": q[..., :512], "q_rope": q[..., 512:]}
    if op in ("decode", "chunked_prefill"):
        keys = empty(4, page, 8, size, dtype=torch.float8_e4m3fn if fp8 else dtype)
        own = {"q": empty(tokens, heads, size), "cache": hal.KVCache(keys, keys, *[0.5] * 2 * fp8)}
        own |= dict.fromkeys(["window", "softcap", "alibi_slopes", "sinks"])
    else:
        own = {
            "cache": hal.MLACache.from_packed(empty(4, page, 656, dtype=torch.uint8) if fp8 else empty(4, page, 576))
        }
    if op == "mla_prefill":
        own |= {"q": empty(tokens, heads, 192), "kv_b_proj": empty(heads * 256, 512)}
    elif "mla" in op:
        own |= {"q_latent": empty(tokens, heads, 512), "q_rope": empty(tokens, heads, 64)}
    own |= {"positions": empty(tokens, 100, dtype=torch.int32)} if op == "sparse_mla" else {}
    return OPERATIONS[op].prepare(batch=batch, **own | USUAL | options)


def kernel_of(op):
    return getattr(operations, f"hopper_{op}").hal_kernel


def units_of(op, **call):
    with platform.targeting(platform.GPUS["sm90"]):
        return [unit for unit, _ in required_kernels(kernel_of(op), make_call(op, **call))]


@pytest.mark.parametrize(
    ("arch", "call", "reason"),
    [
        ("sm90", {"softcap": 30.0, "window": 128, "page": 1, "size": 96, "dtype": torch.float16}, None),
        ("sm89", {}, "needs sm90 or later, got sm89"),
        ("sm100", {}, "needs sm90, got sm100"),
        ("sm90", {"dtype": torch.float32}, "needs bf16 or fp16 queries, got torch.float32"),
        ("sm90", {"size": 100}, "multiples of 16 bytes"),
        ("sm90", {"size": 264}, "needs head sizes of at most 256, got 264"),
        ("sm90", {"scale": -1.0}, "needs a scale above 0, got -1.0"),
        ("sm90", {"softcap": 3e38}, "needs a softcap of at most"),
    ],
)
def test_declines_with_the_reason(arch, call, reason):
    with platform.targeting(platform.GPUS[arch]):
        record = make_call("decode", **call)
        reasons = [*platform.needs_hopper(record.device), *kernel_of("decode").refusals(record)]
    assert any(reason in text for text in reasons) if reason else not reasons


def test_declines_exponent_bytes_that_are_not_side_by_side():
    call = attention(fp8=True, heads=64)
    apart = torch.empty(9, 64, 16, dtype=torch.uint8, device="meta")[..., ::2]
    cache = hal.MLACache(call.cache.latent, call.cache.rope, apart)
    with platform.targeting(platform.GPUS["sm90"]):
        refusals = kernel_of("compressed_attention").refusals
        assert not [*refusals(call)]
        assert ["side by side" in reason for reason in refusals(call._replace(compressed=cache))] == [True]


def test_every_size_that_is_taken_fits_shared_memory():
    heads = itertools.product(range(64, 257, 64), (0, 64, 128), range(64, 257, 64), (64, 128), [False])
    heads = [*heads, (64, 0, 64, 192, False)]
    latents = [(size, 64, size, rows, True) for size in range(128, 513, 64) for rows in (16, 32, 64)]
    narrow = itertools.product(range(64, 257, 64), [0], range(64, 257, 64), (16, 32, 64, 128), [False])
    in_fp8 = [(*shape, True) for shape in (*narrow, *latents)]
    for key_size, rope_size, value_size, rows, latent, fp8 in [*((*s, False) for s in (*heads, *latents)), *in_fp8]:
        keys = "expanded" if rope_size and not latent else "cached"
        traits = Traits(
            keys=keys,
            key_size=key_size,
            rope_size=rope_size,
            value_size=value_size,
            aligned=True,
            biased=False,
            fp8=fp8,
        )
        config = Sm90Config(
            traits=traits,
            dtype=torch.bfloat16,
            tile_m=rows,
            latent=latent,
            persistent=False,
            sharded=False,
            scaled=fp8,
        )
        memory = config.memory
        assert memory.keys.stages >= 2
        assert config.tile_n % 64 == 0 or not config.transposed
        assert config.tile_n % QUAD_ROWS == 0 or not config.widens
        assert memory.staging - SMALL_BYTES < memory.scheduler.sequences <= memory.staging - 4 * MAX_QUEUELESS_SEQUENCES
        assert all(pipe.offset % 1024 == 0 for pipe in memory[:3] if pipe.stages), "a swizzle repeats every 1024 bytes"
        assert config.tile_n == 64 if latent else keys == "cached" or 128 % config.tile_n == 0


@pytest.mark.parametrize("op", ["decode", "mla_decode", "sparse_mla", "mla_prefill"])
def test_sizes_and_most_options_compile_nothing_new(op):
    assert units_of(op, tokens=4, heads=8, page=1, return_lse=True, scale=0.3) == units_of(op)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_prefill_of_only_decodes_runs_the_kernels_of_decode(fp8):
    call = make_call("chunked_prefill", fp8=fp8)
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    call = call._replace(batch=hal.Batch(call.batch.page_table, call.batch.kv_lens, starts, max_q_len=1))
    with platform.targeting(platform.GPUS["sm90"]):
        units = [unit for unit, _ in required_kernels(kernel_of("chunked_prefill"), call)]
    assert units == units_of("decode", fp8=fp8)


RANGES = torch.empty(4096, 2, dtype=torch.int32, device="meta")
TREE = torch.empty(2, 1, dtype=torch.bool, device="meta")


def test_kernels_with_different_arguments_have_different_entries_on_disk():
    options = [{}, {"softcap": 3.0}, {"fp8": True}, {"shard": hal.Shard(1, 2)}, {"key_ranges": RANGES[:2]}]
    units = [unit for call in options for unit in units_of("decode", **call)]
    units += [
        unit
        for call in ({}, {"fp8": True}, {"fp8_q": True}, {"tree_mask": TREE})
        for unit in units_of("mla_decode", **call)
    ]
    assert len({unit.details for unit in units}) == len({unit.key for unit in units}) == 9


# One of each kind of consumer, which between them have every way to load a key.
COMPILED = {
    "prefill": ("chunked_prefill", {"tokens": 4096, "softcap": 30.0, "shard": hal.Shard(1, 2), "key_ranges": RANGES}),
    "three-consumers": ("chunked_prefill", {"tokens": 4096, "size": 64, "softcap": 30.0, "key_ranges": RANGES}),
    "short-steps": ("chunked_prefill", {"tokens": 4096, "size": 64}),
    "decode": ("decode", {"size": 256, "dtype": torch.float16}),
    "expanded": ("mla_prefill", {}),
    "latents": ("mla_decode", {"heads": 128}),
    "fp8": ("decode", {"fp8": True, "heads": 512, "softcap": 30.0, "tree_mask": TREE}),
    "fp8-queries": ("mla_decode", {"heads": 128, "fp8_q": True}),
    "transposed": ("sparse_mla", {"fp8": True}),
    "compressed": ("compressed_attention", {"heads": 64, "fp8": True}),
}
HELPERS = ("build_work_queue", "combine_tiles")


@pytest.mark.parametrize("name", COMPILED)
def test_compiles_to_wgmmas_that_overlap(name, tmp_path, monkeypatch):
    """ptxas makes each WGMMA of a GEMM wait for the one before if it loses track of their registers."""
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    op, call = COMPILED[name]
    units = units_of(op, **call)
    kernels = [unit for unit in units if isinstance(unit, CuteTask)]
    (unit,) = (unit for unit in kernels if name != "compressed" or not unit.key.config.transposed)
    assert all(other.key.compile(GPUTarget("cuda", 90, 32)) for other in units if other.name in HELPERS)

    code = disassembled(unit, tmp_path)
    assert len(re.findall("[HQ]GMMA", code)) >= 4 * len(re.findall("WARPGROUP.DEPBAR", code)) > 0
    # The producer comes first. With two caches or two schedulers it has twice the uniform values, none of a WGMMA.
    is_doubled = unit.key.config.traits.keys == "compressed" or name == "short-steps"
    checked = code.partition("USETMAXREG.TRY_ALLOC")[2] if is_doubled else code
    assert "GMMA" in checked
    assert checked.count("R2UR") < 70, "the WGMMA descriptors should stay in uniform registers"
    assert ("UTMALDG" in code) == unit.key.config.can_use_tma


def test_the_host_function_reads_each_argument_from_a_bound_kernels_table():
    from cutlass import AddressSpace, Float64, Int64, cute

    from hal_cuda.compile.cute_entry import read_arguments

    arguments = Int32(-7), (int64("wide"), 0.5), int32("narrow"), -(2**40)
    got = torch.zeros(5, dtype=torch.float64)

    def store_all(table, address):
        out = cute.make_tensor(cute.make_ptr(Float64, address, AddressSpace.generic), len(got))
        for index, value in enumerate(read_arguments(types_of(arguments), table)):
            out[index] = Float64(value)

    @cute.jit
    def host(table: Int64, address: Int64):
        store_all(table, address)

    compiled = cute.compile(host, Int64(0), Int64(0), options="--enable-tvm-ffi --gpu-arch sm_90a")
    kernel = BoundKernel(lambda table, *_: compiled(table, got.data_ptr()), arguments, ["narrow"])
    kernel.launch((1, 1, 1), 0, [-3], [2**47 + 8])
    assert got.tolist() == [-7, 2**47 + 8, 0.5, -3, -(2**40)]
