"""The Hopper kernel's arguments, and what it is compiled for."""

import dataclasses
from typing import Any, NamedTuple

from hal_cuda.attention.cute.params import SplitKVParams, WorkQueue
from hal_cuda.attention.params import AttentionParams
from hal_cuda.attention.sm90.configs import Sm90Config
from hal_cuda.attention.sm90.load_policy import LoadPolicy


class Arguments(NamedTuple):
    """The kernel sees each tensor as its address."""

    params: AttentionParams
    schedule: SplitKVParams | WorkQueue
    load_policy: LoadPolicy


@dataclasses.dataclass(frozen=True)
class Key:
    """The cache on disk knows a kernel by the config alone, so each optional argument needs a field there."""

    config: Sm90Config
    types: Any = dataclasses.field(repr=False)  # of the `Arguments`
