"""The triangles of a head with a gate for each channel, and its decayed q and k.

The decay from token j to token i is split between the operands, as `2^(G[i] - G[p])` and `2^(G[p] - G[j])`, for the
running sums of gates G and a pivot p. With the middle token as the pivot, neither factor overflows if p lies between j
and i. If the decay is small, neither does anywhere, and one product gives the whole triangle. Otherwise the two halves
are computed again, each with a pivot in its own middle, and so on down to blocks that decay little enough.
"""

import functools

import cutlass
from cutlass import Float32, Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.cute_block import lane, thread
from hal_cuda.common.cute_dtypes import pack
from hal_cuda.common.ptx import exp2, maximum, minimum, quotient, where
from hal_cuda.common.sm90 import wgmma
from hal_cuda.delta.params import Gate, Preparation
from hal_cuda.delta.sm90 import prepare_inputs as inputs
from hal_cuda.delta.sm90 import prepare_triangles as triangles
from hal_cuda.delta.sm90 import tiles
from hal_cuda.delta.sm90.config import TOKENS, WIDTH, Config
from hal_cuda.delta.sm90.prepare_inputs import RUN, Rows, Work
from hal_cuda.delta.sm90.prepare_triangles import BETAS, FLOATS, KEYS, LEFT_K, LEFT_Q, TOP_LEVEL

RUNS, RUN_LEVEL = TOKENS // RUN, 3
MAX_EXPONENT = 116.0  # of `|G[i] - G[p]|`, so that a scaled unit vector fits bf16: 16 gates at Kimi's lower bound
SAFE_LEVEL = 2  # two gates are always within `MAX_EXPONENT`

# In shared memory: each channel's bias, its G before each run and after the last, and each warp's level.
BIASES, PREFIXES, LEVELS = FLOATS, FLOATS + 4 * WIDTH, FLOATS + 4 * WIDTH * (RUNS + 2)


def _own_floats(floats: int, row: Int32 | int = 0) -> list[Float32]:
    """Load this thread's channels of a row of `WIDTH` floats."""
    return tiles.load_floats(memory.shared(floats) + 4 * (row * WIDTH + inputs.first_channel()), RUN)


def _sum_run(
    sums: cute.Tensor, raw: Rows, rate: Float32, gate: Gate, work: Work, bounded: bool, config: Config
) -> None:
    """Fill `sums` with the running sums of gates within this thread's run."""
    biases = _own_floats(BIASES)
    for row, words in enumerate(raw):
        counts = where(inputs.is_token(work, row), Float32(1), 0)
        for channel, x in enumerate(inputs.widened(words, config)):
            own, i = counts * inputs.log2_decay(x + biases[channel], rate, gate, bounded), RUN * row + channel
            sums[i] = own + sums[i - RUN] if row else own


def _publish_run(sums: cute.Tensor) -> None:
    target = memory.shared(PREFIXES) + 4 * ((inputs.first_token() // RUN + 1) * WIDTH + inputs.first_channel())
    for start in (0, 4):
        memory.store(target + 4 * start, [sums[RUN * (RUN - 1) + start + i] for i in range(4)])
    cute.arch.sync_threads()


def _scan_runs(work: Work) -> Int32:
    """Turn the runs' sums into prefixes, and store the part's decay. Each thread has a channel.

    Return the highest level whose half blocks all decay by at most `MAX_EXPONENT`, in every channel.
    """
    address, prefixes = memory.shared(PREFIXES) + 4 * thread(), [Float32(0)]
    for run in range(1, RUNS + 1):
        prefixes.append(prefixes[-1] + tiles.load_floats(address + 4 * WIDTH * run)[0])
    for run, prefix in enumerate(prefixes):
        memory.store(address + 4 * WIDTH * run, [prefix])
    memory.store(work.decays + Int64(4 * thread()), [exp2(prefixes[-1])])
    level = Int32(SAFE_LEVEL)
    for above in range(TOP_LEVEL - RUN_LEVEL):
        reaches = (prefixes[run] - prefixes[run + (1 << above)] for run in range(0, RUNS, 1 << above))
        level = where(functools.reduce(cute.arch.fmax, reaches) <= MAX_EXPONENT, Int32(RUN_LEVEL + 1 + above), level)
    memory.store(memory.shared(LEVELS) + 4 * tiles.warp(), [cute.arch.warp_redux_sync(level, "min")], lane() == 0)
    cute.arch.sync_threads()
    return memory.uniform(functools.reduce(minimum, memory.load(memory.shared(LEVELS), 4)))


def _packed(values: list[Float32], config: Config) -> list[Int32]:
    return [pack(values[i], values[i + 1], config) for i in range(0, len(values), 2)]


def _unit_vectors(rows: Rows, scale: Float32 | float, config: Config) -> Rows:
    result = []
    for words in rows:
        values = inputs.widened(words, config)
        factor = scale * inputs.inverse_norm(values)
        result.append(_packed([value * factor for value in values], config))
    return result


def _times(words: list[Int32], factors: list[Int32]) -> list[Int32]:
    code = "mul.rn.bf16x2 {$w0}, {$r0}, {$r1};"
    pairs = zip(words, factors, strict=True)
    return [cute.arch.inline_ptx(code, write_only_types=[Int32], read_only_args=list(pair)) for pair in pairs]


def _store_decayed(p: Preparation, work: Work, q: Rows, k: Rows, sums: cute.Tensor, config: Config) -> None:
    """Add the earlier runs to `sums`, and store `k * F`, `q * F` and `k * E`."""
    earlier, totals = _own_floats(PREFIXES, inputs.first_token() // RUN), _own_floats(PREFIXES, RUNS)
    own = Int64(2 * (inputs.first_token() * WIDTH + inputs.first_channel()))
    buffers = p.scratch.decayed_k, p.scratch.decayed_q, p.scratch.last_k
    targets = [own + tiles.scratch_address(buffer, p.sizes, work.local_head, work.part, WIDTH) for buffer in buffers]
    for row in range(RUN):
        for channel in range(RUN):
            sums[RUN * row + channel] += earlier[channel]
        from_start = _packed([exp2(sums[RUN * row + channel]) for channel in range(RUN)], config)
        to_end = _packed([exp2(totals[channel] - sums[RUN * row + channel]) for channel in range(RUN)], config)
        decayed = _times(k[row], from_start), _times(q[row], from_start), _times(k[row], to_end)
        for target, words in zip(targets, decayed, strict=True):
            memory.store(target + 2 * WIDTH * row, words, inputs.is_token(work, row))


def _pivots(sums: cute.Tensor, level: Int32, half: int) -> list[Float32]:
    """Return G at the pivot of one half of this thread's run: the last token in the first half of its block."""
    middle = (inputs.first_token() >> level << level) + (1 << level >> 1)
    of_runs = _own_floats(PREFIXES, maximum(middle >> RUN_LEVEL, 0))
    of_run, of_half = ([sums[RUN * row + channel] for channel in range(RUN)] for row in (3, 4 * half + 1))
    choices = zip(of_runs, of_run, of_half, strict=True)
    return [where(level > RUN_LEVEL, high, where(level == RUN_LEVEL, own, low)) for high, own, low in choices]


def _store_blocks(q: Rows, k: Rows, sums: cute.Tensor, level: Int32, config: Config) -> None:
    """Compute the triangles' blocks of a level, and publish them."""
    for half in (0, 1):
        pivots = _pivots(sums, level, half)
        for row in range(4 * half, 4 * half + 4):
            exponents = [sums[RUN * row + channel] - pivot for channel, pivot in enumerate(pivots)]
            left, right = (_packed([exp2(sign * x) for x in exponents], config) for sign in (1, -1))
            for tile, operand, factors in [(LEFT_K, k, left), (LEFT_Q, q, left), (KEYS, k, right)]:
                inputs.store_row(memory.shared(tile), row, _times(operand[row], factors))
    triangles.publish()
    overlaps, scores = triangles.product(LEFT_K, config), triangles.product(LEFT_Q, config)
    wgmma.wait_wgmma()
    triangles.store(overlaps, scores, level, config)
    triangles.publish()


@cute.jit
def store_triangles(p: Preparation, work: Work, config: Config) -> None:
    gate, key_head, sums = p.gate, quotient(work.head, p.sizes.group), cute.make_rmem_tensor(RUN * RUN, Float32)
    raw = inputs.load_rows(gate.raw_g, work, work.head)
    bias, rate = inputs.read_cell(gate.dt_bias, work.head, thread(), thread() < WIDTH), inputs.read_rate(gate, work)
    beta = inputs.read_beta(gate, work, thread())
    k, q = inputs.load_rows(p.inputs.k, work, key_head), inputs.load_rows(p.inputs.q, work, key_head)
    memory.store(memory.shared(BIASES) + 4 * thread(), [bias])
    memory.store(memory.shared(BETAS) + 4 * thread(), [beta], thread() < TOKENS)
    cute.arch.sync_threads()
    if gate.lower_bound < 0:
        _sum_run(sums, raw, rate, gate, work, True, config)
    else:
        _sum_run(sums, raw, rate, gate, work, False, config)
    _publish_run(sums)
    lowest = _scan_runs(work)
    k, q = _unit_vectors(k, 1.0, config), _unit_vectors(q, p.sizes.scale, config)
    _store_decayed(p, work, q, k, sums, config)
    for step in cutlass.range(TOP_LEVEL + 1 - lowest, unroll=1):
        _store_blocks(q, k, sums, TOP_LEVEL - step, config)
