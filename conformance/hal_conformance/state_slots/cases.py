"""The cases about sequences and slots, as changes to a `PromptRecipe`.

- `slots/`: null slots, and slots past the end of the pool.
- `initial/`: new prompts in dirty slots, and prompts that start from a cached prefix.
- `checkpoint/`: offsets in any order, repeated, and out of range.
- `length/`, `bounds/`: empty sequences and padding; broken `cu_seqlens`.
"""

from typing import Any

import torch

from hal_conformance.harness.views import STRIDED

_FOUR: dict[str, Any] = {"lengths": [2] * 4, "padding": 1}
_THREE: dict[str, Any] = {"lengths": [3, 2, 2], "pool": 8}
_INDICES = ("cu_seqlens", "state_indices", "initial_indices", "checkpoint_offsets", "checkpoint_indices")

SEQUENCES: dict[str, dict[str, Any]] = {  # also for a decode, as no sequence is longer than 3
    "slots/null": _THREE | {"slots": [0, 4, -1]},
    "slots/all-null": _THREE | {"slots": [0, 0, 0]},
    "slots/past-the-end": _THREE | {"slots": [8, 7, 2**31 - 1], "padding": 1},
    "slots/beyond-int32": _THREE | {"slots": [2**32 + 1, 3, 2 - 2**32], "indices": torch.int64},
    "length/empty-sequences": {"lengths": [0, 3, 0, 1, 0], "slots": [1, 2, 99, 3, 4]},
    "length/padding": {"lengths": [2, 3, 0], "padding": 70},
    "bounds/late-start": {"lengths": [3, 2], "bounds": [2, 3, 5]},
    "bounds/negative": _FOUR | {"bounds": [-2, -1, 4, 6, 8]},
    "bounds/past-the-tokens": _FOUR | {"bounds": [0, 2, 5, 10, 10]},
    "bounds/descending": {"lengths": [2] * 5, "padding": 1, "bounds": [0, 2, 6, 4, 8, 10]},
    "bounds/descending-at-the-end": _FOUR | {"bounds": [0, 2, 4, 6, 5]},
    "bounds/far-overlap": {"lengths": [1] * 140, "bounds": [*range(135), *range(3, 9)]},
    "size/no-sequences": {"lengths": [], "padding": 2},
    "size/no-tokens": {"lengths": [0, 0]},
    "size/no-slots": _THREE | {"slots": [1, 0, -1], "pool": 0},
}
PROMPTS: dict[str, dict[str, Any]] = SEQUENCES | {
    "initial/none": {"initial": False},
    "initial/null": _THREE | {"slots": [1, 2, 3], "initial": [0, 2, -1]},
    "initial/shared-prefix": _THREE | {"slots": [1, 2, 3], "initial": [5, 5, 3]},
    "initial/past-the-end": _THREE | {"slots": [1, 2, 0], "initial": [8, 2, 8]},
    "checkpoint/vector": {"offsets": [4, 1]},
    "checkpoint/any-order": {"lengths": [70], "offsets": [[64, 17, 70, 1, 17, 65]]},
    "checkpoint/skipped": _THREE
    | {"slots": [1, 2, 0], "offsets": [[0, 4], [-1, 1], [1, 2]], "checkpoints": [[3, 9], [4, -1], [5, 6]]},
    "checkpoint/past-the-end": _THREE | {"slots": [1, 2, 3], "offsets": [1, 1, 2], "checkpoints": [4, 8, 5]},
    "checkpoint/over-the-start": {"lengths": [9], "slots": [1], "initial": [2], "offsets": [[2, 1]]}
    | {"checkpoints": [[2, 3]]},
    "checkpoint/no-columns": {"offsets": [[], []]},
    "layout/strided-indices": {"offsets": [[2, 3], [1, 0]], "views": dict.fromkeys(_INDICES, STRIDED)},
}
