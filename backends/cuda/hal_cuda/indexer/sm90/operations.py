"""`hopper`: `indexer_scores` and `indexer_topk` for sm90. Their scores have the same bits as `triton`'s."""

import functools
from collections.abc import Iterator

import torch

import hal
from hal_cuda.common.arguments import types_of
from hal_cuda.common.declaring import hopper_kernel
from hal_cuda.compile import cute_cache, driver, launch
from hal_cuda.compile.binding import Planner
from hal_cuda.indexer.params import QUERY_TILE_BYTES, QUERY_TILES, WINDOW, Call
from hal_cuda.indexer.scorer import Scorer, Submit
from hal_cuda.indexer.scores import OPTIONS
from hal_cuda.indexer.sm90.config import HEAD_SIZE, Config
from hal_cuda.indexer.topk import TOPK_OPTIONS, plan_topk
from hal_cuda.indexer.traits import MAX_TILE_HEADS, is_dense

MIN_PRODUCTS = 1 << 26  # of a head and a key, for a call to repay the launch of the pre-pass


class HopperScorer(Scorer):
    def __init__(self, call: Call) -> None:
        from hal_cuda.indexer.triton_list_tiles import list_query_tiles

        super().__init__(call, QUERY_TILES)
        arguments = self._inputs._replace(entries=()), WINDOW, QUERY_TILES  # only the pre-pass counts entries
        config = Config(call.q.shape[1], types_of(arguments))
        self._tile_queries = config.tile_queries
        constants = {"QUERIES": config.tile_queries, "OVERLAP": self._gpu.overlaps_launches}
        self._listing = launch.bind(self._binder, list_query_tiles, (self._inputs, WINDOW, QUERY_TILES), constants)
        self._scoring = self._binder.bind(cute_cache.load(_compile, config), arguments)

    def _plan_launch(self, call: Call, sizes: dict[str, int]) -> Submit:
        listing, _, listing_sizes = self._listing.at((0, 1, 1), sizes)
        scoring, grid, scoring_sizes = self._scoring.at((self._gpu.multiprocessors, 1, 1), sizes)
        spare_tiles = sizes["sequences"] + 2  # each sequence may end in a partial tile, and the window may cut two

        def submit(stream: int, values: list[int], rows: int) -> None:
            count = rows // self._tile_queries + spare_tiles
            tiles = self._runtime.allocate(QUERY_TILE_BYTES * count, stream)
            try:
                values += tiles, count
                listing.launch((count, 1, 1), stream, values, listing_sizes)
                scoring.launch(grid, stream, values, scoring_sizes)
            finally:
                self._runtime.free(tiles)  # only later work on this stream can get it

        return submit


def _compile(config: Config) -> driver.Submit:
    from hal_cuda.compile.cute_entry import compile_for_sm90
    from hal_cuda.indexer.sm90.kernel import launch

    return compile_for_sm90(launch, config)


def _preference(call: Call) -> int:
    """Rank above `triton` for large calls, except decodes of one query: there both kernels only wait for the keys."""
    tokens, heads, _ = call.q.shape
    is_faster = tokens > len(call.batch) and tokens * heads * call.batch.most_keys(call.cache) >= MIN_PRODUCTS
    return hal.Preference.TUNED if is_faster else hal.Preference.PORTABLE - 1


def _declines(call: Call) -> Iterator[str]:
    _, heads, head_size = call.q.shape
    if call.q.dtype != torch.float8_e4m3fn or not call.cache.is_fp8:
        yield f"needs FP8 queries and keys, got {call.q.dtype} and {call.cache.dtype}"
    if heads > MAX_TILE_HEADS or head_size != HEAD_SIZE:
        yield f"needs at most {MAX_TILE_HEADS} heads of {HEAD_SIZE}, got {heads} of {head_size}"
    if not is_dense(call):
        yield "needs contiguous pages, queries and rows of scores, with pages and queries at multiples of 16 bytes"


_declare = functools.partial(hopper_kernel, preference=_preference, declines=_declines)


@_declare("indexer_scores", options=OPTIONS)
def hopper_indexer_scores(call: hal.IndexerScoresCall) -> Planner[hal.IndexerScoresCall]:
    return HopperScorer(call).plan_scores


@_declare("indexer_topk", options=TOPK_OPTIONS)
def hopper_indexer_topk(call: hal.IndexerTopkCall) -> Planner[hal.IndexerTopkCall]:
    return functools.partial(plan_topk, HopperScorer(call))
