"""Models of transformers give the same results on hal as on their own eager attention, or raise."""

import functools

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
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": DECODER | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "bert": SMALL,
    "modernbert": SMALL | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = ["llama", "gemma2", "gpt_oss"]

# Logits here are up to 5, and two layers of fp32 sums in another order move them by about 1e-5.
assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def registered():
    hal.transformers.register()


def small(kind, implementation="hal", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    auto = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModelForMaskedLM
    return auto.from_config(config, attn_implementation=implementation).to(DEVICE).eval()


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
@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_are_those_of_eager_attention(kind, padding, monkeypatch):
    monkeypatch.setattr(hal.transformers.masks, "BLOCK_CELLS", 200)
    batch = inputs(padding)
    with hal.checked():
        logits, expected = (small(kind, name)(**batch).logits for name in ("hal", "eager"))
    is_token = batch["attention_mask"].bool()
    assert logits.isfinite().all()
    assert_close(logits[is_token], expected[is_token])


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


def holed():
    return inputs()["attention_mask"].index_fill(1, torch.tensor([3], device=DEVICE), 0)


def packed():
    return torch.arange(LENGTH, device=DEVICE)[None] % 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"attention_mask": holed()}, "at row 0, query 4, it has a hole"),
        (lambda: {"attention_mask": torch.randn(3, 1, LENGTH, LENGTH, device=DEVICE)}, "ready-made attention mask"),
        (lambda: {"position_ids": packed(), "use_cache": False}, "at row 0, query 7, .* packed"),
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
