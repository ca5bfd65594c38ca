"""The generated pages are those of today's code, and follow it when it changes."""

import dataclasses
import inspect

import pytest

import hal
import hal_cuda
from hal import hookspecs
from hal.ops import OPERATIONS
from hal_cuda import platform
from scripts.pages import PAGES, operations, support


@pytest.fixture(autouse=True)
def real_devices(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_page_is_current(path):
    assert path.read_text(encoding="utf-8") == PAGES[path](), "run scripts/generate-docs"


def test_the_reference_has_every_paragraph_of_every_hook():
    page = operations.page()
    hooks = [hook for hook in vars(hookspecs).values() if hasattr(hook, "hal_spec")]
    assert len(hooks) > len(OPERATIONS)
    for hook in hooks:
        assert inspect.getdoc(hook) in page


@pytest.mark.parametrize("op", OPERATIONS)
def test_each_option_is_an_argument_or_explained(op):
    arguments = inspect.signature(getattr(hal.Backend, op)).parameters
    assert [
        name for name in OPERATIONS[op].options if name not in arguments and f"`{name}`" not in hookspecs.__doc__
    ] == []


def test_a_new_kernel_gets_its_row_whatever_this_machine_lacks(monkeypatch):
    def requires(device):
        yield from platform.needs_packages("cuda", "not_installed")
        yield from platform.needs_gpu(device, 103)

    declare = hal.kernel("pack_topk", backend="cuda", name="new", preference=hal.Preference.BEST, requires=requires)
    monkeypatch.setattr(hal_cuda, "new", declare(lambda call: None), raising=False)
    assert "| `pack_topk` | `new` | sm103, sm110, sm120, sm121 | 1 | none | no | no |" in support.page()


def test_an_option_that_a_kernel_drops_shows(monkeypatch):
    fewer = dataclasses.replace(hal_cuda.per_row.hal_kernel, options=frozenset(["ends", "starts", "stable"]))
    monkeypatch.setattr(hal_cuda.per_row, "hal_kernel", fewer)
    assert "all but `next_n`, `order`" in support.page()
