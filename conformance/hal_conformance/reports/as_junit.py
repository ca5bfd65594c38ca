"""A run as JUnit XML, for CI servers: a suite for each kernel. What neither passed nor failed is skipped."""

from collections.abc import Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from hal.text import printable
from hal_conformance.outcome import Status
from hal_conformance.reports.as_json import FORMAT_VERSION
from hal_conformance.reports.findings import Finding, Findings

COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(findings: Findings) -> str:
    root = Element("testsuites", name="hal conformance", time=f"{findings.seconds:.3f}")
    common = {"format_version": FORMAT_VERSION, **findings.versions}
    details = {backend.name: backend.details for backend in findings.plan.backends}
    for row in findings.rows:
        name, seconds = f"{row.backend}.{row.op}.{row.kernel}", sum(one.result.seconds for one in row.findings)
        suite = _add(root, "testsuite", name=name, time=f"{seconds:.3f}", timestamp=findings.started.isoformat())
        _add_properties(suite, {**common, **details.get(row.backend, {}), "device": row.device})
        for finding in row.findings:
            _add_case(suite, name, finding)
    if findings.verdict != "passed":
        _add_the_run(root, findings, common)
    for parent in [*root, root]:
        parent.attrib.update({name: str(len(list(parent.iter(tag)))) for name, tag in COUNTED.items()})
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, classname: str, finding: Finding) -> None:
    result = finding.result
    case = _add(suite, "testcase", classname=classname, name=finding.entry.case, time=f"{result.seconds:.3f}")
    errors = {
        f"{name}.{field}": f"{getattr(margin, field):.6g}"
        for name, margin in result.margins.items()
        for field in ("error", "tolerance", "share")
    }
    if errors:
        _add_properties(case, errors)
    first_line, whole = result.reason.partition("\n")[0], f"{result.reason}\nrerun: {finding.rerun}"
    if finding.known:
        _add(case, "skipped", whole, message=f"known failure: {first_line}")
    elif result.status is Status.FAILED:
        _add(case, "failure", whole, message=first_line, type=first_line.partition(":")[0])
    elif result.status is not Status.PASSED:
        _add(case, "skipped", message=f"{result.status}: {result.reason}")
    if result.output:
        _add(case, "system-out", result.output)


def _add_the_run(root: Element, findings: Findings, properties: Mapping[str, object]) -> None:
    """Add an error for each other reason that the run did not pass, so that no CI server shows it as green."""
    errors = {stale.known.place: str(stale) for stale in findings.stale}
    if findings.plan.broken_plugins and not findings.selection.backend:
        errors["plugins"] = "\n".join(findings.plan.omissions)
    if findings.inconclusive:
        errors["conclusion"] = findings.inconclusive
    if errors:
        suite = _add(root, "testsuite", name="run")
        _add_properties(suite, properties)
        for name, message in errors.items():
            _add(_add(suite, "testcase", classname="run", name=name), "error", message=message)


def _add_properties(parent: Element, values: Mapping[str, object]) -> None:
    properties = _add(parent, "properties")
    for name, value in values.items():
        _add(properties, "property", name=name, value=str(value))


def _add(parent: Element, tag: str, text: str = "", **attributes: str) -> Element:
    """Add a child element, with control characters as backslash escapes, since XML cannot hold them in any form."""
    element = ElementTree.SubElement(parent, tag, {name: printable(value) for name, value in attributes.items()})
    element.text = printable(text)
    return element
