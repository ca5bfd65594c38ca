"""The Hopper kernels on a GPU: beyond the suite, and under compute-sanitizer, which runs this file as a script."""

import functools
import sys

import pytest
import torch

import hal
from hal_conformance.mla.verify import verify_decode
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan

pytestmark = [
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs sm90"
    ),
]

# Between them: every consumer, schedule and kind of KV load, split sequences, padding, a row max that rises, and
# missing pages.
CASES = {
    "chunked_prefill": [
        "chunk/rising",
        "chunk/size-256",
        "chunk/token-table",
        "chunk/several-short",
        "mixed/chunks-and-decodes",
        "short-step/uneven",
        "short-step/window-128",
        "short-step/fp8-and-decodes",
        "short-step/padded-fp8",
        "short-step/lopsided-fp8",
        "short-step/many-rows-fp8",
        "broken/pages",
        "chunk/fp8",
        "chunk/fp8-wide-table",
        "fp8/size-256",
        "ranges/images-in-a-window",
        "tree/in-a-prompt",
    ],
    "decode": [
        "split/fp8",
        "prefix/two-groups",
        "split/window",
        "length/padding",
        "split/long-token-table",
        "tokens/40-group-7",
        "ranges/split",
        "tree/fp8",
    ],
    "mla_prefill": ["chunks/within-and-between-sequences", "chunks/rising-bf16", "chunks/few-tiles"],
    "mla_decode": [
        "split/128-heads",
        "split/656-bytes",
        "tokens/2-of-16-heads",
        "fp8/656-bytes-128-heads",
        "ragged/chunks-and-decodes",
        "fp8/one-scale-128-heads",
        "fp8-q/16-heads",
        "fp8-q/128-heads",
        "tree/16-heads",
    ],
    "compressed_attention": [
        "model/flash",
        "model/flash-584-chunk",
        "model/pro-584",
        "prompt/584-listed",
        "prompt/584-more-queries-than-sms-listed",
        "broken/entry-pages-listed",
    ],
    "chunked_kda": [
        "real/checkpoint-any-order",
        "real/known-strong-decay-in-places",
        "real/split-kda",
        "real/split-gdn",
        "real/split-many-empty",
        "real/many-prompts-gdn",
        "real/bounds-descending",
    ],
    "sparse_mla": [
        "split/2048",
        "split/2048-of-128-heads",
        "positions/outside",
        "fp8/656-bytes-chunks",
        "broken/pages",
    ],
}


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_sanitizer_finds_nothing(assert_sanitized, tool, op):
    assert_sanitized(tool, __file__, op)


def prompt(tokens, dtype, *scales):
    """Return the queries and the cache of one sequence, and a function that describes its first tokens."""
    torch.manual_seed(0)
    q, (k, v) = torch.randn(tokens, 8, 128, device="cuda").bfloat16(), torch.randn(2, 100, 16, 2, 128, device="cuda")
    table = torch.randperm(100, device="cuda", dtype=torch.int32)[None]
    return q, hal.KVCache(k.to(dtype), v.to(dtype), *scales), functools.partial(hal.Batch.from_lengths, table)


@pytest.mark.parametrize("kernel", ["hopper", "triton"])
def test_a_decode_has_the_bits_of_the_prefill(kernel):
    backend, options = hal.get_backend("cuda"), {"batch_invariant": True, "kernel": kernel}
    q, cache, batch_of = prompt(1500, torch.bfloat16)
    whole = backend.chunked_prefill(q, cache, batch_of([1500], [1500]), **options)
    steps = [backend.decode(q[n : n + 1], cache, batch_of([n + 1]), **options) for n in range(1500)]
    assert torch.equal(torch.cat(steps), whole)


@pytest.mark.parametrize("queries", [1, 300])
@pytest.mark.parametrize("k_scale", [-0.7, 0.0])
def test_a_scale_on_the_device_may_have_any_sign(queries, k_scale):
    q, cache, batch_of = prompt(queries, torch.float8_e4m3fn, *torch.tensor([k_scale, -1.3], device="cuda"))
    got = hal.get_backend("cuda").chunked_prefill(q, cache, batch_of([1000], [queries]), kernel="hopper")
    expected = hal.get_backend("reference", device="cuda").chunked_prefill(q, cache, batch_of([1000], [queries]))
    torch.testing.assert_close(got, expected, atol=4e-3, rtol=1e-2)


@pytest.mark.parametrize("scale", [-0.7, 0.0])
def test_fp8_queries_take_a_cache_scale_of_any_sign(scale):
    torch.manual_seed(0)
    latents, q = (torch.randn(*shape, 576, device="cuda").to(torch.float8_e4m3fn) for shape in [(4, 64), (1, 16)])
    cache = hal.MLACache.from_packed(latents, torch.tensor(scale, device="cuda"))
    call = *q.split(512, 2), cache, hal.Batch.from_lengths(torch.arange(4, device="cuda")[None], [200])
    verify_decode(hal.get_backend("cuda").mla_decode(*call, scale=0.05, kernel="hopper"), *call, scale=0.05)


def test_a_false_prefix_marks_its_sequence_alone():
    q, cache, _ = prompt(4, torch.bfloat16)
    table = torch.arange(96, device="cuda", dtype=torch.int32).view(4, 24)
    table[:, :16] = table[0, :16].clone()
    table[2, 9] = 99
    got, expected = (
        hal.get_backend("cuda").decode(q, cache, hal.Batch.from_lengths(table, [300] * 4, prefix_lens=hint))
        for hint in ([256] * 4, None)
    )
    expected[2] = torch.nan
    torch.testing.assert_close(got, expected, equal_nan=True, atol=4e-3, rtol=1e-2)


if __name__ == "__main__":
    names = CASES[sys.argv[1]]
    jobs = plan(hal.default_registry(), Selection("cuda", sys.argv[1], "hopper", names, exact=True))
    outcomes = [job.judge() for job in jobs]
    assert [outcome.status for outcome in outcomes] == [Status.PASSED] * len(names), outcomes
