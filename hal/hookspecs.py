"""What a plugin may implement. Each docstring is a contract, and the conformance suite enforces it.

Every operation's hook takes one validated, immutable record and writes its result there. For all of them:

- Tensors come in any strides and alignment, may require grad, and their offsets may pass 2^31.
- Nothing is written but the outputs, and no device value is read on the host.
- The work runs on the current stream of the tensors' device, and is safe from several threads and streams.
- Temporary memory stays within `call.workspace_bytes`, plus a few times the size of the output.
- The same arguments give the same bits, unless the operation says otherwise.
- With `batch_invariant`, a sequence's results and states have the same bits in any batch of the same layout.
- An empty call never reaches a kernel.
- No result is plausible but wrong. Where a value on the device breaks a bound, the rows concerned are marked: NaN, or
  -1 for positions. The other rows are right, and no memory outside the arguments is touched.

A kernel lists the options that it honours, and gets no call that sets another. An option with the name of an argument
is set if that argument is given: `stable` if it is true, `order` if it is "index", and `next_n` above 1. The others:

- `unpaged`: the cache has no pages. `table_rows`, `shard`: the batch has those.
- `ragged`: the sequences of an `mla_decode` may differ in their numbers of queries.
- `fp8`: the cache is FP8. `fp8_tiles`: each of its tokens has its own scales. `fp8_q`: the queries are FP8.
- `fp8_exponents`: an FP8 cache's scales are exponent bytes, as in the 584-byte row. It sets neither of the two above.
- `int8`: the cache is int8. `ratio`: the indexer's batch has a ratio above 1.
- `fp32_scales`: scales are written, and not rounded to powers of two.
- `tensor_scale`: `scale` is a tensor. `layer`: `kv_b_proj` is a layer to call.
- `noncausal`, `lse`, `candidates`: `causal=False`, `return_lse=True`, `return_candidates=True`.
- `block_write`: `block_write_idx` is 0 or more. `output_norm`: there is an `output_norm_weight`.
- `grouped`: `q` and `k` have fewer heads than `v`. `head_gate`: a head has one gate for all its K channels.
- `checkpoints`: there are `checkpoint_offsets`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from hal.kernels.declarations import Kernel, Platform
from hal.ops import Call, Operation
from hal.ops.attention import AttentionCall
from hal.ops.attn_res import AttnResCall
from hal.ops.candidates import MergeTopkCall, PackTopkCall
from hal.ops.chunked_kda import ChunkedKDACall
from hal.ops.compress_kv import CompressKVCall
from hal.ops.compressed_attention import CompressedAttentionCall
from hal.ops.conv import ChunkedConvCall, RecurrentConvCall
from hal.ops.find_prefixes import FindPrefixesCall
from hal.ops.indexer import IndexerScoresCall, IndexerTopkCall
from hal.ops.merge_attention import MergeAttentionCall
from hal.ops.mla import MLACall
from hal.ops.mla_prefill import MLAPrefillCall
from hal.ops.recurrent_kda import RecurrentKDACall
from hal.ops.topk import TopkCall
from hal.ops.write_kv import WriteKVCall
from hal.ops.write_latent import WriteIndexerCall, WriteMLACall
from hal.warmup.records import Prepared, WarmupCall

hookspec = pluggy.HookspecMarker("hal")


@hookspec
def hal_backend() -> Platform | None:
    """Add a backend. A plugin that only adds kernels to an existing backend leaves this hook out.

    It is called once, when plugins load, and must neither start a device context nor import a compiler.
    """


@hookspec(firstresult=True)
def hal_compare(operation: Operation, arguments: Mapping[str, Any], call: Call, reference: Kernel) -> Any:
    """Run a call on the reference before its kernel runs, for `hal.checked(compare=True)` and `hal tune`.

    It returns an object whose `conclude(platform, kernel, directory)` raises `hal.Mismatch` if the kernel's results
    disagree, and whose `finding()` only says how, or returns None. The conformance suite implements this hook, and is
    loaded on first use. Other plugins cannot.
    """


@hookspec
def warmup(call: WarmupCall) -> Iterable[Prepared] | None:
    """Compile or load all that this plugin's kernels need to serve `call.spec`, so that none of them compiles later.

    It is called for each backend that the plugin adds, or adds kernels to, and returns what it prepared. It touches
    no cache or state of the engine's, and allocates next to nothing. Without `call.device` it only fills its cache on
    disk, for `call.arch`, and raises `hal.InvalidInput` if it does not know that name.

    `call.reachable(keys_of)` builds the model's calls on the meta device and dispatches them as usual. Each call that
    goes to one of this plugin's kernels is passed to `keys_of(kernel, record)`, which should be the same function that
    gives the kernel its compile keys at run time. A key may depend on what `hal.kernel` allows, but on sizes only
    through buckets, and on addresses and strides only through their alignment to 16 bytes. Each bucket of sequence or
    token counts must contain one of 1 to 8, 12, 16, 24, 32, 48 and so on, and each bucket of lengths a power of two.

    A plugin with a compiler also calls `hal.compiling` before each compilation, so that `Backend.frozen` can refuse it.
    Tuning calls this hook too, with a `reachable` that covers the calls which it will time.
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
def pack_topk(call: PackTopkCall) -> None:
    """Pack one rank's top-k as candidates: `out[r, i] = (scores[r, starts[r] + l], shard.to_global(l))`, both as fp32.

    Here l is `indices[r, i]`, and a start is clamped to the row, or 0. An index below 0, or one that points past the
    row, gives the padding `(-inf, -1)`. A score is copied as it is, also NaN and -0.0.
    """


@hookspec
def merge_topk(call: MergeTopkCall) -> None:
    """Write the positions of each row's k best candidates, from all ranks, and then -1.

    A candidate is a score and a whole position below 2^24, in any order. The positions of a row are distinct. One below
    0 is padding, whatever its score. The set is that of a stable `topk`: ties go to the lower position, -0.0 equals
    0.0, and NaN ranks as -inf, which still beats padding. `order` is as in `topk`.
    """


@hookspec
def chunked_prefill(call: AttentionCall) -> None:
    """Attend from `q [T, H, Dk]` to each sequence's keys, into `out [T, H, Dv]` and, if it is there, `lse [T, H]`.

    Sequences. Sequence b has the queries `[q_starts[b], q_starts[b + 1])`, or T / B of them, and `kv_lens[b]` keys. A
    length below 0 counts as 0. Query i of n stands at position `p = keys - n + i`. Query head h reads the cache's head
    `h // (H / kv_heads)`.

    Broken bounds. Each row of a sequence is either right, or NaN in all of `out` and `lse`, if the sequence

    - has more keys than `max_kv_len`, or more queries than `max_q_len`, or queries past row T;
    - has keys beyond the table's capacity or outside an unpaged cache, or in a row or a page that does not exist;
    - has other lengths or another start on the device than in the batch's lists on the host;
    - does not share the pages that `prefix_lens` claims.

    A row that would see a key which is not there is always NaN. If `q_starts` does not ascend from 0, all rows are NaN.
    `Batch.broken_rows` finds these rows, but for those of bad pages, lists and prefixes.

    Scores, in fp32. `s = scale * q . k`, where an FP8 or int8 key or value is the stored one times its scale. Then
    `s = softcap * tanh(s / softcap)`, and then `s -= alibi_slopes[h] * |j - p|` for the key at position j.

    Masks. With `causal`, key j is visible if `j <= p`. With a window, also only if `|p - j| < window`. Each of
    these is one more condition for the query in row t:

    - `key_ranges [T, 2]`: `key_ranges[t, 0] <= j < key_ranges[t, 1]`. A range may be empty, reversed, or reach outside
      the sequence.
    - `tree_mask [T, Q]`: the i-th new key, at `j = keys - n + i`, needs `tree_mask[t, i]` if `i < Q`. The context and
      later new keys are not affected. It cannot go with a window or ALiBi.

    Padding rows of both may hold anything.

    Result. `out` is the softmax-weighted mean of the visible values, and `lse` the natural log of the softmax's
    denominator. A sink is one more logit per head, with a value of zero, not scaled, capped or masked; it counts in
    `lse`. A query that sees no key gives 0, and an `lse` of -inf or its sink. Rows from `q_starts[B]` on are
    padding, and give 0 and -inf.

    Sums. Many small weights must not drop out of the sum of values: neither by underflow in fp16, nor in a matrix unit
    that truncates each product to the precision of a large total.

    Cache slots and table entries that no query of the sequence sees may hold anything, NaN included. For this, a tree
    hides no key, and `key_ranges` hide only the keys below the sequence's least start.

    Shard. The table and the cache hold only this rank's tokens, the one at position j at `shard.to_local(j)`, and no
    other is visible. Lengths and positions stay global, so a table's capacity of n keys covers `shard.to_global(n)`.

    With `batch_invariant`, a sequence's bits do not depend on the other sequences, the maxima or the table's width.
    Except in `mla_prefill`, a token's bits are also the same whichever other queries of its sequence are in the call:
    in a whole prompt, in a chunk, and in a decode.
    """


@hookspec
def decode(call: AttentionCall) -> None:
    """Attend as `chunked_prefill` does, but always causal. A sequence with more than T // B queries breaks a bound."""


@hookspec
def find_prefixes(call: FindPrefixesCall) -> None:
    """Find the prefixes that sequences share, as tokens in whole pages, for `Batch(prefix_lens=)`.

    A group is the sequences that fill at least one page and have the same first page. Each is compared with the group's
    first, over the pages that both fill. The group's prefix is the number of common pages n that saves the most reads:
    n times one less than the sequences that have n or more, and the larger n in a tie. Those sequences get it if that
    saves any, and the others get 0. So does every sequence of a batch that is sharded or not paged.

    Without `page_size`, each sequence is taken to have the smallest pages with which its row of the table holds it, and
    a prefix has the smallest of its sequences' pages. `out` may be the batch's own `prefix_lens`.
    """


@hookspec
def merge_attention(call: MergeAttentionCall) -> None:
    """Combine attention over N disjoint sets of keys: `lse = log(sum(exp(lses)))`, `out = sum(exp(lses - lse) * outs)`.

    Sums are in fp32. A partial result whose LSE is not finite adds nothing, even if its output is NaN. If none is
    finite, the result is 0 and -inf. `out` may be one of `outs`, and `lse` one of `lses`.
    """


@hookspec
def mla_prefill(call: MLAPrefillCall) -> None:
    """Attend as `chunked_prefill` does, on keys and values that are expanded from the latents.

    `kv_b_proj` takes a token's latent to `[H, Dn + Dv]`. Head h has the first Dn of its row and then the token's rope
    part for a key, and the last Dv for a value. The latent and these may be rounded to the queries' dtype, as a model's
    own layer does. A quantized part of the cache is read as the stored value times its scale.

    A layer gets `[n, Dc]` for any n, with finite values in rows that no query sees. It must treat its rows alike.
    """


@hookspec
def mla_decode(call: MLACall) -> None:
    """Attend as `decode` does, with one head in the cache, and causal or not.

    With `ragged`, a sequence may have any number of queries, as in `chunked_prefill`.

    A token's key is its latent and its rope part: `s = scale * (q_latent . latent + q_rope . rope)`. Its value is the
    latent. A quantized part is read as the stored value times its scale, and may be rounded to the dtype of `out`.

    With FP8 queries, a score's products may be added up in the narrower format of FP8 matrix units. The softmax's
    weights and the sum of values keep the precision that they have with bf16 queries.
    """


@hookspec
def sparse_mla(call: MLACall) -> None:
    """Attend as `mla_decode` does, for any number of queries, where query t sees exactly the keys at `positions[t]`.

    Those are positions in the query's own sequence. An entry below 0, at or past the sequence's length, or of another
    rank is skipped wherever it stands. One that is repeated counts twice. There is no causal mask. Cache slots and
    table entries that no position names may hold anything. Sinks and padding rows are as in `chunked_prefill`.
    """


@hookspec
def compressed_attention(call: CompressedAttentionCall) -> None:
    """Attend in one softmax to a window of tokens and to compressed entries: `q [T, H, D]` to `out [T, H, D]`.

    A row of either cache is its latent and then its rope part, D = Dc + Dr in all. The whole row is both key and value:
    `s = scale * q . row`. Quantized parts are read as in `mla_decode`. The query at position p sees

    - the rows of `cache` at the positions `(p - window, p]`;
    - the entries of `compressed` below `(p + 1) // compressed_batch.ratio`, which may be none. With `positions`, it
      sees only those of them that its row lists. Any other value is skipped, and a repeated one counts twice.

    A token may count both in the window and in an entry. Sequences, sinks, results, padding, broken bounds and
    `batch_invariant` are as in `chunked_prefill`. Cache slots and table entries that no query sees may hold anything.

    The lengths and queries are those of `batch`. A sequence also breaks a bound if its `kv_lens // ratio` entries break
    one of `compressed_batch`, or if it has another length or other queries there. All do if its `q_starts` descend.
    `call.broken_rows()` finds these rows. The options `unpaged` and `table_rows` are set if either batch has them.
    """


@hookspec
def compress_kv(call: CompressKVCall) -> None:
    """Pool each group of `ratio` tokens into an entry: `kv` and `gates [T, E]` to `out [T, D]`.

    Sequences are as in `chunked_prefill`. The token at position p >= 0 completes an entry if `(p + 1) % ratio == 0`.
    Its row is then, per channel and in fp32, the sum of `softmax(gates_j + bias[j % ratio]) * kv_j` over the positions
    j in `(p - ratio, p]`. All other rows are 0, and so is the padding. A gate of -inf has a weight of 0, unless all
    gates of that softmax are -inf.

    With `overlap`, those tokens give their last D channels. The same softmax also covers the `ratio` tokens before
    them, which give their first D channels. Entry 0 has no such tokens.

    The new tokens come from `kv` and `gates`, and earlier ones from the keys and values of `history`. With f a
    sequence's first new position, only `[(f // ratio - overlap) * ratio, f)` is read there. Other slots and table
    entries may hold anything, so a table may name the pages of a ring again and again.

    Broken bounds are as in `chunked_prefill`. So the table must reach the new tokens too, though they are not read.
    """


@hookspec
def indexer_scores(call: IndexerScoresCall) -> None:
    """Score each key for each query: `out[t, j] = scale_j * sum_h weights[t, h] * max(0, q[t, h] . key_j)`.

    Sums are in fp32, but where both are FP8, the products `q . key` may be added up in the narrower format of FP8
    matrix units. `scale_j` is 1 unless the cache is FP8.

    Sequences are as in `chunked_prefill`. Query i of n scores the positions below `keys - n + i + 1`. With a shard it
    scores those that lie here, and position j is column `shard.to_local(j)`. The rest of its row, and all of a padding
    row, may be left as it is or filled with anything.

    With a `ratio`, the keys and the columns are entries, and the query at position p scores those below
    `(p + 1) // ratio`. A sequence has `kv_lens // ratio` keys, and `max_kv_len` still bounds its tokens.

    In a sequence that breaks a bound, each score is right or NaN, and that of a key which is not there is NaN. A row
    whose keys go past the last column is NaN throughout.

    A score's bits depend on its query, weights and key alone: not on the batch, the column or the shard. That makes a
    sharded top-k the same as one device's.
    """


@hookspec
def indexer_topk(call: IndexerTopkCall) -> None:
    """Write the `topk` of the scores that `indexer_scores` defines, keeping at most `workspace_bytes` of scores.

    The positions are global, so with a shard they are the best k of this rank. A padding row holds -1, and a row of a
    sequence that breaks a bound is either right or all -1. With `return_candidates` the result is what `pack_topk`
    makes of them.
    """


@hookspec
def write_kv(call: WriteKVCall) -> None:
    """Store row i of `k` and `v` at `slots[i]`, which is `page * page_size + offset`, for each of the N slots.

    A slot outside the cache is skipped; -1 is the usual padding. The others are distinct. An FP8 cache stores
    `x / scale`, divided in fp32, clamped to +-448 and rounded to the nearest even. NaN stays NaN. An int8 cache does
    the same within -128 to 127, and stores NaN as 0.
    """


@hookspec
def write_mla(call: WriteMLACall) -> None:
    """Store `latent` and `rope` as `write_kv` does. A rope part that is not FP8 is rounded to its dtype.

    If each token has its own scales, they are written too. For each 128 channels, with `a` their largest magnitude, the
    scale is `max(a / 448, 1e-4)` in fp32, and with "ue8m0" the least power of two that is not below that. int8 has
    127 in place of 448. Channels that share a scale with a value that is not finite read back as anything.

    With `fp8_exponents`, each 64 channels have the byte `127 + ceil(log2(max(a, 1e-4) / 448))`, with the quotient in
    fp32. The bytes that pad a token's exponents are written as 0.
    """


@hookspec
def write_indexer(call: WriteIndexerCall) -> None:
    """Store `keys` as `write_mla` does. An FP8 key has one scale, clamped before dividing: `max(a, 1e-4) / 448`."""


@hookspec
def attn_res(call: AttnResCall) -> None:
    """Mix each token's saved blocks and its prefix by a softmax over depth. In this order, and in fp32:

    1. With a delta, `prefix += delta` in place, rounded to its dtype. Later steps use the rounded value.
    2. With a `block_write_idx` of 0 or more, `blocks[:, block_write_idx] = prefix`, also if that block is then read.
    3. The sources x are the first `num_blocks` blocks, and the prefix. Later blocks may hold anything.
    4. A source's score is `sum(x * norm_weight * qk_weight) / sqrt(mean(x * x) + eps)`.
    5. `y` is the sum of the sources, weighted by the softmax of their scores.
    6. `out = y / sqrt(mean(y * y) + output_norm_eps) * output_norm_weight`, or `y` without that weight.
    """


@hookspec
def recurrent_kda(call: RecurrentKDACall) -> None:
    """Run each sequence's tokens through the gated delta rule. Per token and head, in fp32, with the state `S [V, K]`:

    1. `q` and `k` are divided by `sqrt(sum(x * x) + 1e-6)`, and `q` also by `sqrt(K)`.
    2. With `x = raw_g + dt_bias` and `a = exp(A_log)`, the log of the decay is `g = -a * softplus(x)`, or with a lower
       bound `g = lower_bound * sigmoid(a * x)`.
    3. `S *= exp(g)` along K, then `S += outer(sigmoid(raw_beta) * (v - S @ k), k)`, and then `out = S @ q`.

    Head h has the `q` and `k` of head `h // (H / Hk)`. With `head_gate`, its one decay applies to all K channels.

    Sequences. Sequence n has the tokens `[cu_seqlens[n], cu_seqlens[n + 1])`, however many. It starts from the slot
    `state_indices[n, a - 1]`, where `a` is its accepted count, or 1 if that is below 1 or not given. After its token t,
    S is stored in the slot `state_indices[n, min(t, Q - 1)]`, which may be the starting one. The recurrence goes on
    from the fp32 value. Sequences share no slot that they use.

    Padding. A slot at or below 0 is null, and neither read nor written. A sequence with a null start, or with only null
    slots, writes no state. Its rows of `out` are 0, like those after the last sequence.

    Broken bounds. `call.broken_rows()` finds the rows that are NaN. A sequence writes no state, and has NaN rows, if

    - it starts from a slot past the state's end, or is not padding and has an accepted count above Q;
    - it is out of order: it starts below 0 or below an earlier entry of `cu_seqlens`, ends above T or above a later
      entry, ends before it starts, or is the first and does not start at 0.

    Rows of no sequence are NaN too, unless they follow a last sequence that is in order. A token whose own slot is past
    the state's end has a NaN row and stores nothing, and its sequence goes on.
    """


@hookspec
def chunked_kda(call: ChunkedKDACall) -> None:
    """Run each sequence's tokens through the delta rule of `recurrent_kda`, and store only the states that it asks for.

    Precision. The operands of matrix products may be rounded to q's dtype. The state that is carried from chunk to
    chunk, and its decay, are fp32. So a prompt in pieces agrees with the whole within tolerance, and not in bits. A
    value that is not finite may spoil all rows and states of its own sequence, but of no other.

    Sequences. Sequence n has the tokens `[cu_seqlens[n], cu_seqlens[n + 1])`. It starts from the slot
    `initial_indices[n]`, or from zeros if that is null or not given. The state after its last token goes to
    `state_indices[n]`, and the state after its first `checkpoint_offsets[n, c]` tokens to `checkpoint_indices[n, c]`.
    A checkpoint is skipped if its slot is null, or its offset is below 1 or above the length. Offsets need no order and
    no alignment. The written slots are distinct. A sequence may write the slot that it starts from, and many may start
    from a slot that none writes.

    Padding. A slot at or below 0 is null, and neither read nor written. A sequence that is empty, or whose entry of
    `state_indices` is null, stores nothing. Its rows of `out` are 0, like those after the last sequence, and their
    inputs may be NaN.

    Broken bounds. A sequence stores nothing and has NaN rows if it is out of order, as `recurrent_kda` defines that, or
    if it would read or write a slot past the state's end. Rows of no sequence are NaN too, unless they follow a last
    sequence that is in order. `call.slots()` applies all these rules.
    """


@hookspec
def chunked_conv(call: ChunkedConvCall) -> None:
    """Convolve each channel of each sequence with its W weights, causally: `x [T, C]` to `out [T, C]`.

    Let z be the W - 1 rows of history and then the sequence's tokens. In fp32, token t has
    `y = bias + sum(weight[:, i] * z[t + i] for i in range(W))`, and `out = y * sigmoid(y)`, or y without an activation.

    A state is the rows `[0, W - 1)` of a slot, and its other rows are left alone. The history is the initial state. The
    state after m tokens is `z[m : m + W - 1]`, bit for bit. Sequences, slots, checkpoints, padding and broken bounds
    are as in `chunked_kda`.
    """


@hookspec
def recurrent_conv(call: RecurrentConvCall) -> None:
    """Convolve as `chunked_conv` does, for at most `Q = L - W + 2` tokens of each sequence, and roll back its drafts.

    Let a be the sequence's accepted count, or 1 if that is below 1 or not given. Its history is the rows
    `[a - 1, a + W - 2)` of the slot `state_indices[n]`. Then `z[1:]` is stored in that slot from row 0, and the rows
    after it are left alone. Sequences share no slot.

    Padding. A sequence that is empty or has a null slot stores nothing. Its rows of `out` are 0, like those after the
    last sequence.

    Broken bounds. A sequence stores nothing and has NaN rows if it is out of order, as `recurrent_kda` defines that, or
    if it is not padding and has a slot past the state's end or an accepted count above Q. Rows of no sequence are as in
    `recurrent_kda`. The tokens after a sequence's first Q have NaN rows and are not stored. `call.slots()` applies all
    these rules.
    """
