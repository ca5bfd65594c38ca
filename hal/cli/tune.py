"""Find the fastest kernel for each of a model's calls on this device, and store the choice for later processes.

Each kernel is first checked against the conformance suite's oracle. Run this on an idle device, with the settings that
the model is served with.
"""

import argparse
from collections.abc import Iterator

import hal
from hal.cli import output, warmup
from hal.kernels.tuned import Measurements, Size, Timing
from hal.text import plain

TIMES = ("µs before", "µs after", "speedup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="B", help="a backend's name, or a device (default: the best one here)")
    parser.add_argument(
        "--kernel",
        action="append",
        help="try only this kernel against the default ones, even if it is slow to start; may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print JSON with every time instead of a table")
    warmup.add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    spec = warmup.read_model(args)
    report = hal.get_backend(args.backend).tune(spec, kernels=args.kernel)
    if args.json:
        output.print_json(report.to_dict())
    else:
        _show(report)
    return int(any(measured.failed for measured in report.calls.values()))


def _show(report: hal.TuneReport) -> None:
    console = output.console()
    for name, measured in report.calls.items():
        console.print(plain(name, "bold"), soft_wrap=True)
        table = output.table(*Size._fields, "before", "after", *TIMES, numbers=(*Size._fields, *TIMES))
        for timing in measured.timings:
            if timing.faster:
                table.add_row(*map(plain, _cells(timing)))
        if table.rows:
            console.print(table)
        for note, style in _notes(measured):
            console.print(plain(f"  {note}", style), soft_wrap=True)
    for kernel, reason in report.skipped.items():
        console.print(plain(f"skipped {kernel}: {reason}", "yellow"), soft_wrap=True)
    console.print(plain(f"{report}\nstored in {report.path}"), soft_wrap=True)


def _cells(timing: Timing) -> list[str]:
    before, after = timing.nanoseconds.get(timing.default or ""), timing.nanoseconds[timing.faster[0]]
    times = [f"{before / 1e3:.1f}" if before else "", f"{after / 1e3:.1f}", f"{before / after:.2f}x" if before else ""]
    return [*(str(size or "") for size in timing.size), timing.default or "the reference", timing.faster[0], *times]


def _notes(measured: Measurements) -> Iterator[tuple[str, str]]:
    if kept := [str(timing.default) for timing in measured.timings if not timing.faster]:
        yield f"keeps {' or '.join(dict.fromkeys(kept))} at {len(kept)} of {len(measured.timings)} sizes", ""
    elif not measured.timings:
        yield "no kernel was timed", ""
    for kernel, finding in measured.failed.items():
        yield f"{kernel} failed, and now runs only by name: {finding}", "red"
