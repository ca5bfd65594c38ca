"""Show the backends, their devices and their kernels, and why any is unavailable."""

import argparse
import collections
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

import hal
from hal.cli import output
from hal.errors import summarize
from hal.kernels.declarations import ask
from hal.text import plain

FORMAT_VERSION = 1
OPS_WIDTH = 48  # of the table's first column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(args: argparse.Namespace) -> int:
    report = {
        "format_version": FORMAT_VERSION,
        "versions": output.versions(),
        "backends": [_backend(info) for info in hal.list_backends()],
        "plugin_failures": [vars(failure) for failure in hal.default_registry().failures],
    }
    (output.print_json if args.json else show)(report)
    return 0


def _backend(info: hal.BackendInfo) -> dict[str, Any]:
    reason, execution, devices, advice = info.reason, None, {}, []
    if info.available:
        try:
            backend = hal.get_backend(info.name)
            devices = {str(device): str(backend.platform.device_name(device)) for device in _devices(backend.device)}
            execution = backend.platform.execution
            advice = [line for device in devices for line in ask(backend.platform.advice, torch.device(device))]
        except hal.InvalidInput:
            raise
        except Exception as error:  # a broken driver or plugin is what this command is run to find
            reason = f"listing its devices raised {summarize(error)}"
    return {
        "name": info.name,
        "available": reason is None,
        "reason": reason,
        "execution": execution,
        "caveat": info.caveat,
        "devices": devices,
        "advice": list(dict.fromkeys(advice)),
        "kernels": [_kernel(kernel, list(devices)) for kernel in info.kernels],
    }


def _devices(kind: torch.device) -> list[torch.device]:
    if kind.type == "cpu":
        return [kind]
    return [torch.device(kind.type, index) for index in range(torch.get_device_module(kind).device_count())]


def _kernel(kernel: hal.Kernel, devices: Sequence[str]) -> dict[str, Any]:
    reasons = {device: kernel.unavailable(torch.device(device)) for device in devices}
    runs_on = [device for device in devices if not reasons[device]]
    return {
        "op": kernel.op,
        "name": kernel.name,
        "runs_on": runs_on,
        "unavailable": {device: against for device, against in reasons.items() if against},
        "automatic": kernel.is_always_automatic or any(not kernel.not_automatic(torch.device(at)) for at in runs_on),
        "slow_start": kernel.slow_to_start() if runs_on else [],
        "options": sorted(kernel.options),
        "graph_safe": kernel.graph_safe,
        "batch_invariant": kernel.batch_invariant,
    }


def show(report: dict[str, Any]) -> None:
    """Print a line for each backend, the operations' kernels, and each reason against a kernel once."""
    console = output.console()
    available = [backend for backend in report["backends"] if backend["available"]]
    console.print(plain(", ".join(f"{name} {version}" for name, version in report["versions"].items())), soft_wrap=True)
    for backend in report["backends"]:
        console.print(plain(backend["name"], "bold"), _state(backend), sep=": ", soft_wrap=True)
    console.print(_kernel_table(available))
    for note in itertools.chain.from_iterable(map(_notes, available)):
        console.print(plain(note, "yellow"), soft_wrap=True)
    for backend in available:
        for line in backend["advice"]:
            console.print(plain(f"{backend['name']}: {line}", "bold"), soft_wrap=True)
    for failure in report["plugin_failures"]:
        console.print(plain(f"plugin {failure['plugin']} did not load: {failure['reason']}", "red"), soft_wrap=True)


def _state(backend: dict[str, Any]) -> Text:
    if not backend["available"]:
        aside = f" ({backend['caveat']})" if backend["caveat"] else ""
        return plain(f"unavailable: {backend['reason']}{aside}", "yellow")
    how = "available" if backend["execution"] == "native" else backend["execution"]
    if backend["caveat"]:
        how += f"; {backend['caveat']},"
    return plain(f"{how} on {', '.join(_device_ranges(backend['devices']))}", "green")


def _device_ranges(names: Mapping[str, str]) -> Iterator[str]:
    """Yield each run of devices with the same name, such as "cuda:0 to cuda:7 (NVIDIA H100)"."""
    for name, (first, *others) in itertools.groupby(names, names.__getitem__):
        devices = f"{first} to {others[-1]}" if others else first
        yield devices if name == devices else f"{devices} ({name})"


def _kernel_table(backends: Sequence[dict[str, Any]]) -> Table:
    """Return the kernels that can run, with a column for each backend. Operations with the same ones share a row."""
    backends = sorted(backends, key=lambda backend: backend["name"] != "reference")  # its column is the narrowest
    kernels = [kernel for backend in backends for kernel in backend["kernels"]]
    has_marks = any(kernel["runs_on"] and not kernel["automatic"] for kernel in kernels)
    table = Table(box=None, pad_edge=False)
    for header in ("op (* only by name)" if has_marks else "op", *(backend["name"] for backend in backends)):
        table.add_column(plain(header), overflow="fold")
    ops_by_row = collections.defaultdict(list)
    for op in sorted({kernel["op"] for kernel in kernels}):
        ops_by_row[tuple(_usable_kernels(backend, op) or "-" for backend in backends)].append(op)
    for row, ops in ops_by_row.items():
        table.add_row(plain(textwrap.fill(" ".join(ops), OPS_WIDTH)), *map(plain, row))
    return table


def _usable_kernels(backend: dict[str, Any], op: str) -> str:
    kernels = [kernel for kernel in backend["kernels"] if kernel["op"] == op and kernel["runs_on"]]
    kernels.sort(key=lambda kernel: (not kernel["automatic"], kernel["name"]))
    return " ".join(kernel["name"] + ("" if kernel["automatic"] else "*") for kernel in kernels)


def _notes(backend: dict[str, Any]) -> Iterator[str]:
    """Yield why kernels are unavailable or slow to start. Kernels with the same reasons share a line."""
    ops_by_note: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for kernel in backend["kernels"]:
        if note := _note(kernel):
            ops_by_note[note][kernel["name"]].append(kernel["op"])
    counts = collections.Counter(kernel["name"] for kernel in backend["kernels"])
    for note, ops_by_name in ops_by_note.items():
        # Kernels of several operations may have one name. The operations are listed unless the note is about them all.
        names = [
            name if len(ops) == counts[name] else f"{name} ({', '.join(ops)})" for name, ops in ops_by_name.items()
        ]
        yield f"{backend['name']} {', '.join(sorted(names))}: {note}"


def _note(kernel: dict[str, Any]) -> str:
    if not kernel["unavailable"]:
        return "; ".join(kernel["slow_start"])
    reasons = dict.fromkeys(reason for reasons in kernel["unavailable"].values() for reason in reasons)
    where = f" on {', '.join(kernel['unavailable'])}" if kernel["runs_on"] else ""
    return f"unavailable{where}: {'; '.join([*reasons, *kernel['slow_start']])}"
