"""The Triton `write_kv` and `merge_attention`: compiled with no GPU, and run on one or else in the interpreter.

The conformance suite checks the contract. Here is what only these kernels can get wrong.
"""

import itertools
import math
import re

import pytest
import torch

import hal
from hal.ops import OPERATIONS
from hal.validation import FLOATS, FP8
from hal_cuda import platform
from hal_cuda.attention import merge
from hal_cuda.writes import kv as write
from tests.cuda.compiling import keys_of

compiler = pytest.importorskip("triton.backends.compiler")

DEVICE = "cpu" if platform.interpreting() else "cuda"
CAN_RUN = platform.interpreting() or torch.cuda.is_available()
runs = pytest.mark.skipif(not CAN_RUN, reason="needs a GPU or the interpreter")


def write_key(
    dtype=torch.bfloat16,
    fp8=False,
    size=128,
    tokens=4,
    scale=0.5,
    index=torch.int32,
    pages=(2, 16),
    int8=False,
    arch=80,
):
    with torch.device("meta"):
        stored = torch.empty(*pages, 2, size, dtype=FP8 if fp8 else torch.int8 if int8 else dtype)
        new, slots = torch.empty(tokens, 2, size, dtype=dtype), torch.empty(tokens, dtype=index)
    cache = hal.KVCache(stored, stored, *[scale] * 2 * (fp8 or int8))
    call = OPERATIONS["write_kv"].prepare(cache=cache, k=new, v=new, slots=slots, workspace_bytes=0)
    return keys_of(write.write_kv, call, arch)[0]


def merge_key(dtype=torch.bfloat16, parts=2, size=128, tokens=4, form=list, arch=80):
    with torch.device("meta"):
        outs, lses = form(torch.empty(parts, tokens, 2, size, dtype=dtype)), form(torch.empty(parts, tokens, 2))
    call = OPERATIONS["merge_attention"].prepare(outs=outs, lses=lses, out=None, workspace_bytes=0)
    return keys_of(merge.merge_attention, call, arch)[0]


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize(
    ("key", "arguments"),
    [
        (write_key, {}),
        (write_key, {"fp8": True}),
        (write_key, {"int8": True}),
        (write_key, {"fp8": True, "dtype": torch.float32, "size": 5}),
        (merge_key, {}),
        (merge_key, {"parts": 3, "dtype": torch.float16, "size": 5}),
    ],
)
def test_compiles(arch, key, arguments):
    ptx = key(**arguments, arch=arch).compile(compiler.GPUTarget("cuda", arch, 32)).asm["ptx"]
    assert f".target sm_{arch}" in ptx
    for access in ("ld", "st"):
        assert bool(re.search(rf"{access}\.global\.v[24]", ptx)) == ("size" not in arguments)
    if arguments.get("fp8"):
        assert set(re.findall(r"\bdiv\S*f32", ptx)) == {"div.rn.f32"}, "the bytes depend on a true division"
        assert ("cvt.rn.satfinite.e4m3x2.f32" in ptx) == (arch >= 90)


def test_sizes_scales_and_index_types_cause_no_compilation():
    writes = [
        {},
        {"size": 80, "tokens": 1},
        {"scale": torch.ones(2, device="meta")},
        {"scale": 2, "index": torch.int64, "pages": [7]},
    ]
    assert len({write_key(fp8=True, **arguments) for arguments in writes}) == 1
    assert merge_key() == merge_key(parts=1, size=264, tokens=1)
    assert merge_key(form=torch.clone) == merge_key(parts=40, form=torch.clone)
    assert len({merge_key(parts=parts) for parts in range(1, merge.MOST_STACKS + 1)}) == 2


@pytest.mark.skipif(CAN_RUN, reason="they run in this process")
def test_the_answers_when_interpreted(interpreting_python):
    report = interpreting_python("-m", "pytest", "-q", __file__, "-k", "TestAnswers")
    assert "passed" in report
    assert "skipped" not in report


def fp8_edges():
    """Every FP8 value and every tie between two, with the floats on either side, and what lies beyond them."""
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([464, 1e30, math.inf, 1e-40, math.nan])])
    near = torch.cat([ties, ties.nextafter(torch.tensor(0.0)), ties.nextafter(torch.tensor(math.inf))])
    return torch.cat([near, -near])


@runs
class TestAnswers:
    @pytest.mark.parametrize("dtype", FLOATS)
    @pytest.mark.parametrize("form", ["float", "0-d", "per head"])
    def test_fp8_bytes_are_those_of_torch(self, dtype, form):
        scales = torch.tensor([1.0, 0.37, 3.0] if form == "per head" else [0.37] * 3)
        scale = {"float": 0.37, "0-d": scales[0].to(DEVICE), "per head": scales.to(DEVICE)}[form]
        new = (fp8_edges() * scales[:, None]).to(dtype)[None]
        cache = hal.KVCache(*torch.zeros(2, *new.shape, dtype=FP8, device=DEVICE), scale, scale)
        slots = torch.zeros(1, dtype=torch.int32, device=DEVICE)
        hal.get_backend("cuda").write_kv(cache, new.to(DEVICE), -new.to(DEVICE), slots, kernel="triton")
        for stored, x in [(cache.k.cpu(), new), (cache.v.cpu(), -new)]:
            expected = (x.float() / scales[:, None]).clamp(-448, 448).to(FP8)
            assert torch.equal(stored.float().isnan(), x.isnan())
            assert torch.equal(stored.view(torch.uint8)[~x.isnan()], expected.view(torch.uint8)[~x.isnan()])

    @pytest.mark.parametrize("sizes", [(192, 128), (5, 131)])
    def test_a_slot_is_read_with_all_its_bits(self, sizes):
        slots = torch.tensor([2**32 + 1, 7, -(2**32) + 2, 12, 0, -1, 2**63 - 1], device=DEVICE)
        new = [torch.randn(8, 3, size, device=DEVICE).half() for size in sizes]
        stored = [rows.new_zeros(4, 3, 3, rows.shape[-1]).transpose(1, 2) for rows in new]
        hal.get_backend("cuda").write_kv(hal.KVCache(*stored), *new, slots, kernel="triton")
        for cells, rows in zip(stored, new, strict=True):
            expected = torch.zeros_like(cells)
            expected[2, 1], expected[0, 0] = rows[1], rows[4]
            assert torch.equal(cells, expected)

    @pytest.mark.parametrize(("parts", "size"), list(itertools.product([1, 2, 3, merge.MOST_STACKS + 1], [7, 264])))
    def test_a_list_merged_into_one_of_its_parts_equals_the_stack(self, parts, size):
        torch.manual_seed(0)
        outs, lses = torch.randn(parts, 5, 3, size, device=DEVICE), torch.randn(parts, 5, 3, device=DEVICE) * 3
        lses[0, 0], lses[:, 1] = torch.tensor([math.nan, math.inf, -math.inf]), -math.inf
        outs[~lses.isfinite()] = math.nan
        backend = hal.get_backend("cuda", workspace_bytes=2 * outs[:, 0].nbytes + 2 * lses[:, 0].nbytes)
        stacked = backend.merge_attention(outs, lses, kernel="triton")

        finite = lses.double().where(lses.isfinite(), -math.inf)
        out = (finite.softmax(0)[..., None] * outs).nan_to_num().sum(0)
        torch.testing.assert_close(stacked, (out.float(), finite.logsumexp(0).float()))

        listed = [[*stack[:-1], stack[-1].transpose(0, 1).contiguous().transpose(0, 1)] for stack in (outs, lses)]
        merged = backend.merge_attention(*listed, out=(listed[0][-1], listed[1][0]), kernel="triton")
        torch.testing.assert_close(merged, stacked)
