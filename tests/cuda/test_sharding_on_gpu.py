"""Context parallelism with one device: the ranks' kernels in turn, and a process group of one.

The same tests run on the CPU, with the reference and Gloo, and shorter sequences.
"""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist

import hal
from hal.distributed import ContextParallel
from tests.sharding import ATTENTION, Problem, Share, assert_same_attention

# The drafts of the first two sequences cross from one run of 64 to the next. The last two leave ranks empty.
SHORT = Problem(kv_lens=(258, 65, 3, 0), chunks=(20, 1, 3, 0), k=40, heads=2, index_heads=4, dtype=torch.bfloat16)
LONG = SHORT._replace(kv_lens=(9026, 2113, 3, 0), chunks=(150, 1, 3, 0), k=2048, heads=16, index_heads=64)

every_layout = pytest.mark.parametrize(("world", "interleave"), [(3, 1), (4, 64)])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["reference", pytest.param("cuda", marks=needs_gpu)])
def backend(request):
    """Strict, so that the reference cannot stand in for a kernel."""
    yield hal.get_backend(request.param, strict=True)
    share.cache_clear()


@functools.cache
def share(backend, shard=None, fp8=False):
    return Share(backend, (LONG if backend.device.type == "cuda" else SHORT)._replace(fp8=fp8), shard)


def shares(backend, world, interleave, fp8):
    return [share(backend, hal.Shard(rank, world, interleave), fp8) for rank in range(world)]


@every_layout
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("name", ["indexer_topk", "indexer_topk of drafts"])
def test_merged_candidates_have_the_bytes_of_one_device(backend, name, fp8, world, interleave):
    expected = share(backend, None, fp8).call(backend, name)
    assert (expected[0] >= 0).all()
    ranks = shares(backend, world, interleave, fp8)
    candidates = torch.stack([rank.call(backend, name, return_candidates=True, order="any") for rank in ranks])
    assert backend.merge_topk(candidates, expected.shape[1], order="index").equal(expected)


@every_layout
@pytest.mark.parametrize("name", [*ATTENTION, "mla_prefill fp8", "mla_decode fp8", "sparse_mla fp8"])
def test_merged_attention_is_that_of_one_device(backend, name, world, interleave):
    name, fp8 = name.removesuffix(" fp8"), name.endswith(" fp8")
    first, *others = shares(backend, world, interleave, fp8)
    no_sinks = {"sinks": None} if "sinks" in first.calls[name][1] else {}
    parts = [first.call(backend, name, return_lse=True)]
    parts += [rank.call(backend, name, return_lse=True, **no_sinks) for rank in others]
    merged = backend.merge_attention(*zip(*parts, strict=True))
    assert_same_attention(merged, share(backend, None, fp8).call(backend, name, return_lse=True))


@pytest.fixture(scope="module")
def alone(backend, tmp_path_factory):
    """A group of one process: NCCL on a GPU, and Gloo on the CPU."""
    library, store = dist.get_default_backend_for_device(backend.device), tmp_path_factory.mktemp("group") / "store"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(f"{library.upper()}_SOCKET_IFNAME", "lo")
        dist.init_process_group(library, init_method=store.as_uri(), rank=0, world_size=1)
        yield ContextParallel(backend)
        dist.destroy_process_group()


@contextlib.contextmanager
def no_sync(device):
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize("name", [*ATTENTION, "indexer_topk"])
def test_a_group_of_one_gives_the_backends_result_without_a_sync(backend, alone, name):
    whole, options = share(backend, None, False), {"return_lse": True} if name in ATTENTION else {}
    expected, result = (whole.call(target, name, **options) for target in (backend, alone))
    (assert_same_attention if name in ATTENTION else torch.testing.assert_close)(result, expected)

    first = result[0] if name in ATTENTION else result
    out = torch.empty_like(first)
    with no_sync(backend.device):
        assert whole.call(alone, name, out=out) is out
    assert out.equal(first)


def test_a_group_of_one_selects_from_scores(backend, alone):
    scores = torch.arange(14.0, device=backend.device).expand(3, 14)
    lengths = torch.tensor([14], device=backend.device)
    topk = functools.partial(alone.topk, scores, 2, lengths=lengths, next_n=3, order="index")
    assert topk().tolist() == [[10, 11], [11, 12], [12, 13]]
    with no_sync(backend.device):
        topk()


def test_no_queries_is_a_valid_call(backend, alone):
    whole = share(backend, None, False)
    (q, cache, batch), (index_q, weights, keys, _, k) = (whole.calls[name][0] for name in ("decode", "indexer_topk"))
    out, lse = alone.decode(q[:0], cache, batch, return_lse=True)
    assert (out.shape, lse.shape) == (q[:0].shape, q[:0].shape[:2])
    assert alone.indexer_topk(index_q[:0], weights[:0], keys, batch, k).shape == (0, k)


def test_a_captured_step_follows_new_lengths(backend, alone):
    whole = share(backend, None, False)
    (index_q, weights, keys, _, k), _ = whole.calls["indexer_topk of drafts"]
    (q_latent, q_rope, latents, decodes), options = whole.calls["mla_decode"]
    batch = hal.Batch.from_lengths(decodes.page_table, [3, 3, 3, 0])

    def step(target):
        positions = target.indexer_topk(index_q, weights, keys, batch, k, order="index")
        return target.sparse_mla(q_latent, q_rope, latents, positions, batch, return_lse=True, **options)

    graph = backend.capture(lambda: step(alone), batch)
    batch.update_(kv_lens=decodes.host_kv_lens)
    assert_same_attention(graph.replay(), step(backend))
