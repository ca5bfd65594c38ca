"""What an engine is asked to do. Times are wall-clock, and include vLLM's scheduler and sampler."""

import itertools
import random
import time
from collections.abc import Generator
from typing import Any, NamedTuple

import torch


class Prompt(NamedTuple):
    """One request, up to its first token."""

    new: int
    cached: int = 0  # tokens before those, from the prefix cache

    def __str__(self) -> str:
        return f"prompt of {self.new}" + (f" on {self.cached} cached" if self.cached else "")


class Decode(NamedTuple):
    """One step of a batch."""

    requests: int
    context: int
    shared: int = 0  # tokens before each one's context, which all have in common

    def __str__(self) -> str:
        return f"decode {self.requests} x {self.context}" + (f" on {self.shared} shared" if self.shared else "")


PROMPTS = [Prompt(32000), Prompt(128), Prompt(64, cached=32000)]
DECODES = [Decode(1, 512), Decode(64, 1024), Decode(4, 32000), Decode(64, 256, shared=8192)]
PROMPT_RUNS, LONG_PROMPT_RUNS = 41, 3
DECODE_RUNS, STEPS_PER_RUN = 11, 12
SCORED_PROMPTS, SCORED_TOKENS = (100, 700, 3000, 6000), 64

_GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
_seeds = itertools.count(10**6)  # one for each request, so that the prefix cache serves only what is meant to be shared


_runs: list[Generator[float, None, None]] = []  # of the workload that this process's engine is in


def count_runs(workload: Prompt | Decode) -> int:
    return DECODE_RUNS if isinstance(workload, Decode) else LONG_PROMPT_RUNS if workload.new > 4096 else PROMPT_RUNS


def begin(workload: Prompt | Decode, llm: Any) -> None:
    """End the last workload, and run this one once, which also fills the prefix cache."""
    while _runs:
        _runs.pop().close()
    _runs.append(_decode_runs(llm, workload) if isinstance(workload, Decode) else _prompt_runs(llm, workload))
    time_run(llm)


def time_run(llm: Any) -> float:
    """Run the current workload once more, and return its microseconds."""
    return 1e6 * next(_runs[0])


def logprobs(llm: Any) -> dict[str, list[float]]:
    """Return the log-probabilities of fixed tokens: the last of some prompts, and as many decoded after them.

    The two are kept apart because vLLM's MLA backends share their prefill kernel, and differ only in decodes.
    """
    from vllm import SamplingParams

    prompts = [_tokens(length, seed=7 * length) for length in SCORED_PROMPTS]
    # With one token allowed, all engines decode the same text. vLLM reports its probability from before that mask.
    params = [
        SamplingParams(
            max_tokens=SCORED_TOKENS + 1, allowed_token_ids=ids[:1], prompt_logprobs=0, logprobs=0, **_GREEDY
        )
        for ids in prompts
    ]
    found: dict[str, list[float]] = {"prompt": [], "decode": []}
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
    for ids, output in zip(prompts, outputs, strict=True):
        found["prompt"] += [output.prompt_logprobs[n][ids[n]].logprob for n in range(-SCORED_TOKENS, 0)]
        found["decode"] += [entry[ids[0]].logprob for entry in output.outputs[0].logprobs[1:]]
    return found


def _tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(10, 16000), k=count)  # within every model's vocabulary


def _request(shared: int, own: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": _tokens(shared, seed=shared) + _tokens(own, next(_seeds))}


def _time_prompt(llm: Any, prompt: Prompt) -> float:
    from vllm import SamplingParams

    request, params = _request(prompt.cached, prompt.new), SamplingParams(max_tokens=1, **_GREEDY)
    start = time.perf_counter()
    llm.generate([request], params, use_tqdm=False)
    return time.perf_counter() - start


def _prompt_runs(llm: Any, prompt: Prompt) -> Generator[float, None, None]:
    while True:
        yield _time_prompt(llm, prompt)


def _decode_runs(llm: Any, decode: Decode) -> Generator[float, None, None]:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, names = llm.llm_engine, [f"request-{next(_seeds)}" for _ in range(decode.requests)]
    if decode.shared:
        _time_prompt(llm, Prompt(1, cached=decode.shared))
    for name in names:
        params = SamplingParams(max_tokens=600, output_kind=RequestOutputKind.DELTA, **_GREEDY)
        engine.add_request(name, _request(decode.shared, decode.context), params)
    waiting = set(names)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}

    try:
        while True:
            engine.step()  # vLLM schedules a step ahead, and that one finished while the other engine ran
            start = time.perf_counter()
            sizes = {len(engine.step()) for _ in range(STEPS_PER_RUN)}
            seconds = (time.perf_counter() - start) / STEPS_PER_RUN
            if sizes != {decode.requests}:
                raise RuntimeError(f"{decode} had steps of {sorted(sizes)} requests: the KV cache may be too small")
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            yield seconds
    finally:
        engine.abort_request(names)
