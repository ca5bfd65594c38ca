"""Models of transformers give the same results on hal as on their own eager attention, or raise."""

import copy
import functools
import importlib

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = hal.get_backend().device
LENGTH, WINDOW = 14, 5
SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "initializer_range": 0.2}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "doge": DECODER,
    "bloom": SMALL,
    "mpt": SMALL,
    "mpnet": SMALL,
    "git": SMALL | {"vision_config": VISION},
}
DECODERS = ["llama", "gemma2", "gpt_oss"]
ENCODERS = ["bert", "modernbert"]

# Logits here are up to 5, and two layers of fp32 sums in another order move them by about 1e-5.
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def registered():
    hal.transformers.register()


def small(kind, implementation="hal", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    auto = transformers.AutoModelForMaskedLM if kind in [*ENCODERS, "mpnet"] else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=implementation).to(DEVICE).eval()


def on_hal_and_eager(model_class, config):
    for name in ("hal", "eager"):
        torch.manual_seed(0)
        yield model_class._from_config(copy.deepcopy(config), attn_implementation=name).to(DEVICE).eval()


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)


def inputs(padding=None):
    tokens = torch.randint(1, 99, (3, LENGTH), generator=torch.Generator().manual_seed(1))
    right = torch.arange(LENGTH) < torch.tensor([[LENGTH], [9], [1]])
    mask = {None: torch.ones_like(right), "right": right, "left": right.flip(1), "both": right.roll(2, 1)}[padding]
    return {"input_ids": tokens.to(DEVICE), "attention_mask": mask.long().to(DEVICE)}


def test_smollm2_generates_the_tokens_of_eager_attention():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="hal")
    except OSError as error:
        pytest.skip(f"{MODEL} is neither cached nor in reach: {error}")
    prompts = tokenizer(["The capital of France is", "Here is a list of the planets, in order:"], padding=True)
    prompts = prompts.convert_to_tensors("pt").to(DEVICE)
    tokens = model.to(DEVICE).generate(**prompts, max_new_tokens=12, do_sample=False)
    model.set_attn_implementation("eager")
    assert tokens.equal(model.generate(**prompts, max_new_tokens=12, do_sample=False))
    assert "Paris" in tokenizer.decode(tokens[0])


@pytest.mark.parametrize("padding", [None, "left", "right", "both"])
@pytest.mark.parametrize("kind", DECODERS + ENCODERS)
def test_logits_are_those_of_eager_attention(kind, padding, monkeypatch):
    monkeypatch.setattr(hal.transformers.patterns, "BLOCK_CELLS", 200)
    batch = inputs(padding)
    with hal.checked():
        logits, expected = (small(kind, name)(**batch).logits for name in ("hal", "eager"))
    assert_close(logits, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", DECODERS)
def test_generation_past_the_window(kind, cache):
    options = {"max_new_tokens": 2 * WINDOW, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    result, expected = (small(kind, name).generate(**inputs("left"), **options) for name in ("hal", "eager"))
    assert result.sequences.equal(expected.sequences)
    assert_close(result.logits, expected.logits)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("kind", DECODERS)
def test_a_prompt_in_two_chunks(kind, padding):
    tokens, mask = inputs(padding).values()
    model = small(kind)
    cache = model(tokens[:, :8], attention_mask=mask[:, :8], use_cache=True).past_key_values
    logits = model(tokens[:, 8:], attention_mask=mask, past_key_values=cache).logits
    expected = small(kind, "eager")(tokens, attention_mask=mask).logits[:, 8:]
    assert_close(logits[mask[:, 8:].bool()], expected[mask[:, 8:].bool()])


def test_cross_attention_to_a_padded_encoder():
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2}
    config = transformers.BartConfig(**sizes, encoder_attention_heads=4, decoder_attention_heads=4)
    model = transformers.BartForConditionalGeneration(config).to(DEVICE).eval()
    batch = inputs("right") | {"decoder_input_ids": inputs()["input_ids"][:, :6]}
    expected = model(**batch).logits
    model.set_attn_implementation("hal")
    assert_close(model(**batch).logits, expected)


@pytest.mark.parametrize("masked", [False, True])
def test_mllamas_cross_attention_is_not_causal(masked):
    rope = {"rope_type": "default", "rope_theta": 1e4}
    sizes = DECODER | {"bos_token_id": 1, "cross_attention_layers": [1], "rope_parameters": rope}
    config = transformers.MllamaTextConfig(**sizes)
    batch = inputs() | {"cross_attention_states": randn(3, 20, 64)}
    if masked:  # the last image tiles are padding
        batch["cross_attention_mask"] = additive(torch.arange(20).expand(3, 1, LENGTH, 20) < 15)
    results = []
    for model in on_hal_and_eager(transformers.MllamaTextModel, config):
        torch.nn.init.ones_(model.layers[1].cross_attn_attn_gate)  # it starts at 0, which hides the layer
        results.append(model(**batch).last_hidden_state)
    assert_close(*results)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize(("kind", "is_causal"), [("llama", False), ("bert", True)])
def test_is_causal_in_the_config_or_the_call(kind, is_causal, padding):
    batch, option = inputs(padding), {"is_causal": is_causal}
    assert_close(*(small(kind, name, **option)(**batch).logits for name in ("hal", "eager")))
    assert_close(*(small(kind, name)(**batch, **option).logits for name in ("hal", "eager")))


@pytest.mark.filterwarnings("ignore:.*bypass transformers' attention interface")
@pytest.mark.parametrize("name", ["CLIPVisionModel", "Phi4MultimodalVisionModel", "SamVisionModel"])
def test_vision_towers(name):
    """Phi-4's layers call themselves causal and are not. SAM looks its attention class up in a dict."""
    model_class = getattr(transformers, name)
    models = on_hal_and_eager(model_class, model_class.config_class(**VISION))
    assert_close(*(model(randn(2, 3, 8, 8)).last_hidden_state for model in models))


@pytest.mark.filterwarnings("ignore:.*bypass transformers' attention interface")
@pytest.mark.parametrize("kind", ["bloom", "mpt", "mpnet", "git"])
def test_a_model_that_computes_attention_itself_gives_eagers_result(kind):
    for batch in (inputs(), inputs("left"), inputs() | {"attention_mask": holed()}):
        assert_close(*(small(kind, name)(**batch).logits for name in ("hal", "eager")))


def test_a_model_that_computes_attention_itself_warns_and_generates():
    with pytest.warns(UserWarning, match="Bloom.* do not run on hal"):
        model = small("bloom")
    options = inputs("left") | {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    assert model.generate(**options).equal(small("bloom", "eager").generate(**options))


def test_a_bias_in_the_mask_raises():
    with pytest.raises(hal.Unsupported, match="cannot add a bias to the scores"):
        small("doge")(**inputs())


def additive(visible):
    return torch.where(visible, 0, torch.finfo(torch.float32).min).to(DEVICE)


def causal():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()[None, None]


@pytest.mark.parametrize("window", [LENGTH, WINDOW])
@pytest.mark.parametrize("padding", [None, "both"])
def test_a_ready_made_mask(padding, window):
    tokens, is_token = inputs(padding).values()
    mask = additive(causal().triu(1 - window) & is_token.bool().cpu()[:, None, None])
    assert_close(*(small("llama", name)(tokens, attention_mask=mask).logits for name in ("hal", "eager")))


def test_a_mask_that_a_layer_edits_in_place():
    def hide_the_first_key(layer, args, kwargs):
        kwargs["attention_mask"][..., 0] = torch.finfo().min

    models = [small("llama", name) for name in ("hal", "eager")]
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_the_first_key, with_kwargs=True)
    assert_close(*(model(**inputs()).logits for model in models))


def mask_for(implementation, **options):
    config = transformers.LlamaConfig(attn_implementation=implementation)
    return transformers.masking_utils.create_causal_mask(
        config, randn(3, LENGTH, 1), inputs("left")["attention_mask"], None, **options
    )


def test_a_mask_with_a_function_of_the_models_own_has_eagers_values():
    def same_block(row, head, query, key):
        return torch.div(query, 4, rounding_mode="trunc") == torch.div(key, 4, rounding_mode="trunc")

    assert mask_for("hal", and_mask_function=same_block).equal(mask_for("eager", and_mask_function=same_block))


def test_a_mask_that_is_only_passed_on_is_never_allocated(monkeypatch):
    expected = small("llama", "eager").generate(**inputs("left"), max_new_tokens=2)
    monkeypatch.delattr(hal.transformers.masks.LazyMask, "materialize")
    options = {"max_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    assert small("llama").generate(**inputs("left"), **options).equal(expected)


def test_an_option_raises_only_if_eager_attention_takes_it(tmp_path, monkeypatch):
    (tmp_path / "modeling_tempered.py").write_text(
        "import torch\n"
        "class Attention(torch.nn.Module): ...\n"
        "def eager_attention_forward(module, query, key, value, attention_mask, temperature=None, **kwargs): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    layer, states = importlib.import_module("modeling_tempered").Attention(), [randn(1, 2, 3, 16)] * 3
    attend = transformers.AttentionInterface()["hal"]
    with pytest.raises(hal.Unsupported, match="cannot honour the temperature that Attention passes"):
        attend(layer, *states, None, temperature=2.0)
    out, _ = attend(layer, *states, None, temperature=None, use_cache=True)
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(*states).transpose(1, 2))


def test_fp64_raises():
    with pytest.raises(hal.Unsupported, match=r"got torch\.float64"):
        small("llama").cpu().double()(inputs()["input_ids"].cpu())


def holed():
    return inputs()["attention_mask"].index_fill(1, torch.tensor([3], device=DEVICE), 0)


def test_sequences_packed_into_one_row():
    packed = {"position_ids": torch.arange(LENGTH, device=DEVICE)[None] % 7, "use_cache": False}
    assert_close(*(small("llama", name)(inputs()["input_ids"], **packed).logits for name in ("hal", "eager")))


@pytest.mark.parametrize("padding", [0, 3])
def test_llama_4s_chunks(padding):
    sizes = DECODER | {"num_hidden_layers": 4, "intermediate_size_mlp": 32, "num_local_experts": 2}
    config = transformers.Llama4TextConfig(**sizes, attention_chunk_size=8)
    tokens = torch.randint(1, 99, (2, 20), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(20) >= torch.tensor([[0], [padding]])).to(tokens)}
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    models = list(on_hal_and_eager(transformers.Llama4ForCausalLM, config))
    assert_close(*(model(**batch).logits for model in models))
    assert_close(*(model.generate(**batch, **options).logits for model in models))


def test_gemma_3s_image_tokens_see_each_other():
    text = DECODER | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=VISION, mm_tokens_per_image=4, image_token_index=98
    )
    tokens = inputs()["input_ids"].clamp(max=97)
    tokens[0, 2:6] = tokens[0, 7:11] = tokens[1, 10:] = 98
    batch = {"input_ids": tokens, "token_type_ids": (tokens == 98).long(), "pixel_values": randn(3, 3, 8, 8)}
    results = []
    for model in on_hal_and_eager(transformers.Gemma3ForConditionalGeneration, config):
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # it starts at 0
        results.append(model(**batch).logits)
    assert_close(*results)
    assert not torch.allclose(results[1], model(**batch | {"token_type_ids": 0 * tokens}).logits, atol=1e-2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"attention_mask": holed()}, "at row 0, query 4, it has a hole"),
        (lambda: {"attention_mask": randn(3, 1, LENGTH, LENGTH)}, "cannot add a bias"),
        (lambda: {"attention_mask": causal().to(DEVICE)}, "only in floating point"),
        (lambda: {"attention_mask": additive(causal()[..., :5])}, "cannot apply an attention mask of shape"),
        (lambda: {"attention_mask": additive(torch.cat([causal(), causal().mT] * 2, 1))}, "differs between heads"),
        (lambda: {"attention_mask": additive(causal().tril(-1)) * 2}, "-inf for a query that sees no key"),
        (lambda: {"cu_seq_lens_q": torch.tensor([0, 7, LENGTH])}, "cannot honour the cu_seq_lens_q"),
        (lambda: {"output_attentions": True}, "output_attentions"),
    ],
)
def test_what_hal_cannot_express_raises(arguments, message):
    with pytest.raises(hal.Unsupported, match=message):
        small("llama")(inputs()["input_ids"], **arguments())


def test_training_raises():
    with pytest.raises(hal.Unsupported, match="no attention dropout"):
        small("llama", attention_dropout=0.1).train()(**inputs())
    logits = small("llama").train()(**inputs()).logits
    with pytest.raises(hal.Unsupported, match="no gradients"):
        logits.sum().backward()


def test_transformers_is_imported_only_by_register(fresh_python):
    code = "import sys, hal; hal.transformers.register; print('transformers' in sys.modules)"
    assert fresh_python("-c", code).strip() == "False"
