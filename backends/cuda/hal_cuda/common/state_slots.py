"""The sequences and slots of a call that updates a pool of states, as the argument of `triton_state_slots`."""

from typing import Any, NamedTuple

from hal_cuda.common.arguments import Field, Int32, Vector, field, int32, int64, vector_of
from hal_cuda.common.arrays import Matrix, matrix_of


class Slots(NamedTuple):
    starts: Vector  # `cu_seqlens`
    finals: Vector  # `state_indices`
    origins: Vector  # `initial_indices`
    offsets: Matrix  # `checkpoint_offsets`
    checkpoints: Matrix  # `checkpoint_indices`
    columns: Int32  # of those two
    sequences: Int32
    tokens: Int32
    pool: int  # the number of slots


def slots_of(call: Any) -> Slots:
    """Describe a call's index tensors. Those that its record lacks are absent. `counts` gives the variables."""
    origins, offsets, checkpoints = (
        Field(name, getattr(call, name, None))
        for name in ("initial_indices", "checkpoint_offsets", "checkpoint_indices")
    )
    vectors = field(call, "cu_seqlens"), field(call, "state_indices"), origins
    columns = Int32(0 if offsets.value is None else offsets.value.shape[1])
    sizes = columns, int32("sequences"), int32("tokens"), int64("pool")
    return Slots._make([*map(vector_of, vectors), matrix_of(offsets), matrix_of(checkpoints), *sizes])


def counts(call: Any) -> dict[str, int]:
    return {"sequences": len(call.state_indices), "tokens": len(call.out), "pool": len(call.state)}


def later_spans(tokens: int, length: int) -> int:
    """Return how many spans of that length `triton_state_slots.find_span` numbers after each sequence's first."""
    return (tokens - 1) // length
