"""Which cases run on which kernels, and how each such job ends."""

import dataclasses
import fnmatch
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import hal
from hal_conformance import fused
from hal_conformance.attention import cases as attention
from hal_conformance.attn_res import cases as attn_res
from hal_conformance.candidates import cases as candidates
from hal_conformance.case import Case
from hal_conformance.indexer import cases as indexer
from hal_conformance.merge_attention import cases as merge_attention
from hal_conformance.mla import cases as mla
from hal_conformance.outcome import CannotRun, Declined, NotRun, Outcome, Status
from hal_conformance.recurrent_kda import cases as recurrent_kda
from hal_conformance.topk import cases as topk
from hal_conformance.trial import AUTOMATIC, Target, Trial
from hal_conformance.violation import Violation
from hal_conformance.warmup import cases as warmup
from hal_conformance.write_kv import cases as write_kv
from hal_conformance.write_latent import cases as write_latent

_OWN: Mapping[str, Sequence[Case]] = {
    "topk": topk.CASES,
    "pack_topk": candidates.PACK_TOPK,
    "merge_topk": candidates.MERGE_TOPK,
    "chunked_prefill": attention.CHUNKED_PREFILL,
    "decode": attention.DECODE,
    "merge_attention": merge_attention.CASES,
    "mla_prefill": mla.MLA_PREFILL,
    "mla_decode": mla.MLA_DECODE,
    "sparse_mla": mla.SPARSE_MLA,
    "indexer_scores": indexer.INDEXER_SCORES,
    "indexer_topk": indexer.INDEXER_TOPK,
    "write_kv": write_kv.CASES,
    "write_mla": write_latent.WRITE_MLA,
    "write_indexer": write_latent.WRITE_INDEXER,
    "attn_res": attn_res.CASES,
    "recurrent_kda": recurrent_kda.CASES,
    "warmup": warmup.CASES,  # last, as each later compilation would log a warning
}
CASES: Mapping[str, Sequence[Case]] = {op: (*cases, *fused.CASES.get(op, ())) for op, cases in _OWN.items()}


class Selection(NamedTuple):
    """None stands for all."""

    backend: str | None = None
    op: str | None = None
    kernel: str | None = None
    case: str | None = None  # a part of a name, with the shell's wildcards


@dataclasses.dataclass(frozen=True)
class Job:
    target: Target
    case: Case
    asked_by_name: bool
    asked_by_case: bool

    def __str__(self) -> str:
        return f"{self.target.backend.name}/{self.target.op}/{self.target.name}/{self.case.name}"

    def judge(self) -> Outcome:
        if self.target.unavailable:
            return Outcome(Status.DECLINED, self.target.unavailable)
        if self.target.slow_start and not self.asked_by_name:
            return Outcome(Status.NOT_RUN, f"{self.target.slow_start} (ask for it with --kernel)")
        trial = Trial(self.target, patient=self.asked_by_case)
        if trial.interpreted and self.target.kernel is None and not self.asked_by_name:
            return Outcome(Status.NOT_RUN, "would repeat a named kernel in the interpreter (ask for it with --kernel)")
        repeats = self.target.kernel is None and any(k.op == self.target.op for k in self.target.backend.kernels)
        if repeats and self.target.backend.platform.execution == "simulated" and not self.asked_by_name:
            return Outcome(Status.NOT_RUN, "would repeat a named kernel in the simulator (ask for it with --kernel)")
        outcome = self._attempt(trial)
        trial.device.release()
        return outcome

    def _attempt(self, trial: Trial) -> Outcome:
        try:
            self.case.run(trial)
        except Declined as reason:
            return Outcome(Status.DECLINED, str(reason))
        except NotRun as reason:
            return Outcome(Status.NOT_RUN, str(reason))
        except Violation as violation:
            return Outcome(Status.FAILED, "\n".join([str(violation), *getattr(violation, "__notes__", [])]))
        except Exception as error:
            return Outcome(Status.FAILED, "".join(["raised: ", *traceback.format_exception(error, limit=-4)]).strip())
        return Outcome(Status.FELL_BACK, trial.fell_back) if trial.fell_back else Outcome(Status.PASSED)


def plan(registry: hal.Registry, selection: Selection) -> list[Job]:
    """The jobs, case by case, so that all kernels share a case's inputs and answer."""
    _must_exist("op", selection.op, CASES)
    ops = [op for op in CASES if selection.op in (None, op)]
    targets = _targets(registry, selection, ops)
    jobs = [
        Job(target, case, asked_by_name=selection.kernel is not None, asked_by_case=selection.case is not None)
        for op in ops
        for case in CASES[op]
        if fnmatch.fnmatchcase(case.name, f"*{selection.case or ''}*")
        for target in targets
        if target.op == op
    ]
    if not jobs:
        raise CannotRun(f"no case has a name that contains {selection.case!r}")
    return jobs


def omissions(registry: hal.Registry, selection: Selection) -> Iterator[str]:
    """What the run leaves out because it is missing or broken."""
    for info in registry.list_backends():
        if not info.available and selection.backend in (None, info.name):
            yield f"backend {info.name} is not available: {info.reason}"
    for failure in registry.failures:
        yield f"plugin {failure.plugin} did not load: {failure.reason}"


def _targets(registry: hal.Registry, selection: Selection, ops: list[str]) -> list[Target]:
    backends = registry.list_backends()
    _must_exist("backend", selection.backend, [info.name for info in backends])
    backends = [info for info in backends if selection.backend in (None, info.name)]
    names = [kernel.name for info in backends for kernel in info.kernels if kernel.op in ops]
    _must_exist("kernel", selection.kernel, dict.fromkeys([*names, AUTOMATIC]))

    targets = []
    for backend in (registry.get_backend(info.name) for info in backends if info.available):
        for op in ops:
            kernels: list[hal.Kernel | None] = [kernel for kernel in backend.kernels if kernel.op == op]
            # With only the fallback itself to choose from, the automatic choice would repeat each of its calls.
            if backend.name != "reference" or len(kernels) != 1 or selection.kernel == AUTOMATIC:
                kernels.append(None)
            targets += [Target(registry, backend, op, kernel) for kernel in kernels]
    targets = [target for target in targets if selection.kernel in (None, target.name)]
    if all(target.unavailable for target in targets):
        asked = f"kernel {selection.kernel}" if selection.kernel else f"backend {selection.backend}"
        reasons = [f"on backend {target.backend.name}: {target.unavailable}" for target in targets]
        raise CannotRun("\n".join([f"{asked} cannot run here", *reasons]))
    return targets


def _must_exist(what: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise CannotRun(f"there is no {what} {name!r}: take one of {', '.join(known)}")
