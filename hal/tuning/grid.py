"""The steps at which tuning times the kernels: a coarse grid, and the points between two of its points."""

import itertools
import random
from collections.abc import Collection, Iterator
from typing import NamedTuple

from hal.model.serving import Serving
from hal.tuning.inputs import Step

SEQUENCES = (1, 8, 64, 256)
CONTEXTS = (512, 4096, 32768)
CHUNKS = (256, 2048, 8192)
SEQUENCES_WITH_A_CHUNK = (1, 64)  # a prompt alone, and one beside decodes
MAX_KEYS = 1 << 18  # of all the sequences that are not the longest


class Point(NamedTuple):
    sequences: int
    queries: int  # of each sequence but the prompt
    chunk: int  # the tokens of the first sequence if it is a prompt, or else 0
    context: int

    def step(self, spec: Serving) -> Step:
        """Give one sequence the whole context, and the others uneven lengths, as in a server.

        Dispatch cannot tell whether a prompt or a decode beside it has the longest context, and a kernel may be slow
        at either. So a decode gets the whole context, and the prompt half of it.
        """
        q_lens = [self.queries] * self.sequences
        if self.chunk:
            q_lens[0] = max(1, min(self.chunk, spec.max_tokens - sum(q_lens[1:])))
        rng, most = random.Random(0), min(self.context, MAX_KEYS // self.sequences)
        lengths = [self.context, *(rng.randint(most // 4, most) for _ in q_lens[1:])]
        if self.chunk and self.sequences > 1:
            lengths[:2] = self.context // 2, self.context
        return Step(q_lens, list(map(max, q_lens, lengths)))


def coarse(spec: Serving, has_prompts: bool, max_batch: int) -> Iterator[Point]:
    """Yield decodes with and without drafts, and prompts alone and beside decodes, within the model's limits."""
    for context in sorted({min(context, spec.max_context) for context in CONTEXTS}):
        for sequences, queries in itertools.product(SEQUENCES, sorted({1, spec.speculative_tokens + 1})):
            yield Point(min(sequences, max_batch), queries, 0, context)
        for sequences, chunk in itertools.product(SEQUENCES_WITH_A_CHUNK, CHUNKS if has_prompts else ()):
            yield Point(min(sequences, max_batch), 1, min(chunk, spec.max_tokens, spec.max_context), context)


def gaps(points: Collection[Point]) -> Iterator[tuple[Point, Point, Point]]:
    """Yield each two neighbours along an axis that have powers of two between them, and a point at the middle one."""
    for axis in Point._fields:
        lines: dict[Point, list[Point]] = {}
        for point in sorted(points):
            if getattr(point, axis):  # a step without a prompt is no neighbour of one with a prompt
                lines.setdefault(point._replace(**{axis: 0}), []).append(point)
        for low, high in itertools.chain(*map(itertools.pairwise, lines.values())):
            first, last = ((getattr(point, axis) - 1).bit_length() for point in (low, high))
            if last - first > 1:
                yield low, high, low._replace(**{axis: 1 << (first + last) // 2})
