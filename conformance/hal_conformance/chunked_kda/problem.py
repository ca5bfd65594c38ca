"""A `chunked_kda` call with its expected result."""

from typing import Any

from hal_conformance.chunked_kda.oracle import oracle
from hal_conformance.recurrent_kda.problem import PER_TOKEN
from hal_conformance.state_slots.oracle import Answer
from hal_conformance.state_slots.problem import StateProblem

CHUNK, CHUNK_WORK = 64, 10_000  # CHUNK_WORK is the cost of CHUNK tokens of one head, in 16 bits


class ChunkedKDAProblem(StateProblem):
    per_token = PER_TOKEN

    def _work(self, tokens: int, sequences: int) -> int:
        chunks = tokens * self._out.itemsize**2 // (4 * CHUNK) + sequences  # fp32 takes shorter chunks
        return int(chunks * self._out.shape[1] * CHUNK_WORK)

    def _oracle(self, **arguments: Any) -> Answer:
        return oracle(**arguments)
