"""The serving trace catches a warmup that forgets something, and is as varied as it claims."""

import pytest
import torch

import hal
from hal_conformance.outcome import Status
from hal_conformance.plan import Selection, plan
from hal_conformance.warmup import cases, wrong


def judge(name, plugin):
    (item,) = plan(hal.Registry({name: plugin}), Selection(name, "warmup", case="short-trace-gpt-oss-20b"))
    return item.judge()


def test_a_warmup_that_forgets_nothing_passes():
    assert judge("careful", wrong.plugin("careful", lambda key: False)).status is Status.PASSED


@pytest.mark.parametrize("fault", wrong.FAULTS)
def test_a_forgetful_warmup_fails(fault):
    status, reason = judge(fault, wrong.plugin(fault, wrong.FAULTS[fault]))
    assert status is Status.FAILED
    assert reason.startswith(f"{cases.CLAUSE}: in call ")


def test_a_compiler_without_a_warmup_fails():
    plugin = wrong.plugin("hookless", lambda key: False)
    del plugin.warmup
    assert judge("hookless", plugin).reason.startswith(cases.CLAUSE)


def test_a_triton_compilation_that_its_plugin_does_not_report_fails(acme):
    triton = pytest.importorskip("triton")

    @hal.kernel("write_kv", backend="acme", name="secretive")
    def write_kv(call):
        triton.knobs.compilation.listener(src=acme.plugin, cache_hit=False)  # as `triton.compile` does

    acme.plugin.name, acme.plugin.write_kv = "write_rows", write_kv
    assert "Triton compiled write_rows unknown to frozen()" in judge("acme", acme.plugin).reason


@pytest.mark.parametrize("preset", ["glm-5", "kimi-k3", "gpt-oss-20b"])
def test_the_trace_has_every_operation_and_the_awkward_sizes(preset):
    spec, platform = cases.spec_of(preset), hal.get_backend("reference").platform
    calls = list(cases.calls_of(preset, spec, platform, torch.device("meta"), cases.CALLS))
    assert {call.op for call in calls} == set().union(*spec.samplers())
    batches = [argument for call in calls for argument in call.args if isinstance(argument, hal.Batch)]
    assert {len(batch) for batch in batches} >= {1, 2, 15, 16, 17, 65, 512}
    assert {batch.page_table.shape[1] for batch in batches} >= {1, 2, 15, 16, 17, 65}
    assert any(batch.kv_lens.storage_offset() == 1 for batch in batches)
