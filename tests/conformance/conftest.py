import pytest

from hal_conformance.plan import Selection, plan


@pytest.fixture
def judge():
    """The outcome of one top-k case on one kernel."""

    def judge(registry, backend, kernel, case):
        [job] = [job for job in plan(registry, Selection(backend, "topk", kernel, case)) if job.case.name == case]
        return job.judge()

    return judge
