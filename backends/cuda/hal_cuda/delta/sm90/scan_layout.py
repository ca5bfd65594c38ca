"""The scan's shared memory: a pipeline whose stages each hold one part, and a tile of outputs for each consumer."""

from hal_cuda.common.sm90.layout import Pipeline
from hal_cuda.delta.sm90.config import MOST_CONSUMERS, NARROW, WIDE, Config

OUTPUTS = 0

# A stage's tiles, by their offsets. With factors, k is also the last operand.
K, V, Q, SOLVER, SCORES, DECAYS = 0, WIDE, 2 * WIDE, 3 * WIDE, 3 * WIDE + NARROW, 4 * WIDE
LAST_K = DECAYS + 1024


def pipe(config: Config) -> Pipeline:
    start, (size, stages) = MOST_CONSUMERS * NARROW, (LAST_K, 3) if config.has_factors else (LAST_K + WIDE, 2)
    return Pipeline(start, size, stages, start + size * stages, released_by_threads=True)


def shared_bytes(config: Config) -> int:
    return pipe(config).barriers + 16 * pipe(config).stages
