"""Check every kernel of every available backend against the contract."""

import argparse

from hal.cli import output

DAY = 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="B", help="only this backend")
    parser.add_argument("--op", help="only this operation")
    parser.add_argument("--kernel", metavar="K", help="only this kernel, or 'automatic' for the backend's own choice")
    parser.add_argument("--case", metavar="PATTERN", help="only the cases whose name contains this; * is a wildcard")
    parser.add_argument(
        "--timeout", type=seconds, default=180, metavar="S", help="seconds until a case counts as hung (default: 180)"
    )


def seconds(text: str) -> float:
    if not 0 < float(text) <= DAY:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {DAY}, got {text}")
    return float(text)


def run(args: argparse.Namespace) -> int:
    """0 if all went well and 1 if a case or a plugin failed. Raises a `hal.Error` if nothing could be checked."""
    from hal_conformance import runner
    from hal_conformance.outcome import CannotRun, Status
    from hal_conformance.plan import Selection
    from hal_conformance.report import Report

    with runner.start(Selection(args.backend, args.op, args.kernel, args.case), args.timeout) as (plan, outcomes):
        report = Report(plan, output.console())
        report.follow(outcomes)
    report.conclude()
    if not report.count(Status.PASSED) and not report.count(Status.FAILED):
        raise CannotRun("nothing passed: every case was declined, fell back or was not run")
    unchecked = plan.broken_plugins and args.backend is None  # their backends were asked for too
    return 1 if report.count(Status.FAILED) or unchecked else 0
