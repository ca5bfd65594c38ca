"""An attention call as the kernels see it. Nearly all of it is a run-time value, and so needs no new compilation.

One description serves all the attention operations. MLA's keys have a rope part that lies apart from the rest.
"""

import dataclasses
from typing import Literal, NamedTuple

import torch

from hal_cuda.common.arguments import Divisor, Field, Int32, Vector, is_aligned, power_of_two, vector, vector_of
from hal_cuda.common.sequences import UNBOUNDED, Absent, Matrix, Sequences, matrix

ROUND_BLOCK = 128
"""An MLA prefill divides the keys among its rounds in blocks of this many."""

MIN_KEYS_TO_SPLIT = 1024
"""The work queue splits no tile with fewer keys than this."""

BAND = 8
"""The tiles of this many KV heads run side by side, so that their keys stay in L2."""

MAX_SOFTCAP = 1e30
"""The largest softcap that the wrappers and `hopper` take: it and its inverse stay normal in fp32."""

FP16_BOOST = 7
"""fp16 weights of the softmax are scaled by 2^7. Without that, those below 2^-25 of the largest would round to 0."""

NAN_KEY_BYTES = 2048
"""The size of the widest key: an fp32 latent."""


def keys_per_accumulator(is_fp16: bool) -> int:
    """Return the most keys whose products may be added up in a tensor core's accumulator.

    It truncates, so each key loses up to 2^-25 of the total. This many lose less than one rounding of the output.
    """
    return 1 << 13 if is_fp16 else 1 << 15


class Rows(NamedTuple):
    """`[T, H, D]`, with its strides."""

    pointer: torch.Tensor
    token: int
    head: int
    channel: int


def rows(tensor: Field) -> Rows:
    return Rows(tensor.pointer, *tensor.value.stride())


class Scale(NamedTuple):
    """A number, times a value for each KV head if there is a vector of them."""

    number: float
    heads: Vector


NO_SCALE = Scale(1.0, vector(None))


def scale(value: Field) -> Scale:
    """Describe a field that holds a float, a tensor or None."""
    number = 1.0 if value.value is None or isinstance(value.value, torch.Tensor) else float(value.value)
    return Scale(number, vector_of(value, broadcast=True))


class Pages(NamedTuple):
    """`[pages, page_size, kv_heads, D]`, with its strides."""

    pointer: torch.Tensor
    page: int
    token: int
    head: int
    channel: int


def pages(part: Field, is_paged: bool) -> Pages:
    """Describe a part of a cache. One without an axis of heads is shared by all heads.

    An unpaged cache has a page for each token. It gets that stride for both, so that TMA can take it for a single page.
    """
    page, token, *head, channel = part.value.stride() if is_paged else (part.value.stride(0), *part.value.stride())
    return Pages(part.pointer, page, token, sum(head), channel)


class Bias(NamedTuple):
    softcap: float  # 0 for none
    slopes: Vector


class Masks(NamedTuple):
    """`key_ranges` and `tree_mask`, of which one may be missing."""

    starts: Vector  # of `key_ranges`
    to_end: int  # the bytes from a range's start to its end
    tree: Matrix
    tree_width: Int32  # 0 if there is no tree


def masks(key_ranges: Field, tree_mask: Field) -> Masks | Absent:
    ranges, tree = key_ranges.value, tree_mask.value
    if ranges is None and tree is None:
        return ()
    to_end = 0 if ranges is None else ranges.stride(1) * ranges.itemsize
    width = 0 if tree is None else min(tree.shape[1], UNBOUNDED)
    return Masks(vector_of(key_ranges), to_end, matrix(tree_mask), Int32(width))


class RowCache(NamedTuple):
    """One of the two caches of `compressed_attention`, and the batch with its table."""

    batch: Sequences
    latent: Pages
    rope: Pages
    exponents: Pages | Absent


class Entries(NamedTuple):
    """The compressed entries, and which of them each query sees."""

    cache: RowCache
    ratio: Divisor
    positions: Matrix
    kind: Int32  # of `positions`, as in a `Vector`. Without them it is 0, and a query sees all complete entries
    k: Int32


class Caches(NamedTuple):
    """Where "compressed" keys are looked up."""

    recent: RowCache
    window: Int32
    entries: Entries
    is_located: Int32  # whether `locate_queries` has filled the next two
    located: torch.Tensor  # int32: the `QueryRecord`s
    widened: torch.Tensor  # [rows, D]: 16-bit copies of FP8 rows, each a latent and then its rope part


class AttentionParams(NamedTuple):
    batch: Sequences
    kv_heads: Int32
    group: Divisor  # query heads per KV head
    q: Rows
    k: Pages
    v: Pages | Absent  # without them, the keys are the values
    out: Rows
    lse: Matrix
    scale: Scale
    k_scale: Scale
    v_scale: Scale
    sinks: Vector
    window_right: Int32  # a query sees this many positions after its own
    window_left: Int32 = Int32(UNBOUNDED)  # and this many before it
    bias: Bias | Absent = ()
    q_rope: Rows | Absent = ()
    k_rope: Pages | Absent = ()
    tile_scales: Pages | Absent = ()  # for each 128 channels of each key
    # The real batch of a sparse call. `batch` then has a sequence for each query, and the positions for a table.
    sparse_batch: Sequences | Absent = ()
    masks: Masks | Absent = ()
    caches: Caches | Absent = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """The part of a call that is compiled in, beside its dtypes. Triton code has it as `TRAITS`.

    Keys are "cached" behind a page table, "sparse" at selected positions, "expanded" into scratch memory, or the rows
    of `compressed_attention`: "listed" by their addresses, or "compressed", to be looked up in its two caches.
    """

    keys: Literal["cached", "sparse", "listed", "compressed", "expanded"] = "cached"  # how the keys are found
    key_size: int
    rope_size: int = 0
    value_size: int
    listed_latent: int = 0  # the channels of a listed or compressed key that come before its rope part
    aligned: bool
    biased: bool  # there is a `Bias`, or a scale that may not be above 0
    masked: bool = False  # there are `Masks`
    fp8: bool = False
    native_fp8: bool = False  # and the GPU can convert it
    fp8_q: bool = False  # the queries are FP8 too
    int8: bool = False
    unscaled_rope: bool = False  # `k_scale` does not apply to the rope part

    # `TileConfig.applied_to` sets these.
    block_d: int = 128  # the most channels in one Triton block; wider rows are held in chunks
    evict_first: bool = False  # no other program wants the same keys, so L2 need not keep them
    warps_split_keys: bool = False  # the tile has so few rows that the warps divide a block's keys instead
    checks_lookups: bool = False  # missing pages are found in the main loop, and not by a scan before it
    copies_early: bool = False  # the next block's copies start before the softmax, and not after the PV GEMM
    hoists: bool = True  # the compiler may hoist loop-invariant code, which saves instructions and takes registers
    promotes: bool = True  # see `triton.mainloop`

    @property
    def quantized(self) -> bool:
        return self.fp8 or self.int8

    @property
    def has_gaps(self) -> bool:
        """Whether any key may be one that the query does not see."""
        return self.keys in ("sparse", "compressed")

    @property
    def key_width(self) -> int:
        """The channels of a key, padded to whole chunks."""
        return self._width(self.key_size) + self._width(self.rope_size)

    @property
    def value_width(self) -> int:
        return self._width(self.value_size)

    @property
    def value_chunk(self) -> int:
        return self._chunk(self.value_size)

    @property
    def value_chunks(self) -> int:
        return self.value_width // self.value_chunk

    @property
    def partial_width(self) -> int:
        """The floats in a row of partial results: `acc_o`, `row_max` and `row_sum`, padded to 32 bytes."""
        return self.value_width + 8

    def _chunk(self, size: int) -> int:
        return min(self.block_d, power_of_two(size, 16))

    def _width(self, size: int) -> int:
        return size + -size % self._chunk(size)


def allows_vectors(rows: list[torch.Tensor], pages: list[torch.Tensor]) -> bool:
    """Return `Traits.aligned`, which also needs the strides of pages and tokens to fit 32 bits."""
    return is_aligned(*rows, *pages) and all(stride < 2**32 for part in pages for stride in part.stride()[:2])


def needs_biased(value: float | torch.Tensor) -> bool:
    """Return whether a scale of the scores needs `Traits.biased`."""
    return isinstance(value, torch.Tensor) or value < 1e-20


class SplitRule(NamedTuple):
    """The sequences that the split-KV schedule takes. The persistent one has the others."""

    max_queries: Int32
    min_keys: Int32


class Selection(NamedTuple):
    """The sequences that a persistent kernel takes, beside its `SplitRule`: those whose flag is `wanted`."""

    flags: Vector  # without them, it takes all
    wanted: Int32


class Span(NamedTuple):
    """An MLA prefill's round, as a range of all sequences' blocks of keys."""

    first: Int32
    blocks: Int32
    end: Int32  # no round goes past this block
