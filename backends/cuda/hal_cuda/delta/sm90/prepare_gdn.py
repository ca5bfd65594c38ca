"""The triangles of a head with one gate. They are products of the raw q and k, scaled by their norms and decays."""

from cutlass import Float32, Int32, Int64, cute

from hal_cuda.common import cute_memory as memory
from hal_cuda.common.arguments import KINDS
from hal_cuda.common.cute_block import lane, thread
from hal_cuda.common.cute_dtypes import read_float
from hal_cuda.common.ptx import exp2, quotient, where
from hal_cuda.common.sm90 import wgmma
from hal_cuda.delta.params import Gate, Preparation
from hal_cuda.delta.sm90 import prepare_inputs as inputs
from hal_cuda.delta.sm90 import prepare_triangles as triangles
from hal_cuda.delta.sm90 import tiles
from hal_cuda.delta.sm90.config import TOKENS, Config
from hal_cuda.delta.sm90.prepare_inputs import Work
from hal_cuda.delta.sm90.prepare_triangles import BETAS, FLOATS, KEYS, LEFT_Q

SUMS, K_SCALES, Q_SCALES = (FLOATS + 4 * TOKENS * index for index in range(3))  # a float for each token


def _store_gates(gate: Gate, work: Work, config: Config) -> None:
    """Store the running sums of the gates, and the betas. Each lane of the first warp has two tokens."""
    tokens, rate = [2 * lane(), 2 * lane() + 1], inputs.read_rate(gate, work)
    bias, gates = inputs.read_cell(gate.dt_bias, work.head, Int32(0), lane() >= 0), []
    for token in tokens:
        address = tiles.row_address(gate.raw_g, work.part.first + token, work.head)
        x = bias + read_float(address, Int32(KINDS[config.dtype]), token < work.part.count)
        own = where(gate.lower_bound < 0, *(inputs.log2_decay(x, rate, gate, bounded) for bounded in (True, False)))
        gates.append(where(token < work.part.count, own, 0))
    total = gates[0] + gates[1]
    for distance in (1, 2, 4, 8, 16):
        total += where(lane() >= distance, memory.shuffle(total, (lane() - distance) & 31), 0)
    memory.store(memory.shared(SUMS) + 8 * lane(), [total - gates[1], total])
    memory.store(memory.shared(BETAS) + 8 * lane(), [inputs.read_beta(gate, work, token) for token in tokens])


def _store_operand(rows: inputs.Rows, tile: int, scales: int, scale: Float32 | float, config: Config) -> None:
    for row, words in enumerate(rows):
        inputs.store_row(memory.shared(tile), row, words)
        norm = scale * inputs.inverse_norm(inputs.widened(words, config))
        memory.store(memory.shared(scales) + 4 * (inputs.first_token() + row), [norm], inputs.first_channel() == 0)


def _of_token(floats: int, token: Int32 | int) -> Float32:
    return tiles.load_floats(memory.shared(floats) + 4 * token)[0]


def _store_factors(work: Work) -> None:
    """Store the row of `decays`. Each of the first 64 threads has a token."""
    own, total, k_scale = _of_token(SUMS, thread()), _of_token(SUMS, TOKENS - 1), _of_token(K_SCALES, thread())
    factors = k_scale * exp2(own), _of_token(Q_SCALES, thread()) * exp2(own), k_scale * exp2(total - own), exp2(total)
    for index, factor in enumerate(factors):
        memory.store(work.decays + Int64(4 * thread()) + 4 * TOKENS * index, [factor])


def _scale(overlaps: cute.Tensor, scores: cute.Tensor) -> None:
    """Apply the norms and the decay from each column's token to each row's."""
    rows = [[_of_token(floats, tiles.own_row() + half) for floats in (SUMS, K_SCALES, Q_SCALES)] for half in (0, 8)]
    for j in range(TOKENS // 8):
        sums, scales = (tiles.of_columns(memory.shared(floats), j) for floats in (SUMS, K_SCALES))
        for i in range(4):
            row_sum, k_scale, q_scale = rows[i // 2]
            decay = exp2(row_sum - sums[i % 2]) * scales[i % 2]
            overlaps[4 * j + i] *= decay * k_scale
            scores[4 * j + i] *= decay * q_scale


@cute.jit
def store_triangles(p: Preparation, work: Work, config: Config) -> None:
    key_head = quotient(work.head, p.sizes.group)
    k, q = inputs.load_rows(p.inputs.k, work, key_head), inputs.load_rows(p.inputs.q, work, key_head)
    if memory.uniform(thread()) == 0:
        _store_gates(p.gate, work, config)
    _store_operand(k, KEYS, K_SCALES, 1.0, config)
    _store_operand(q, LEFT_Q, Q_SCALES, p.sizes.scale, config)
    triangles.publish()
    if thread() < TOKENS:
        _store_factors(work)
    cute.arch.sync_warp()
    overlaps, scores = triangles.product(KEYS, config), triangles.product(LEFT_Q, config)
    wgmma.wait_wgmma()
    _scale(overlaps, scores)
    triangles.store(overlaps, scores, None, config)
    triangles.publish()
