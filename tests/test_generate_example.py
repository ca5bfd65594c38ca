"""The example engine generates what transformers does."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import hal

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=6, num_key_value_heads=2, initializer_range=0.2, eos_token_id=None
    )
    return transformers.LlamaForCausalLM(config).to(hal.get_backend().device).eval()


def test_chunked_prompts_and_reused_pages_give_the_tokens_of_transformers(example, model):
    torch.manual_seed(1)
    requests = [example["Request"](torch.randint(99, (n,)).tolist(), 6) for n in (37, 1, 20, 50, 9)]
    engine = example["Engine"](hal.get_backend(), model, cache_tokens=96, step_tokens=12)
    with hal.checked():
        assert len(list(engine.generate(requests))) == len(requests)
    assert sorted(engine.free_pages) == list(range(engine.caches[0].pages))
    for request in requests:
        expected = model.generate(torch.tensor([request.prompt], device=model.device), max_new_tokens=6)
        assert request.prompt + request.answer == expected[0].tolist()


def test_a_request_that_can_never_fit_is_refused(example, model):
    engine = example["Engine"](hal.get_backend(), model, cache_tokens=16)
    with pytest.raises(ValueError, match="longer than the whole cache"):
        list(engine.generate([example["Request"]([1] * 500, 1)]))


def test_the_script_answers_a_question(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["generate.py", "What is the capital of France?", "--max-new-tokens", "10"])
    try:
        example["main"]()
    except OSError as error:
        pytest.skip(f"{example['MODEL']} is neither cached nor in reach: {error}")
    assert "Paris" in capsys.readouterr().out
