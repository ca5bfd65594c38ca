"""How the producer may read a cache. These are run-time values, so one kernel serves every layout."""

from typing import NamedTuple

from hal_cuda.attention.cute.config import GROUP
from hal_cuda.attention.params import AttentionParams, Traits
from hal_cuda.common.arguments import Int32


class LoadPolicy(NamedTuple):
    use_tma: Int32  # whether TMA may copy groups of keys
    policy: int


def allows_tma(params: AttentionParams, traits: Traits) -> bool:
    """Return whether each group of keys lies in one page, and no stride that TMA needs is 0."""
    batch, parts = params.batch, [part for part in (params.k, params.k_rope, params.v) if part]
    is_paged = traits.keys != "expanded" and batch.table.address != 0
    in_groups = not is_paged or (batch.page_size.value % GROUP == 0 and all(part.page for part in parts))
    by_head = [part for part in (params.k, params.v) if part and params.kv_heads > 1]
    return in_groups and all(part.token for part in parts) and all(part.head for part in by_head)
