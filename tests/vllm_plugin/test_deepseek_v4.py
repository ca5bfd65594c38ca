"""DeepSeek-V4 in whole engines: the model that vLLM uses on NVIDIA GPUs, with its own caches and page tables."""

import copy
import dataclasses
import functools

import pytest
import safetensors.torch
import torch
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.forward_context import get_forward_context
from vllm.model_executor.model_loader import dummy_loader
from vllm.models.deepseek_v4.nvidia import model as vllms
from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture

import hal
import hal_vllm
from benchmarks.engine import models as benchmarks
from benchmarks.engine.process import describe
from hal_vllm import deepseek_v4, warmup
from tests.vllm_plugin import hybrids, models, rounding, v4_kernels
from tests.vllm_plugin.conftest import ON_A_CPU

# The indexer comes first, where no rounding of an earlier layer can change its choice.
KINDS = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]
STEP = 50  # tokens, so that chunks end within groups of either size
SETTINGS = {"max_model_len": 512, "max_num_batched_tokens": STEP, "kv_cache_memory_bytes": 2**25}


@pytest.fixture(autouse=True)
def model_for_gpus(monkeypatch, exact_casts):
    ModelRegistry.register_model(hal_vllm.V4, f"vllm.models.deepseek_v4.nvidia.model:{hal_vllm.V4}")
    ModelRegistry.register_model("DeepSeekV4MTPModel", "vllm.models.deepseek_v4.nvidia.mtp:DeepSeekV4MTP")
    v4_kernels.install(monkeypatch)


@pytest.fixture
def model(monkeypatch):
    """The window and k are small, so that each entry has a large share of the attention."""
    attention = {"num_attention_heads": 2, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32, "sliding_window": 6}
    experts = {
        "n_routed_experts": 2,
        "num_experts_per_tok": 1,
        "mlp_layer_types": ["moe"] * 3,
        "topk_method": "noaux_tc",
    }
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    rest = {"index_n_heads": 16, "index_topk": 4, "hc_sinkhorn_iters": 2, "max_position_embeddings": 512}
    model = models.tiny(
        "deepseek_v4", num_hidden_layers=3, layer_types=KINDS, rope_parameters=yarn, **attention, **experts, **rest
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith(("sinks", "position_bias")):
                parameter.normal_()
            elif name.endswith("norm.weight"):
                parameter.uniform_(0.5, 1.5)
            elif name.endswith(".experts.down_proj"):  # vLLM's routed experts do not run on a CPU
                parameter.zero_()
    rounding.round_v4(monkeypatch, model)
    model.save_pretrained = functools.partial(save_as_deepseek_does, model)
    return model


def save_as_deepseek_does(model, folder):
    """Mend the names that transformers writes otherwise, and add an MTP layer that has the last layer's weights."""
    type(model).save_pretrained(model, folder)
    weights = {
        name.replace("hc_head.hc_", "hc_head_").replace(".attn.norm.", ".attn.kv_norm."): tensor
        for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    shared = {"model.layers.2.": "mtp.0.", "model.hc_head": "mtp.0.hc_head", "model.norm": "mtp.0.norm"}
    for old, new in shared.items():
        weights |= {name.replace(old, new): weights[name].clone() for name in weights if name.startswith(old)}
    for source in "eh":
        weights |= {f"mtp.0.{source}norm.weight": torch.ones(128), f"mtp.0.{source}_proj.weight": torch.eye(128)}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def assert_serves(llm, model):
    """The decodes of the second prompt complete an entry of 128. The last prompt starts from the third one's page."""
    first = models.prompts([3, 125, 261])
    outputs = models.generate(llm, first)
    outputs += models.generate(llm, [first[-1][:256] + first[0]])
    assert outputs[-1].num_cached_tokens == 256
    models.assert_same(model, outputs, rounding.TOLERANCE)


def replay_graphs(monkeypatch, runner):
    """Run each layer as a graph would: padded, and on the metadata that vLLM builds for a capture.

    A decode takes a whole graph. In a piecewise one, only the top-k and the attention see the step's own metadata.
    Return a list that gets whether each replay was whole.
    """
    state = runner.model_state, runner.input_buffers, runner.block_tables, runner.attn_groups, runner.kv_cache_config
    graphs = {
        True: prepare_inputs_to_capture(4, 4, *state, full_cudagraph=True, max_query_len=1).attn_metadata,
        False: prepare_inputs_to_capture(4, STEP, *state, full_cudagraph=False).attn_metadata,
    }
    forward, attend, replays = deepseek_v4.Attention.forward, deepseek_v4.Attention._sparse_indexer_and_attn, []

    def replaying(layer, positions, x, _):
        context = get_forward_context()
        own = context.attn_metadata
        replays.append(is_whole := own[layer.swa_cache_layer.prefix].batch.max_q_len == 1)

        def between_pieces(*arguments):
            context.attn_metadata = graphs[True] if is_whole else own
            attend(layer, *arguments)

        size, layer._sparse_indexer_and_attn = 4 if is_whole else STEP, between_pieces
        context.attn_metadata = graphs[is_whole]
        padded = torch.nn.functional.pad(x, (0, 0, 0, size - len(x)), value=torch.nan)
        out = forward(layer, runner.input_buffers.positions[:size], padded)
        context.attn_metadata = own
        return out[: len(x)]

    monkeypatch.setattr(deepseek_v4.Attention, "forward", replaying)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    return replays


def test_chunks_decodes_and_a_cached_prefix_eagerly_and_as_graphs(engine, monkeypatch, model):
    with engine(model, "HAL_MLA_SPARSE", **SETTINGS) as llm, hal.checked():
        assert_serves(llm, model)
        assert llm.reset_prefix_cache()
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        for layer in runner.vllm_config.compilation_config.static_forward_context.values():
            getattr(layer, "kv_cache", torch.empty(0)).zero_()  # or a write that is lost would find the first run's
        replays = replay_graphs(monkeypatch, runner)
        assert_serves(llm, model)
    assert set(replays) == {False, True}


@torch.no_grad()
def sliding_layer(model, x):
    positions, inner = torch.arange(len(x)), model.model
    ago = positions[:, None] - positions
    mask = torch.where((ago >= 0) & (ago < model.config.sliding_window), 0.0, -torch.inf)[None, None]
    rope = {"main": inner.rotary_emb(x, position_ids=positions[None], layer_type="main")}
    return inner.layers[2].self_attn(x[None], rope, positions[None], mask)[0][0]


def test_mtp_drafts(engine, monkeypatch, model):
    """Drafts are rejected after they have completed an entry of either size. The draft's layer attends on hal too."""
    monkeypatch.setattr(models, "NEW_TOKENS", 9)
    model, steps, drafts = hybrids.with_two_tokens(model), [], {"method": "mtp", "num_speculative_tokens": 2}
    with engine(model, "HAL_MLA_SPARSE", speculative_config=drafts, **SETTINGS) as llm, hal.checked():
        layer = llm.llm_engine.vllm_config.compilation_config.static_forward_context["model.layers.3.attn"]
        assert type(layer) is deepseek_v4.Attention
        with layer.register_forward_hook(lambda _, inputs, out: steps.append(copy.deepcopy((*inputs[:2], out)))):
            outputs = models.generate(llm, models.prompts([124]))
    models.assert_same(model, outputs, rounding.TOLERANCE)

    inputs, accepted = torch.zeros(0, 128), {}
    for positions, x, out in steps:
        first = int(positions[0])
        kept = positions == first + torch.arange(len(x))  # the rows of rejected drafts are padding here
        inputs = torch.cat([inputs[:first], x[kept]])
        assert (out[kept] - sliding_layer(model, inputs)[first:]).abs().max() < rounding.TOLERANCE
        if len(x) == 3:
            accepted[first] = int(kept.sum()) - 1
    assert accepted[126] == 0  # so the draft at 127 was wrong
    assert any(list(accepted.values())[:-1])


def test_tensor_parallelism(engine, monkeypatch, model, forked_workers):
    monkeypatch.setattr(models, "NEW_TOKENS", 2)
    with engine(model, "HAL_MLA_SPARSE", tensor_parallel_size=2, **SETTINGS) as llm:
        models.assert_same(model, models.generate(llm, models.prompts([23])), rounding.TOLERANCE)


def test_start_up(engine, monkeypatch, model):
    """One warmup has the layers of all calls, with the page sizes of vLLM's caches."""
    monkeypatch.setattr(models, "NEW_TOKENS", 1)
    monkeypatch.setattr(warmup, "_warm", set())
    names = "warmup", "compressed_attention", "compress_kv", "indexer_topk"
    warmups, attends, pools, selects = (models.spy(monkeypatch, hal.Backend, name) for name in names)
    with engine(model, "HAL_MLA_SPARSE", **SETTINGS) as llm:
        models.generate(llm, models.prompts([21]))
        allocations = models.spy(monkeypatch, torch, "empty")
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
    assert (hal.get_backend().workspace_bytes,) in [arguments for arguments, _ in allocations]

    def attention(_, q, cache, batch, entries=None, entry_batch=None, positions=None, *, scale, window, **__):
        layer = hal.CompressedAttention(
            q.shape[1], 448, 64, scale, window, None, None, cache.page_size, None, cache.dtype
        )
        if entries is not None:
            layer = layer._replace(ratio=entry_batch.ratio, entry_page_size=entries.page_size)
        return layer if positions is None else layer._replace(topk=positions.shape[1])

    def compressor(_, kv, gates, bias, history, batch, *, ratio, overlap):
        return hal.Compressor(kv.shape[1] // (1 + overlap), ratio, overlap, history.page_size)

    def indexer(_, q, weights, cache, batch, k, **__):
        return hal.Indexer(*q.shape[1:], k, batch.ratio, cache.page_size)

    (((_, spec), _),) = warmups
    for calls, layer_of, count in [(attends, attention, 3), (pools, compressor, 3), (selects, indexer, 1)]:
        called = [layer_of(*arguments, **options) for arguments, options in calls]
        assert len(called) == count
        assert set(called) == set(spec.layers_of(type(called[0])))


def test_another_backend_keeps_vllms_layer():
    deepseek_v4.take_over()
    assert vllms._select_dsv4_attn_cls(VllmConfig()) is vllms.DeepseekV4FlashMLAAttention


def test_the_benchmarks_model_has_all_its_weights(engine, monkeypatch, tmp_path):
    """vLLM leaves the hyper-connections' scales uninitialized, and they are not scales of a quantization."""
    v4, fill = benchmarks.MODELS["v4"], dummy_loader.initialize_single_dummy_weight
    sizes = {"num_hidden_layers": 3, "hidden_size": 128, "q_lora_rank": 32, "o_lora_rank": 32, "n_routed_experts": 8}
    monkeypatch.setattr(dummy_loader, "initialize_single_dummy_weight", fill)  # which `start` replaces
    monkeypatch.setattr(benchmarks, "SETTINGS", ON_A_CPU | {"max_model_len": 512})
    monkeypatch.setattr(models, "NEW_TOKENS", 1)
    small = dataclasses.replace(v4, config=v4.config | sizes, cache_gib=0.03)
    llm = benchmarks.start(small, "auto", v4.backend, tmp_path)
    try:
        assert describe(llm)["backend"] == "HAL_ENTRIES"
        ((scale, ratios),) = llm.apply_model(
            lambda own: (own.model.hc_head_scale, [layer.attn.compress_ratio for layer in own.model.layers])
        )
        assert (scale.item(), ratios) == (1, [1, 4, 128])
        assert -20 < models.generate(llm, models.prompts([9]))[0].outputs[0].cumulative_logprob < 0
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
