"""The Triton kernels of latent attention without a GPU: they compile, fit, and have few forms."""

import pytest
import torch

import hal
import hal_cuda
from hal.ops import OPERATIONS
from tests.cuda.compiling import keys_of

pytest.importorskip("triton")

FP8 = torch.float8_e4m3fn
TREE = torch.empty(2, 1, dtype=torch.bool, device="meta")


@pytest.fixture
def kernels():
    """What a call would compile."""

    def keys(arch, op, *, heads=16, tokens=2, page=64, fp8=False, dtype=torch.bfloat16, sizes=(128, 128), **options):
        def empty(*shape, dtype=dtype):
            return torch.empty(shape, dtype=dtype, device="meta")

        packed = empty(4, page, 656, dtype=torch.uint8) if fp8 else empty(4, page, 576)
        q_dtype, cache = dtype, hal.MLACache.from_packed(packed)
        if options.pop("fp8_q", False):
            q_dtype, cache = FP8, hal.MLACache.from_packed(empty(4, page, 576, dtype=FP8), 0.5)
        batch = hal.Batch(empty(2, 8, dtype=torch.int32), empty(2, dtype=torch.int32), shard=options.pop("shard", None))
        if op == "mla_prefill":
            own = {"q": empty(tokens, heads, sizes[0] + 64), "kv_b_proj": empty(heads * sum(sizes), 512)}
        else:
            own = {
                "q_latent": empty(tokens, heads, 512, dtype=q_dtype),
                "q_rope": empty(tokens, heads, 64, dtype=q_dtype),
            }
        own |= {"positions": empty(tokens, 100, dtype=torch.int32)} if op == "sparse_mla" else {}
        usual = {"scale": 0.1, "batch_invariant": False, "return_lse": False, "out": None, "workspace_bytes": 1 << 29}
        call = OPERATIONS[op].prepare(cache=cache, batch=batch, **own | usual | options)
        return set(keys_of(getattr(hal_cuda, op), call, arch))

    return keys


CALLS = {
    "decode-sm80": (80, "mla_decode", {"heads": 128}),
    "decode-sm90": (90, "mla_decode", {"heads": 128}),
    "decode-tree-sm90": (90, "mla_decode", {"heads": 128, "tree_mask": TREE}),
    "decode-fp32-sm86": (86, "mla_decode", {"dtype": torch.float32}),
    "decode-fp8-queries-sm86": (86, "mla_decode", {"heads": 128, "fp8_q": True}),
    "sparse-fp8-sm86": (86, "sparse_mla", {"heads": 64, "fp8": True, "shard": hal.Shard(1, 2)}),
    "sparse-sm90": (90, "sparse_mla", {}),
    "prefill-widest-sm86": (86, "mla_prefill", {"sizes": (192, 256), "fp8": True}),
    "prefill-sm90": (90, "mla_prefill", {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_compiles_and_fits(kernels, assert_fits, name):
    arch, op, call = CALLS[name]
    assert_fits(kernels(arch, op, **call), arch)


def test_the_tallest_tile_copies_the_next_block_before_its_softmax(kernels):
    """`Traits.copies_early` relies on how Triton orders a pipelined loop, which a release may change."""
    from triton.backends.compiler import GPUTarget

    (key,) = (key for key in kernels(90, "mla_decode", heads=128) if key.function.__name__ == "split_kv")
    code = key.compile(GPUTarget("cuda", 90, 32)).asm["ttgir"]
    from_qk = code[code.index("ttng.warp_group_dot ") :]
    assert from_qk.rindex("ttg.async_copy_global_to_local") < from_qk.index("math.exp2")


@pytest.mark.parametrize("op", ["mla_decode", "sparse_mla", "mla_prefill"])
def test_sizes_and_most_options_compile_nothing_new(kernels, op):
    options = {"return_lse": True, "scale": 0.3, "workspace_bytes": 1 << 24}
    for heads, tokens, page in [(1, 16, 1), (3, 10, 48), (8, 2, 16)]:
        for batch_invariant in (False, True):
            call = {"heads": heads, "tokens": tokens, "page": page, "batch_invariant": batch_invariant}
            assert kernels(90, op, **call, **options) == kernels(90, op)


def test_a_batch_invariant_decode_has_the_same_tiles_whatever_its_neighbours(kernels):
    alone, beside_longer = (kernels(90, "mla_decode", tokens=tokens, batch_invariant=True) for tokens in (2, 16))
    assert alone == beside_longer != kernels(90, "mla_decode", tokens=16)
