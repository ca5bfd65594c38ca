import pytest

from hal_conformance.plan import Selection, plan


@pytest.fixture
def judge():
    """The outcome of one case on one kernel."""

    def judge(registry, backend, kernel, case, op="topk"):
        [job] = [job for job in plan(registry, Selection(backend, op, kernel, case)) if job.case.name == case]
        return job.judge()

    return judge
