"""HAL gives transformers' tokens."""

import pytest
import tokenizers
import torch
import transformers

from tests.vllm_plugin import models

WINDOWS = {"sliding_window": 24, "num_key_value_heads": 2, "head_dim": 32}


def with_sinks():
    model = models.tiny("granite_swa", layer_types=["sliding_attention", "full_attention"], **WINDOWS)
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, mean=4)
    return model


def with_shared_cache():
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
    return models.tiny(
        "gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, **sizes, **WINDOWS
    )


DECODERS = {
    "grouped": models.llama,
    "window and soft cap": lambda: models.tiny("gemma2", attn_logit_softcapping=2.0, **WINDOWS),
    "alibi": lambda: models.tiny("bloom"),
    "sinks": with_sinks,
    "shared cache": with_shared_cache,
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder(engine, name):
    model = DECODERS[name]()
    with engine(model, "HAL") as llm:
        models.assert_serves(llm, model)


def test_llama_4s_chunks(engine):
    sizes = {"num_hidden_layers": 4, "intermediate_size_mlp": 64, "num_key_value_heads": 2, "head_dim": 32}
    model = models.tiny("llama4_text", attention_chunk_size=32, moe_layers=[], interleave_moe_layer_step=5, **sizes)
    with engine(model, "HAL", block_size=16) as llm:
        models.assert_same(model, models.generate(llm, models.prompts()))


@pytest.mark.parametrize(("window", "limits_spans"), [(None, False), (4, False), (4, True)])
def test_spans_whose_tokens_see_each_other(engine, monkeypatch, window, limits_spans):
    from hal_vllm.dense import DenseBuilder

    model = models.tiny("mistral", num_key_value_heads=2, sliding_window=window, is_mm_prefix_lm=True)
    build, spans = DenseBuilder.build, [(2, 8), (9, 11)]

    def with_spans(self, common_prefix_len, common_attn_metadata, **options):
        common_attn_metadata.mm_req_doc_ranges = dict.fromkeys(range(common_attn_metadata.num_reqs), spans)
        return build(self, common_prefix_len, common_attn_metadata, **options)

    def eager(tokens):
        distance = torch.arange(tokens.shape[1])[:, None] - torch.arange(tokens.shape[1])
        visible, in_window = distance >= 0, distance < (window or 999)
        visible &= in_window
        for first, last in spans:
            visible[first : last + 1, first : last + 1] = True
        visible &= in_window | (not limits_spans)
        return model(tokens, attention_mask=torch.where(visible, 0, -torch.inf)[None, None])

    with engine(model, "HAL") as llm:
        monkeypatch.setattr(DenseBuilder, "build", with_spans)
        for layer in models.attention_layers(llm):
            layer.mm_prefix_clamp_sliding_window = limits_spans
        models.assert_same(eager, models.generate(llm, models.prompts([14, 17])))


@pytest.mark.parametrize(("model_type", "fields"), [("bert", {}), ("modernbert", {"local_attention": 16})])
def test_an_encoder(engine, tmp_path, model_type, fields):
    model = models.tiny(model_type, transformers.AutoModel, **fields)
    prompts = models.prompts()
    pooling = {"runner": "pooling", "pooler_config": {"seq_pooling_type": "MEAN"}, "max_num_batched_tokens": 256}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(256)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)  # pooling needs one
    with engine(model, "HAL", skip_tokenizer_init=False, **pooling) as llm:
        outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        wanted = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state.mean(1))
        torch.testing.assert_close(torch.tensor([output.outputs.embedding]), wanted, atol=1e-4, rtol=0)
