"""What a plugin may implement. Each docstring is a contract, and the conformance suite enforces it.

Every operation's hook takes one validated, immutable record and writes its result there. For all of them:

- Tensors come in any strides and alignment, may require grad, and their offsets may pass 2^31.
- Nothing is written but the outputs, and no device value is read on the host.
- The work runs on the current stream of the tensors' device, and is safe from several threads and streams.
- Temporary memory stays within `call.workspace_bytes`, plus a few times the size of the output.
- The same arguments give the same bits, unless the operation says otherwise.
- An empty call never reaches a kernel.
"""

import pluggy

from hal.declarations import Platform
from hal.ops.attention import AttentionCall
from hal.ops.merge_attention import MergeAttentionCall
from hal.ops.topk import TopkCall
from hal.ops.write_kv import WriteKVCall

hookspec = pluggy.HookspecMarker("hal")


@hookspec
def hal_backend() -> Platform | None:
    """Add a backend. A plugin that only adds kernels to an existing backend leaves this hook out.

    It is called once, when plugins load, and must neither start a device context nor import a compiler.
    """


@hookspec
def topk(call: TopkCall) -> None:
    """Write the positions of each row's k largest scores: `scores [R, C]` to int32 `out [R, k]`.

    Window. Row r looks at the columns `[starts[r], ends[r])`, both clamped to the row; without them, at the whole row.
    If `next_n` is above 1, `ends` holds R / next_n sequence lengths, and row `b * next_n + j` ends at
    `ends[b] - next_n + 1 + j`. Columns outside the window may hold anything, NaN included.

    Result. The row gets `min(k, window)` distinct positions, relative to the clamped start, and then -1. Any k >= 1 is
    valid, also one above C.

    Ties. With `stable` the set is unique: ties go to the lower position, -0.0 equals 0.0, and NaN ranks as -inf, which
    is an ordinary value. Without it a kernel breaks ties as it likes, and a row with NaN in its window may hold any
    distinct positions of that window, and -1.

    Order. With `order="index"` the positions ascend, -1 last. With `"any"` their order may change from run to run.

    `max_len` may guide the choice of a kernel or a launch shape, but never changes the result.
    """


@hookspec
def chunked_prefill(call: AttentionCall) -> None:
    """Attend from `q [T, H, Dk]` to each sequence's keys, into `out [T, H, Dv]` and, if it is there, `lse [T, H]`.

    Sequences. Sequence b has the queries `[q_starts[b], q_starts[b + 1])`, or T / B of them, and `kv_lens[b]` keys,
    clamped to 0 and to what the table or the unpaged cache reaches. Query i of n stands at position `p = keys - n + i`.
    Query head h reads the cache's head `h // (H / kv_heads)`.

    Scores, in fp32. `s = scale * q . k`, where an FP8 key or value is the stored one times its scale. Then
    `s = softcap * tanh(s / softcap)`, and then `s += alibi_slopes[h] * (j - p)` for the key at position j.

    Masks. With `causal`, key j is visible if `j <= p`. With a window, also only if `|p - j| < window`.

    Result. `out` is the softmax-weighted mean of the visible values, and `lse` the natural log of the softmax's
    denominator. A sink is one more logit per head, with a value of zero, not scaled, capped or masked; it counts in
    `lse`. A query that sees no key gives 0, and an `lse` of -inf or its sink. Rows from `q_starts[B]` on are
    padding, and give 0 and -inf.

    Cache cells and table entries that no query of the sequence sees may hold anything, NaN included.

    With `batch_invariant`, a sequence's bits do not depend on the other sequences, the maxima or the table's width.
    """


@hookspec
def decode(call: AttentionCall) -> None:
    """As `chunked_prefill`, but always causal, and no sequence has more than T // B queries."""


@hookspec
def merge_attention(call: MergeAttentionCall) -> None:
    """Join attention over N disjoint sets of keys: `lse = log(sum(exp(lses)))`, `out = sum(exp(lses - lse) * outs)`.

    Sums are in fp32. A part whose LSE is not finite adds nothing, even if its output is NaN. With no other part, the
    result is 0 and -inf. `out` and `lse` may each be one of the parts.
    """


@hookspec
def write_kv(call: WriteKVCall) -> None:
    """Store row i of `k` and `v` at `slots[i]`, which is `page * page_size + offset`, for each of the N slots.

    A slot outside the cache is skipped; -1 is the usual padding. The others are distinct. An FP8 cache stores
    `x / scale`, divided in fp32, clamped to +-448 and rounded to the nearest even. NaN stays NaN.
    """
