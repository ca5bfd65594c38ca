"""`python -m benchmarks.engine`, on a tiny model. vLLM's default here is its Triton backend, interpreted."""

import dataclasses
import json
import multiprocessing

import pytest
import torch

from benchmarks.engine import __main__ as benchmark
from benchmarks.engine import models, process, workloads
from tests.vllm_plugin.conftest import ON_A_CPU

SIZES = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 16000}


@pytest.fixture
def tiny(engine, monkeypatch):
    """The engines are forked, so they inherit these settings and those of `engine`."""
    llama = models.MODELS["llama"]
    config = llama.config | SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setitem(models.MODELS, "llama", dataclasses.replace(llama, config=config, cache_gib=0.004))
    monkeypatch.setattr(process, "PROCESSES", multiprocessing.get_context("fork"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))  # the Triton backend asks
    monkeypatch.setattr(models, "SETTINGS", models.SETTINGS | ON_A_CPU | {"max_model_len": 640, "block_size": 16})
    small = {
        "PROMPTS": [workloads.Prompt(4, cached=16)],
        "DECODES": [workloads.Decode(2, 4, shared=16)],
        "PROMPT_RUNS": 2,
        "DECODE_RUNS": 2,
        "STEPS_PER_RUN": 1,
        "SCORED_PROMPTS": [20],
        "SCORED_TOKENS": 2,
    }
    for name, value in small.items():
        monkeypatch.setattr(workloads, name, value)


def test_the_tables(tiny, tmp_path, capfd):
    assert benchmark.main(["llama:no_such_format", "llama", "--json", str(tmp_path / "results.json")]) == 1
    (printed, log), results = capfd.readouterr(), json.loads((tmp_path / "results.json").read_text())
    assert results["failures"] == ["llama:no_such_format: the engine on vLLM's default ended with an error"], log
    assert "random weights, cache auto: HAL against TRITON_ATTN" in printed
    assert "speed-up: geometric mean" in printed

    times, (ours,), (triton,) = (table["rows"] for table in results["tables"])
    assert [row["workload"] for row in times] == ["prompt of 4 on 16 cached", "decode 2 x 4 on 16 shared"]
    assert all(row["speed-up"] == row["vLLM µs"] / row["hal µs"] for row in times)
    assert (ours.pop("backend"), triton.pop("backend")) == ("HAL", "TRITON_ATTN")
    assert len(ours) == 4 and max(ours.values()) < 0.1
    assert not any(triton.values())  # the same backend on the same weights


def test_an_unknown_model_is_refused(capsys):
    with pytest.raises(SystemExit):
        benchmark.main(["gpt:fp8"])
    assert "MODEL must be one of ['llama', 'lite', 'v32', 'v4', 'qwen'], got ['gpt']" in capsys.readouterr().err
