"""Which kernel takes a call. Dispatch, `explain` and the errors all come from `choose`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from hal.errors import InvalidInput, summarize
from hal.kernels.declarations import BY_NAME, Kernel, Preference
from hal.kernels.tuned import UNTUNED, Timing, Verdict
from hal.ops import Call


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The kernel that would run a call, and why each other one would not."""

    op: str
    backend: str
    chosen: Kernel | None
    """None if the call would raise `hal.Unsupported`."""
    reasons: Mapping[str, Sequence[str]]
    """By name, for each of the backend's kernels but the chosen one."""
    tuned: Timing | None = None
    """The times that `hal tune` measured at the nearest size, if they bear on this call."""

    @property
    def kernel(self) -> str | None:
        return self.chosen.name if self.chosen else None

    @property
    def fell_back(self) -> bool:
        return self.chosen is not None and self.chosen.backend != self.backend

    def __str__(self) -> str:
        verdict = "falls back to the reference" if self.fell_back else f"runs {self.kernel or 'no kernel'}"
        if self.tuned:
            times = sorted(self.tuned.nanoseconds.items(), key=lambda entry: entry[1])
            verdict += f", tuned: {', '.join(f'{name} {time / 1e3:.1f} µs' for name, time in times)}"
        lines = [f"  {name}: {'; '.join(reasons)}" for name, reasons in self.reasons.items()]
        return "\n".join([f"{self.op} on {self.backend} {verdict}", *lines])


def choose(
    call: Call,
    backend: str,
    kernels: Sequence[Kernel],
    *,
    name: str | None,
    fallback: Kernel | None,
    capturing: bool,
    verdict: Verdict = UNTUNED,
) -> Explanation:
    """Take the kernel called `name`, or else the most preferred one that accepts `call`, or else `fallback`.

    The kernels that beat the default in `hal tune` come first, and one that failed its check runs only by name.
    """
    names = [kernel.name for kernel in kernels]
    if name is not None and name not in names:
        raise InvalidInput(f"kernel must be one of {names} for {call.op} on {backend}, got {name!r}")

    chosen = None
    reasons = {}
    promoted = [kernel for first in verdict.first for kernel in kernels if kernel.name == first]
    others = [kernel for kernel in kernels if kernel.name not in verdict.first]
    ranks = (rank(kernel, call, verdict) for kernel in [*promoted, *others])
    for kernel, preference, too_low in sorted(ranks, key=lambda ranked: -ranked[1]):
        against = kernel.refusals(call, capturing=capturing)
        if name is None and preference <= Preference.BY_NAME:
            against.append(too_low)
        elif not against and name not in (None, kernel.name):
            against.append(f"{name} was asked for")
        elif not against and chosen:
            against.append(f"{chosen.name} is preferred for this call")
        if against:
            reasons[kernel.name] = against
        else:
            chosen = kernel
    if chosen is None and name is None and fallback and not fallback.refusals(call, capturing=capturing):
        chosen = fallback
    return Explanation(call.op, backend, chosen, reasons, verdict.timing if name is None else None)


def rank(kernel: Kernel, call: Call, verdict: Verdict) -> tuple[Kernel, float, str]:
    """The kernel, its preference, and the reason to give if that rules it out. A crash takes no other kernel down."""
    if kernel.name in verdict.failed:
        return kernel, Preference.BY_NAME, f"failed in hal tune: {verdict.failed[kernel.name]}"
    if kernel.name in verdict.first:
        return kernel, math.inf, ""
    if reasons := kernel.not_automatic(call.device):
        return kernel, Preference.BY_NAME, "; ".join(reasons)
    try:
        return kernel, kernel.preference_for(call), BY_NAME
    except Exception as error:
        return kernel, Preference.BY_NAME, f"its preference raised {summarize(error)}"
