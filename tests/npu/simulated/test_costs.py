"""What the presets' layers ask of the card, as counts."""

from pathlib import Path

import pytest

import hal
from ascend_simulator import costs, graphs, runtime

pytestmark = pytest.mark.usefixtures("only_on_a2")

PAGE = Path(__file__).parents[3] / "docs" / "ascend.md"
# A window takes one more operator, to pick its pages. CANN has no soft cap, so Gemma 2 runs on `capped`.
OPERATORS = dict.fromkeys(hal.ModelSpec.PRESETS, 6) | {"gpt-oss-20b": 7, "gemma-2-9b": 38}


def test_the_page_has_todays_counts_and_none_on_the_ai_cpu(backend):
    table = costs.table(backend)
    assert table in PAGE.read_text()
    header, _, *rows = (line.split(" | ") for line in table.splitlines())
    assert {cell for row in rows for name, cell in zip(header, row, strict=True) if name == "AI CPU"} == {"0"}


@pytest.mark.parametrize("preset", [preset for preset in OPERATORS if preset not in ("deepseek-v3.2", "glm-5")])
def test_a_decode_takes_few_operators_and_a_graph_one_more(backend, preset):
    _, calls = next(costs.layers(backend, preset, costs.DECODE))
    call = calls.get("decode") or calls["mla_decode"]
    assert costs.cost_of(call).operators == OPERATORS[preset]
    assert costs.operators_in_a_graph(backend, call) == OPERATORS[preset] + 1


def test_the_default_indexer_fills_the_workspace_with_each_step(backend):
    layer, step = hal.Indexer(64, 128, 2048), costs.Step(1, 16384, 131072)
    call = costs.indexer(backend, layer, step)["indexer_topk"]
    with graphs.computing_nothing(), runtime.tracing() as trace:
        call()
    products = step.queries * step.keys * layer.heads * 4
    assert (
        products / backend.workspace_bytes < trace.count("aclnnBatchMatMul") < 2.5 * products / backend.workspace_bytes
    )
