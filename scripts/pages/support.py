"""The support table: what the built-in kernels declare, and on which devices they agree to run."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from unittest import mock

import torch

import hal
import hal_cuda.libraries
import hal_cuda.platform
import hal_npu.platform
from hal.ops import OPERATIONS
from hal.plugins import BUILT_IN
from scripts.pages import markdown
from scripts.pages.operations import NAMES

INTRODUCTION = """\
What the built-in kernels declare. That a kernel accepts a device does not mean that it has run on one: the
[README](../README.md#what-has-run-where) says what has. `hal info` shows what this machine lacks for each.

- **Chosen** is its rank in the automatic choice. The first one that takes a call runs it. `hal tune` can promote any
  kernel, also one that runs only by name.
- **Options** are those of the [operation](operations.md#all-operations) that it honours. It may still decline a call
  for its sizes, dtypes or strides, and `backend.explain` then says why.
- **Graphs**: it can be captured, and replayed with new lengths. One that needs *host lengths* takes only batches that
  have them, and is captured only inside `backend.recording()`.
- **Invariant**: it claims that a row's bits do not depend on the rest of the batch. An operation with the argument
  `batch_invariant` needs that set. Attention then also gives a token the same bits in a prompt and in a decode."""

DEFAULTS = """\
This is what runs without [tuning](tuning.md), with the first choice first. `flash_attn_2` runs only if
[it is installed](tuning.md#libraries-on-cuda). *Only compiled* means that nothing has run on such a GPU: our own
kernels compile for it, and the libraries have run through `hal` only on sm90. *Has run* does not cover every kernel:
see the [README](../README.md#what-has-run-where). sm110 needs Triton 3.7 or later."""

META = torch.device("meta")
FAMILIES = ("attention", "top-k", "the rest")


def page() -> str:
    with mock.patch.object(hal_cuda.libraries, "version", return_value="newest"):  # whatever this machine has
        return markdown.document("Support", _blocks())


def _blocks() -> Iterator[str]:
    backends = {plugin.removeprefix("hal_"): _kernels(plugin) for plugin in BUILT_IN}
    yield INTRODUCTION
    yield markdown.table(["Operation", *(f"[`{name}`](#{name})" for name in backends)], _overview(backends))
    for name, kernels in backends.items():
        yield f"## `{name}`"
        if name in DEVICES:
            yield f"The devices are {', '.join(DEVICES[name][0])}."
        if name == "cuda":
            yield DEFAULTS
            header = ["Architecture", "Attention", "Top-k", "The rest", "Status", "Also through `hal tune`"]
            yield markdown.table(header, _architectures(kernels))
        header = ["Operation", "Kernel", "Devices", "Chosen", "Options", "Graphs", "Invariant"]
        yield markdown.table(header, (_row(kernel, kernels) for kernel in kernels))


def _kernels(plugin: str) -> list[hal.Kernel]:
    """By operation, and within one the preferred first."""
    functions = vars(importlib.import_module(plugin)).values()
    kernels = [function.hal_kernel for function in functions if hasattr(function, "hal_kernel")]
    return sorted(kernels, key=lambda kernel: (NAMES.index(kernel.op), -_highest(kernel), kernel.name))


def _highest(kernel: hal.Kernel) -> int:
    return hal.Preference.BEST + 1 if callable(kernel.preference) else kernel.preference


def _overview(backends: Mapping[str, Sequence[hal.Kernel]]) -> Iterator[list[str]]:
    for op in NAMES:
        cells = (markdown.names(kernel.name for kernel in kernels if kernel.op == op) for kernels in backends.values())
        yield [f"[`{op}`](operations.md#{op})", *cells]


def _architectures(kernels: Sequence[hal.Kernel]) -> Iterator[list[str]]:
    """Yield a row for each group of architectures that have the same defaults."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, gpu in hal_cuda.platform.GPUS.items():
        usable = [kernel for kernel in kernels if name in _accepted(kernel)]
        defaults = [kernel for kernel in usable if _is_automatic(kernel, name)]
        cells = (_names(kernel for kernel in defaults if _family(kernel) == family) for family in FAMILIES)
        status = "has run" if gpu.arch in hal_cuda.platform.RUN_ON else "only compiled"
        others = _names(kernel for kernel in usable if kernel not in defaults and kernel.name != "torch")
        groups.setdefault((*cells, status, others), []).append(name)
    return ([", ".join(names), *cells] for cells, names in groups.items())


def _family(kernel: hal.Kernel) -> str:
    if kernel.op in ("chunked_prefill", "decode", "mla_prefill", "mla_decode", "sparse_mla", "compressed_attention"):
        return "attention"
    return "top-k" if kernel.op in ("topk", "merge_topk") else "the rest"


def _names(kernels: Iterable[hal.Kernel]) -> str:
    return markdown.names(dict.fromkeys(kernel.name for kernel in sorted(kernels, key=lambda k: -_highest(k))))


def _is_automatic(kernel: hal.Kernel, gpu: str) -> bool:
    with hal_cuda.platform.targeting(hal_cuda.platform.GPUS[gpu]):
        return not kernel.not_automatic(META)


def _row(kernel: hal.Kernel, kernels: Sequence[hal.Kernel]) -> list[str]:
    graphs = "with host lengths" if kernel.needs_host_lengths else "yes"
    return [
        f"`{kernel.op}`",
        f"`{kernel.name}`",
        _devices(kernel),
        _rank(kernel, [rival for rival in kernels if rival.op == kernel.op]),
        _options(kernel),
        graphs if kernel.graph_safe else "no",
        "yes" if kernel.batch_invariant else "no",
    ]


def _rank(kernel: hal.Kernel, rivals: Sequence[hal.Kernel]) -> str:
    if kernel.only_by_name:
        gpus = [gpu for gpu in hal_cuda.platform.GPUS if _is_automatic(kernel, gpu)]
        return f"before `triton` on {', '.join(gpus)}" if gpus else "only by name"
    if callable(kernel.preference):
        return "where it pays"
    if not kernel.is_always_automatic:
        return "only by name"
    fixed = [rival.preference for rival in rivals if rival.is_always_automatic and not callable(rival.preference)]
    return str(1 + sum(preference > kernel.preference for preference in fixed))


def _options(kernel: hal.Kernel) -> str:
    lacking = [option for option in OPERATIONS[kernel.op].options if option not in kernel.options]
    if not lacking:
        return "all"
    return f"all but {markdown.names(lacking)}" if kernel.options else "none"


def _devices(kernel: hal.Kernel) -> str:
    if kernel.backend not in DEVICES:
        return "any"
    accepted = _accepted(kernel)
    return "all" if len(accepted) == len(DEVICES[kernel.backend][0]) else ", ".join(accepted)


def _accepted(kernel: hal.Kernel) -> list[str]:
    names, objections_to = DEVICES[kernel.backend]
    objections = {name: set(objections_to(kernel, name)) for name in names}
    about_this_machine = set.intersection(*objections.values())  # such as a package that is not installed
    return [name for name in names if objections[name] == about_this_machine]


def _objections_to_gpu(kernel: hal.Kernel, name: str) -> list[str]:
    with hal_cuda.platform.targeting(hal_cuda.platform.GPUS[name]):
        return kernel.unavailable(META)


def _objections_to_npu(kernel: hal.Kernel, name: str) -> list[str]:
    with mock.patch.object(hal_npu.platform, "family", return_value=name):
        return kernel.unavailable(META)


DEVICES: Mapping[str, tuple[Sequence[str], Callable[[hal.Kernel, str], list[str]]]] = {
    "cuda": (list(hal_cuda.platform.GPUS), _objections_to_gpu),
    "npu": (list(hal_npu.platform.FAMILIES), _objections_to_npu),
}
