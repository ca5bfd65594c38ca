"""The list of operations, and which of their cases run on which kernels."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

import hal
from hal_conformance import (
    attention,
    attn_res,
    candidates,
    chunked_kda,
    compress_kv,
    compressed_attention,
    conv,
    find_prefixes,
    indexer,
    merge_attention,
    mla,
    recurrent_kda,
    topk,
    warmup,
    write_kv,
    write_latent,
)
from hal_conformance.harness.case import Case
from hal_conformance.harness.context import AUTOMATIC, Target
from hal_conformance.harness.item import TestItem
from hal_conformance.harness.op_info import OpInfo
from hal_conformance.harness.selection import Names, Selection, admits, contains, listed
from hal_conformance.outcome import CannotRun

__all__ = ["CASES", "OPS", "Selection", "TestItem", "left_out", "omissions", "plan"]

_PACKAGES = (
    topk,
    candidates,
    attention,
    find_prefixes,
    merge_attention,
    mla,
    compressed_attention,
    compress_kv,
    indexer,
    write_kv,
    write_latent,
    attn_res,
    recurrent_kda,
    chunked_kda,
    conv,
    warmup,  # last, since every compilation after a warmup logs a warning
)
OPS: Mapping[str, OpInfo] = {info.name: info for package in _PACKAGES for info in package.OPS}


class _Cases(Mapping[str, Sequence[Case]]):
    """Each operation's cases. They are built on first use, which is slow and imports Hypothesis."""

    def __getitem__(self, op: str) -> Sequence[Case]:
        from hal_conformance.fused import cases as fused

        return (*OPS[op].load_cases(), *fused.CASES.get(op, ()))

    def __iter__(self) -> Iterator[str]:
        return iter(OPS)

    def __len__(self) -> int:
        return len(OPS)


CASES = _Cases()


def plan(registry: hal.Registry, selection: Selection) -> list[TestItem]:
    """Return the selected test items, ordered by case, so that all kernels share a case's inputs and oracle result."""
    _must_exist("op", selection.op, OPS)
    ops = [op for op in OPS if admits(selection.op, op)]
    targets = _targets(registry, selection, ops)
    for pattern in listed(selection.case):
        if not any(selection._replace(case=pattern).takes_case(case.name) for op in ops for case in CASES[op]):
            raise CannotRun(f"no case {'is named' if selection.exact else 'has a name that contains'} {pattern!r}")
    items = [
        TestItem(OPS[op], target, case, asked_by_name=bool(selection.kernel), asked_by_case=bool(selection.case))
        for op in ops
        for case in (OPS[op].quick_sample(CASES[op]) if selection.quick else CASES[op])
        if selection.takes_case(case.name)
        for target in targets
        if target.op == op and not contains(f"{target}/{case.name}", selection.skip)
    ]
    if not items:
        raise CannotRun("no case is left: the options rule each other out")
    return items


def left_out(items: Sequence[TestItem]) -> list[str]:
    """Return the names of the items that the same backends have and the selection left out."""
    backends = {item.target.backend.name: item.target.backend for item in items}
    taken = set(map(str, items))
    names = (
        f"{name}/{op}/{kernel}/{case.name}"
        for name, backend in backends.items()
        for op, cases in CASES.items()
        for kernel in _kernels(backend, op, Selection())
        for case in cases
    )
    return [name for name in names if name not in taken]


def omissions(registry: hal.Registry, selection: Selection) -> Iterator[str]:
    """Yield a line for each backend that is not available and each plugin that did not load."""
    for info in registry.list_backends():
        if not info.available and admits(selection.backend, info.name):
            yield f"backend {info.name} is not available: {info.reason}"
    for failure in registry.failures:
        yield f"plugin {failure.plugin} did not load: {failure.reason}"


def _targets(registry: hal.Registry, selection: Selection, ops: list[str]) -> list[Target]:
    infos = registry.list_backends()
    _must_exist("backend", selection.backend, [info.name for info in infos])
    infos = [info for info in infos if admits(selection.backend, info.name)]
    names = [kernel.name for info in infos for kernel in info.kernels if kernel.op in ops]
    _must_exist("kernel", selection.kernel, dict.fromkeys([*names, AUTOMATIC]))

    targets = [
        Target(registry, backend, op, kernel)
        for backend in _backends(registry, selection, infos)
        for op in ops
        for name, kernel in _kernels(backend, op, selection).items()
        if admits(selection.kernel, name)
    ]
    for name in listed(selection.kernel):
        named = [target for target in targets if target.name == name]
        if all(target.unavailable for target in named):
            reasons = [f"on backend {target.backend.name}: {target.unavailable}" for target in named]
            raise CannotRun("\n".join([f"kernel {name} cannot run here", *reasons]))
    return targets


def _backends(registry: hal.Registry, selection: Selection, infos: list[hal.BackendInfo]) -> Iterator[hal.Backend]:
    """Yield the backends to test. One that cannot run is skipped, or is an error if the user named it."""
    device = _device(selection.device) if selection.device else None
    for info in infos:
        if selection.backend and not info.available:
            raise CannotRun(f"backend {info.name} cannot run here")
        if not info.available:
            continue
        takes = registry.get_backend(info.name).platform.device_type
        if selection.backend or device is None or takes in (None, device.type):
            yield registry.get_backend(info.name, device=device)


def _device(name: str) -> torch.device:
    with contextlib.suppress(RuntimeError):
        if (device := torch.device(name)).type != "meta":
            return device
    raise CannotRun(f"the device must be one that torch computes on, such as cpu or cuda:1, got {name!r}")


def _kernels(backend: hal.Backend, op: str, selection: Selection) -> dict[str, hal.Kernel | None]:
    kernels: dict[str, hal.Kernel | None] = {kernel.name: kernel for kernel in backend.kernels if kernel.op == op}
    # Where the reference has one kernel, its automatic choice would only repeat that kernel's calls.
    if backend.name != "reference" or len(kernels) != 1 or AUTOMATIC in listed(selection.kernel):
        kernels.setdefault(AUTOMATIC)
    return kernels


def _must_exist(what: str, names: Names, known: Collection[str]) -> None:
    for name in listed(names):
        if name not in known:
            raise CannotRun(f"there is no {what} {name!r}: take one of {', '.join(known)}")
