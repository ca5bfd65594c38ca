"""The Hopper indexer without a GPU. Its pre-pass is interpreted, and torch stands in for the kernel that follows."""

import ctypes

import pytest
import torch

import hal
import hal_cuda
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan
from hal_cuda import platform
from hal_cuda.common.arguments import leaves, rebuilt
from hal_cuda.compile import cute_cache
from hal_cuda.indexer import scores, topk
from hal_cuda.indexer.sm90.config import SHARED_BYTES
from hal_cuda.indexer.sm90.operations import HopperScorer
from hal_cuda.warmup import required_kernels
from tests.cuda.compiling import disassembled
from tests.cuda.test_indexer import BF16, FP8, call

HOPPER = hal_cuda.hopper_indexer_scores.hal_kernel
CASES = {
    "indexer_scores": ["shape/64-heads", "shard/unpaged", "ratio/bad-page", "broken/pages", "broken/q-starts-descend"],
    "indexer_topk": ["length/padding", "workspace/chunks", "workspace/pieces-of-padding", "broken/beyond-the-table"],
}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"heads": 7, "page": 3}, None),
        ({"dtypes": (BF16, FP8)}, "needs FP8 queries and keys"),
        ({"heads": 65}, "got 65 of 128"),
        ({"size": 64}, "got 64 of 64"),
    ],
)
def test_declines_with_the_reason(options, reason):
    pytest.importorskip("cutlass")
    with platform.targeting(platform.GPUS["sm90"]):
        reasons = HOPPER.refusals(call(**options))
    assert any(reason in text for text in reasons) if reason else not reasons


@pytest.mark.parametrize(
    ("options", "is_first"),
    [
        ({"each": 2048}, True),
        ({"each": 2, "sequences": 64}, True),
        ({"each": 1, "sequences": 256}, False),
        ({"each": 2}, False),
    ],
)
def test_goes_before_triton_on_large_calls_with_several_queries(options, is_first):
    assert (HOPPER.preference_for(call(width=512, **options)) > hal.Preference.PORTABLE) == is_first


@pytest.mark.parametrize("heads", [32, 64])
def test_compiles_to_one_batch_of_wgmmas_without_spills(heads, tmp_path, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setenv("CUTE_DSL_ARCH", "sm_90a")
    with platform.targeting(platform.GPUS["sm90"]):
        _, (task, _) = required_kernels(HOPPER, call(heads=heads))
    code = disassembled(task, tmp_path)
    assert (code.count("QGMMA"), code.count("WARPGROUP.DEPBAR"), code.count("STL")) == (4, 1, 0)
    assert platform.GPUS["sm90"].shared_bytes >= SHARED_BYTES


def test_the_listed_tiles_conform(interpreting_python):
    assert interpreting_python(__file__).split()[-1] == str(sum(map(len, CASES.values())))


def memory(address, dtype, *shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


def score_listed_tiles(config, inputs, window, tiles):
    q, weights, keys, scales, batch, _ = inputs
    for token, count, table_row, columns in memory(tiles.start, torch.int32, tiles.length, 4).tolist():
        assert count <= config.tile_queries
        for column in range(columns):
            page, offset = table_row + window.first_column + column, 0
            if batch.table.address:
                entry, offset = divmod(window.first_column + column, batch.page_size.value)
                page = int(
                    memory(batch.table.address + table_row * batch.table.row + entry * batch.table.column, torch.int32)
                )
            assert 0 <= page < batch.pages
            key = memory(keys.start + page * keys.strides[0] + 128 * offset, FP8, 128).float()
            scale = memory(scales.start + 4 * (page * scales.strides[0] + offset), torch.float32)
            for row in range(token, token + count):
                products = memory(q.start + row * q.strides[0], FP8, config.heads, 128).float() @ key
                score = products.relu() @ memory(
                    weights.start + 4 * row * weights.strides[0], torch.float32, config.heads
                )
                cell = window.out.start + 4 * ((row - window.first_row) * window.out.strides[0] + column)
                memory(cell, torch.float32).copy_(score * scale)


def load_stand_in(_compiler, config):
    kinds = [ctypes.c_int32 if kind == "i32" else ctypes.c_int64 for kind in leaves(config.types, [])]

    def submit(table, *_):
        cells = (ctypes.c_void_p * len(kinds)).from_address(table)
        values = (kind.from_address(cell).value for kind, cell in zip(kinds, cells, strict=True))
        score_listed_tiles(config, *rebuilt(config.types, values))

    return submit


if __name__ == "__main__":
    scores.TritonScorer = topk.TritonScorer = HopperScorer
    cute_cache.load = load_stand_in
    selections = [Selection("cuda", op, "triton", names, exact=True) for op, names in CASES.items()]
    outcomes = [job.judge() for selection in selections for job in plan(hal.default_registry(), selection)]
    print(outcomes, sum(outcome.status is Status.PASSED for outcome in outcomes))
