"""The cases of `warmup`: for each model, warm up and then replay a server's calls inside `frozen()`.

- `short-trace-*`: a few calls of a scaled-down configuration, for CPUs and simulators.
- `long-trace-*`: 2000 calls at the model's real sizes, for accelerators.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import hal
from hal.model.layers.base import Layer
from hal.ops import OPERATIONS
from hal_conformance.harness.case import Case, seed_of
from hal_conformance.harness.context import TOO_SLOW, RunContext
from hal_conformance.harness.violation import Violation
from hal_conformance.outcome import NotRun
from hal_conformance.warmup.trace import Call, trace

CLAUSE = "nothing compiles after warmup"
CALLS, FEW_CALLS = 2000, 24

# Together these cover every serving setting. Presets that are not listed use the defaults.
SERVED: dict[str, dict[str, Any]] = {
    "compressed-attention": {"speculative_tokens": 1},
    "deepseek-v3.1": {"tp": 8, "speculative_tokens": 1, "cache_dtype": "fp8"},
    "gated-delta-net": {"speculative_tokens": 2},
    "glm-5": {"tp": 8, "dcp": 2, "speculative_tokens": 2, "indexer_dtype": "fp8"},
    "kimi-k3": {"tp": 8, "speculative_tokens": 3},
    "kimi-linear-48b-a3b": {"tp": 2, "state_dtype": "bf16"},
    "llama-3.1-8b": {"tp": 16, "dcp": 2, "speculative_tokens": 4, "cache_dtype": "fp8"},
    "masks": {"speculative_tokens": 6},
    "qwen3-32b": {"tp": 4, "page_size": 1, "dtype": "fp16"},
}
SMALL = {"tp": 16, "max_batch": 3, "max_tokens": 8, "max_context": 64, "cache_dtype": None, "indexer_dtype": "bf16"}


# Models with the options that the presets lack.
MIXED, MASKED, HYBRID = "mixed-layers", "masks", "gated-delta-net"
COMPRESSED = "compressed-attention"
_V4 = hal.CompressedAttention(16, 448, 64, 512**-0.5, 128, cache_dtype="fp8")
LAYERS: dict[str, list[Layer]] = {
    MIXED: [
        hal.Attention(8, 2, 128, 0.1, alibi=True),
        hal.Attention(4, 1, 192, 0.1, window=100, sinks=True, value_size=128, page_size=64, cache_dtype="fp8"),
        hal.Attention(4, 2, 128, 0.1, cache_dtype="int8"),
        hal.Attention(3, 3, 64, 0.1, window=65, causal=False, paged=False),
    ],
    MASKED: [
        hal.Attention(4, 2, 128, 0.1, window=100, key_ranges=True, tree_mask=True),
        hal.MLA(16, 128, 64, 128, 128, 0.1, cache_dtype="fp8_per_tensor", tree_mask=True, fp8_q=True),
    ],
    HYBRID: [hal.Attention(2, 1, 256, 0.0625), hal.KDA(4, 128, key_heads=2, head_gate=True), hal.Conv(1024, 4)],
    COMPRESSED: [
        _V4._replace(cache_dtype="auto"),
        _V4._replace(ratio=4, topk=512),
        _V4._replace(ratio=128, entry_page_size=2),
        hal.Compressor(512, 4, overlap=True, page_size=4),
        hal.Compressor(512, 128, page_size=8),
        hal.Indexer(64, 128, 512, ratio=4),
    ],
}


def spec_of(preset: str, small: bool = False) -> hal.ModelSpec:
    if preset in LAYERS:
        limits: dict[str, Any] = SMALL if small else {"max_context": 32768}
        return hal.ModelSpec.from_layers(LAYERS[preset], model_type=preset, **SERVED.get(preset, {}), **limits)
    settings = SERVED.get(preset, {})
    return hal.ModelSpec.from_config(preset, **(settings | SMALL | {"dtype": None} if small else settings))


def calls_of(preset: str, spec: hal.ModelSpec, platform: hal.Platform, device: Any, count: int) -> Iterator[Call]:
    return itertools.islice(trace(spec, platform, device, seed_of(preset)), count)


def _serve(preset: str, small: bool, ctx: RunContext, problems: object) -> None:
    backend, spec = ctx.backend, spec_of(preset, small)
    if ctx.interpreted and not (small and ctx.allow_slow):
        raise NotRun(TOO_SLOW)
    has_accelerator = backend.platform.execution == "native" and backend.device.type != "cpu"
    if small == has_accelerator and not ctx.allow_slow:
        raise NotRun(f"the {'long' if small else 'short'} trace stands for it here (ask for it with --case)")
    backend.warmup(spec, progress=False)
    calls = calls_of(preset, spec, backend.platform, backend.device, FEW_CALLS if small else CALLS)
    with backend.frozen(), _triton_compilations() as unreported:
        for number, call in enumerate(calls):
            try:
                getattr(backend, call.op)(*call.args, **call.kwargs)
            except hal.CompileAfterWarmup as error:
                raise Violation(CLAUSE, f"in call {number}, {error}") from None
            if unreported:
                raise Violation(CLAUSE, f"in call {number}, Triton compiled {unreported[0]} unknown to frozen()")
    ctx.device.synchronize()
    if _leaves_warmup_to_the_reference(ctx):
        ctx.fell_back = "the backend has no warmup, and nothing was seen to compile"


def _leaves_warmup_to_the_reference(ctx: RunContext) -> bool:
    """Return whether the backend has neither a warmup hook nor a kernel for every operation."""
    (info,) = (info for info in ctx.target.registry.list_backends() if info.name == ctx.backend.name)
    return not info.warms_up and {kernel.op for kernel in info.kernels} != OPERATIONS.keys()


@contextlib.contextmanager
def _triton_compilations() -> Iterator[list[str]]:
    """Collect the names of the kernels that Triton compiles, since `frozen` knows only those that a plugin reports."""
    compiled: list[str] = []
    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            stack.enter_context(triton.knobs.compilation.scope())
            triton.knobs.compilation.listener = lambda *, src, **_: compiled.append(src.name)
        yield compiled


CASES = [
    Case(f"{length}-trace-{preset}", [], functools.partial(_serve, preset, length == "short"))
    for length in ("short", "long")
    for preset in (*hal.ModelSpec.PRESETS, *LAYERS)
]
