"""`hal tune`."""

import json

import pytest

from hal import cli

CONFIG = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}


@pytest.fixture
def tune(planted, install, tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def tune(*flags):
        install("planted", planted.plugin)
        status = cli.main(["tune", str(config), "--backend", "reference", "--max-batch", "8", *flags])
        return status, capsys.readouterr()

    return tune


def test_shows_progress_and_then_the_times_before_and_after(planted, tune):
    planted.kernel("small", lambda call: 0.25 * len(call.batch))
    status, printed = tune()
    words = " ".join(printed.out.split())
    assert status == 0
    assert "Tuning decode" in printed.err and "100%" in printed.err
    assert "1 1 64 1 torch small 1000000.0 250000.0 4.00x 2 2 64 1 torch small 1000000.0 500000.0 2.00x" in words
    assert "keeps torch at 2 of 4 sizes" in words
    assert "changed the kernel of 4 of 8 calls" in words


def test_a_wrong_kernel_sets_the_status(planted, tune):
    planted.kernel("wrong", 0.1, lambda call: call.out.zero_())
    status, printed = tune()
    assert status == 1
    assert "wrong failed, and now runs only by name: out: expected" in printed.out


def test_prints_json(planted, tune):
    planted.pair()
    status, printed = tune("--json", "--kernel", "large")
    report = json.loads(printed.out)
    measured, _with_a_shared_prefix = report["calls"].values()
    assert (status, report["format_version"], report["skipped"]) == (0, 1, {"decode small": "was not named"})
    assert [(timing["size"]["sequences"], *timing["faster"]) for timing in measured["timings"]] == [
        (1, "large"),
        (8, "large"),
    ]


def test_refuses_an_unknown_kernel(planted, tune):
    planted.pair()
    status, printed = tune("--kernel", "typo")
    assert status == 2
    assert "kernels must list some of ['large', 'small', 'torch']" in printed.err
