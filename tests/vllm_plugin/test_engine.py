"""What vLLM does around attention: graphs, compilation, speculation, several ranks, memory profiling and warmup."""

import weakref

import pytest
import torch
from vllm.config import CompilationMode, VllmConfig, set_current_vllm_config

import hal
from hal_vllm import caches, dense, mla, warmup
from tests.vllm_plugin import models
from tests.vllm_plugin.models import spy

BOTH = pytest.mark.parametrize(("backend", "make"), [("HAL", models.llama), ("HAL_MLA", models.deepseek)])


@BOTH
def test_the_metadata_of_a_capture_serves_later_decodes(engine, monkeypatch, backend, make):
    """A CPU has no graphs. But what a graph keeps is the first step's metadata, so this keeps that."""
    builder = {"HAL": dense.DenseBuilder, "HAL_MLA": mla.MLABuilder}[backend]
    build, captured, replays = builder.build, {}, []

    def replaying(self, common_prefix_len, common_attn_metadata, **options):
        step = common_attn_metadata
        if step.max_query_len > 1:
            return build(self, 0, step)
        if step.num_reqs in captured:
            replays.append(step.num_reqs)
        else:
            captured[step.num_reqs] = build(self, 0, step.replace(max_seq_len=256))
        return captured[step.num_reqs]

    monkeypatch.setattr(builder, "build", replaying)
    model = make()
    with engine(model, backend) as llm:
        models.assert_serves(llm, model)
    assert len(replays) >= models.NEW_TOKENS


@BOTH
def test_requests_on_one_cached_prefix_are_hinted_as_such(engine, monkeypatch, backend, make):
    model, (prefix,) = make(), models.prompts([64])
    calls = spy(monkeypatch, hal.Backend, {"HAL": "decode", "HAL_MLA": "mla_decode"}[backend])
    with engine(model, backend, max_num_seqs=8) as llm, hal.checked():  # which refuses a false hint
        models.generate(llm, [[*prefix, 0]])
        hints = spy(monkeypatch, hal.Backend, "find_prefixes")
        models.assert_same(model, models.generate(llm, [[*prefix, n] for n in range(1, 9)]))
        assert calls[-1][0][-1].prefix_lens is hints[-1][1]["out"]
        assert hints[-1][1]["out"].tolist() == [64] * 8
        models.generate(llm, [[1]])
        assert calls[-1][0][-1].prefix_lens is None
        assert not hints[-1][1]["out"].any()


@BOTH
def test_speculative_decoding(engine, monkeypatch, backend, make):
    model = make()
    calls = spy(monkeypatch, hal.Backend, {"HAL": "decode", "HAL_MLA": "mla_decode"}[backend])
    drafts = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with engine(model, backend, speculative_config=drafts, max_model_len=320, max_num_batched_tokens=128) as llm:
        models.assert_same(model, models.generate(llm, [list(range(256)), [7, 8, 9]]))  # every token has a draft
    assert any(len(arguments[1]) == 3 * len(arguments[-1]) for arguments, _ in calls)


def test_a_draft_model(engine, monkeypatch, tmp_path):
    model, calls = models.llama(), spy(monkeypatch, hal.Backend, "decode")
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}  # the same model
    with engine(model, "HAL", speculative_config=drafts) as llm:
        models.assert_same(model, models.generate(llm, models.prompts([20])))
    assert any(len(arguments[1]) == 3 for arguments, _ in calls)


@BOTH
def test_a_traced_model(engine, monkeypatch, backend, make):
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # runs Dynamo's graph without Inductor, which would take minutes
    model = make()
    with engine(model, backend, enforce_eager=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.mode != CompilationMode.NONE
        models.assert_serves(llm, model)


def test_tensor_parallelism(engine, forked_workers):
    model = models.deepseek()
    with engine(model, "HAL_MLA", tensor_parallel_size=2) as llm:
        models.assert_same(model, models.generate(llm, models.prompts([3, 40])))


@BOTH
def test_start_up(engine, monkeypatch, backend, make):
    monkeypatch.setattr(warmup, "_warm", set())
    warmups = spy(monkeypatch, hal.Backend, "warmup")
    with engine(make(), backend, kv_cache_dtype="fp8", block_size=32) as llm:
        allocations = spy(monkeypatch, torch, "empty")
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    assert (hal.get_backend().workspace_bytes,) in [arguments for arguments, _ in allocations]

    (((_, spec), _),) = warmups
    assert (spec.page_size, spec.max_batch, spec.max_tokens, spec.max_context) == (32, 4, 32, 256)
    fp8 = torch.float8_e4m3fn
    if backend == "HAL":
        assert (spec.attention[:3], spec.cache_dtype_of(spec.attention)) == ((4, 2, 32), fp8)
    else:
        assert (spec.mla[:5], spec.mla.fp8_format) == ((4, 512, 64, 128, 128), "fp8_per_tensor")


def test_batch_invariance_reaches_the_call(monkeypatch):
    """The rest of vLLM's batch-invariant mode needs a GPU, so this is one layer alone."""
    with set_current_vllm_config(VllmConfig()), monkeypatch.context() as patch:
        patch.setattr(dense.envs, "VLLM_BATCH_INVARIANT", True, raising=False)
        impl = dense.DenseImpl(2, 16, 0.25, 1, None, None, "auto")
    calls = spy(monkeypatch, hal.Backend, "chunked_prefill")
    q, k, v, cache = torch.randn(1, 2, 16), torch.randn(1, 1, 16), torch.randn(1, 1, 8), torch.zeros(2, 1, 16, 24)
    impl.do_kv_cache_update(None, k, v, cache, torch.tensor([16, -1]))  # the slots are padded, and V is narrower
    step = dense.DenseMetadata(hal.Batch.from_lengths(torch.tensor([[1]]), [1]), True, 1)
    assert impl.forward(None, q, k, v, cache, step, torch.empty(1, 2, 8)).equal(v.expand(1, 2, 8))
    assert calls[0][1]["batch_invariant"] is True


def test_a_cache_that_vllm_drops_is_freed():
    view, memory = caches.CacheView(hal.MLACache.from_packed), torch.zeros(2, 1, 16, 576)
    tensor, storage = memory.squeeze(1), weakref.ref(memory.untyped_storage())
    assert view.of(tensor) is view.of(tensor)
    del memory, tensor
    assert storage() is None
