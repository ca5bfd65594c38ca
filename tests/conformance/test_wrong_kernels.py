"""Each deliberately wrong kernel fails the case meant for it, for the right reason, and the reference does not."""

import importlib

import pytest

import hal
from hal.ops import OPERATIONS
from hal_conformance.harness import wrong
from hal_conformance.outcome import Status

PACKAGES = ["topk", "attention", "write_kv", "merge_attention", "find_prefixes", "mla"]
PACKAGES += ["candidates", "write_latent", "indexer", "attn_res", "recurrent_kda", "chunked_kda", "conv"]
PACKAGES += ["compressed_attention", "compress_kv"]
KERNELS = {f"wrong_{name}": importlib.import_module(f"hal_conformance.{name}.wrong") for name in PACKAGES}
REGISTRY = hal.Registry(extra={"wrong": wrong, **KERNELS})

TOPK = [
    ("compares_in_bf16", "known/clustered-1-row", "selection"),
    ("ties_go_high", "known/ties-rerun", "ties"),
    ("nan_wins", "known/nan", "selection"),
    ("negative_zero_loses", "value/zeros-fp16-any", "ties"),
    ("flushes_denormals", "value/denormals-bf16-any", "selection"),
    ("skips_masked_scores", "known/masked", "count"),
    ("trusts_its_sample", "medium/few-values-fp32-any", "selection"),
    ("gives_each_slice_a_quota", "long/packed-fp32-any", "selection"),
    ("reads_whole_vectors", "known/short-rows", "range"),
    ("absolute_positions", "window/starts-only-any", "range"),
    ("unsigned_lengths", "known/negative-lengths", "range"),
    ("truncates_lengths", "window/beyond-int32-any", "count"),
    ("ignores_next_n", "window/next-n-any", "range"),
    ("ignores_next_n", "property/fp32-stable", ""),
    ("ignores_order", "short/gaussian-fp32-index", "order"),
    ("trusts_max_len", "window/max-len-too-small-any", "count"),
    ("stops_at_k_4096", "size/k-4097-fp32-any", "count"),
    ("leaves_padding_unwritten", "known/short-rows", "output written"),
    ("stores_whole_vectors", "size/k-odd-fp32-any", "guard bytes"),
    ("cleans_scores_in_place", "known/nan", "inputs unchanged"),
    ("takes_width_for_stride", "known/misaligned", "selection"),
    ("aligns_its_pointer", "layout/misaligned-bf16-any", "selection"),
    ("wraps_offsets", "offset/rows-any", "selection"),
    ("ignores_workspace", "bounded-memory/stable", "bounded memory"),
    ("ties_vary_by_run", "reruns/medium", ""),
    ("ties_vary_by_batch", "batch-invariance/unstable", "batch invariance"),
    ("shares_scratch", "threads/short", "threads"),
    ("cannot_take_parameters", "autograd/short", "raised"),
]
CHUNKED_PREFILL = [
    ("window_one_too_short", "known/window-in-a-chunk", "out"),
    ("window_one_too_short", "window/long-chunk", "out"),
    ("window_one_too_short", "property/bf16", ""),
    ("always_causal", "option/noncausal", "out"),
    ("includes_a_range_s_end", "ranges/images", "out"),
    ("truncates_ranges", "ranges/beyond-int32", "out"),
    ("drops_the_window_beside_ranges", "ranges/window", "out"),
    ("takes_ranges_to_be_local", "ranges/shard", "out"),
    ("lets_a_tree_replace_the_causal_mask", "tree/beside-a-prompt", "out"),
    ("biases_by_local_distance", "shard/alibi", "out"),
    ("biases_by_signed_distance", "known/alibi-both-ways", "out"),
    ("cuts_at_max_kv_len", "broken/above-max-kv-len", "out"),
    ("truncates_pages", "broken/pages-int64", "broken bounds"),
    ("takes_the_first_start_for_0", "broken/q-starts-from-1", "broken bounds"),
    ("multiplies_in_tf32", "option/fp32", "out"),
    ("rounds_the_scaled_query", "shape/size-128", ""),
    ("caps_before_scaling", "option/softcap-wide", "out"),
    ("slopes_by_cache_head", "option/alibi-bf16", "out"),
    ("lse_in_base_2", "known/lse-base", "lse"),
    ("leaves_padding_unwritten", "length/padding", "output written"),
    ("cleans_the_cache", "window/garbage-behind", "inputs unchanged"),
    ("holds_all_scores", "bounded-memory/long", "bounded memory"),
]
DECODE = [
    ("hides_keys_past_the_tree", "tree/narrower-than-the-step", "out"),
    ("drafts_see_each_other", "tokens/4", "out"),
    ("loses_a_key_when_it_splits", "split/long-last", "lse"),
    ("truncates_lengths", "broken/beyond-the-table-int64", "broken bounds"),
    ("cuts_at_the_table_s_end", "broken/beyond-the-table", "broken bounds"),
    ("cuts_at_the_table_s_end", "broken/beyond-the-table-shard", "broken bounds"),
    ("cuts_at_the_table_s_end", "broken/replay-lengths", "broken bounds"),
    ("clamps_pages", "broken/pages", "broken bounds"),
    ("clamps_pages", "broken/pages-window", "broken bounds"),
    ("clamps_pages", "fused/broken-pages", "broken bounds"),
    ("clamps_table_rows", "broken/table-rows", "broken bounds"),
    ("marks_the_whole_batch", "broken/pages", "out"),
    ("leaves_the_lse_unmarked", "broken/pages", "broken bounds"),
    ("leaves_the_lse_unmarked", "broken/above-max-kv-len", "out"),
    ("trusts_the_host_s_lengths", "stale/kv-lens-grow-by-1-uncounted", ""),
    ("skips_queries_beyond_its_share", "broken/above-the-decode-s-share", "out"),
    ("plans_once_per_batch", "stale/kv-lens-grow", "out"),
    ("drops_small_weights_from_the_sum", "known/small-weights-one-query-bf16-first", "out"),
    ("drops_small_weights_from_the_sum", "known/small-weights-one-query-fp16-middle", "out"),
    ("stops_at_1024_sequences", "split/1100-sequences", "out"),
    ("weighs_unused_values_by_zero", "known/unused-cells", "out"),
    ("ignores_the_interleave", "shard/interleave-64", "out"),
    ("clamps_the_global_length_to_the_table", "shard/longer-than-the-table", "out"),
    ("counts_the_sink_per_split", "known/sink-counts-once", "out"),
    ("leaves_the_sink_out_of_the_lse", "option/sinks", "lse"),
    ("one_scale_for_all_heads", "cache/fp8-per-head", "out"),
    ("reads_int8_as_unsigned", "int8/float", "out"),
    ("reads_minus_128_as_minus_127", "int8/every-value", "lse"),
    ("rounds_int8_scales_to_bf16", "int8/per-head", "lse"),
    ("divides_zero_by_zero", "known/padded-requests", "out"),
    ("ignores_table_rows", "cache/token-table", "out"),
    ("ignores_table_rows", "golden/token-table-bf16", "out"),
    ("takes_pages_to_be_packed", "known/28-heads-on-4", "out"),
    ("wraps_page_offsets", "known/page-past-2^31", "out"),
    ("serves_64_heads_of_a_group", "shape/group-71", "out"),
    ("plans_once_per_batch", "known/replay", "graph replay"),
    ("rounds_by_batch_size", "batch-invariance/one-query", "batch invariance"),
    ("rounds_by_query_count", "batch-invariance/cuts-small", "batch invariance"),
]
WRITE_KV = [
    ("padding_goes_to_the_last_slot", "slots/only-padding", "other slots"),
    ("truncates_slots", "slots/beyond-int32", "other slots"),
    ("writes_to_a_copy", "layout/head-major", "stored"),
    ("writes_past_the_last_page", "slots/outside", "guard bytes"),
    ("multiplies_by_the_reciprocal", "fp8/near-ties", "stored"),
    ("rounds_twice", "fp8/ties", "stored"),
    ("clamps_nan", "fp8/every-bf16", "stored"),
    ("truncates", "int8/float", "stored"),
    ("rounds_ties_up", "int8/ties", "stored"),
    ("wraps_around", "int8/every-bf16", "stored"),
]
MERGE_ATTENTION = [
    ("reads_lses_in_base_2", "known/lse-base", "out"),
    ("reads_lses_in_base_2", "golden/bf16", "out"),
    ("takes_off_no_maximum", "value/far-above-zero", "out"),
    ("plus_inf_wins", "value/plus-inf", "out"),
    ("weighs_empty_parts_by_zero", "value/all-empty", "out"),
    ("reads_parts_alike", "known/head-strides", "out"),
    ("stores_the_lse_first", "in-place/part-0", "out"),
    ("stacks_its_parts", "bounded-memory/listed", "bounded memory"),
]
MLA_PREFILL = [
    ("trusts_the_host_s_lengths", "stale/kv-lens-shrink-uncounted", "out"),
    ("expands_in_tf32", "option/fp32", ""),
    ("takes_the_weight_to_be_packed", "projection/transposed", "out"),
    ("hands_the_layer_whole_pages", "projection/pair", "out"),
    ("expands_the_whole_context", "bounded-memory/layer", "bounded memory"),
    ("reports_one_chunk_s_lse", "known/lse-base", "lse"),
]
MLA_DECODE = [
    ("cuts_at_the_table_s_end", "broken/beyond-the-table", "broken bounds"),
    ("reads_the_first_tile_s_scale", "fp8/656-bytes", "out"),
    ("rounds_scales_to_bf16", "fp8/tiles-separate", "out"),
    ("takes_scales_for_powers_of_two", "fp8/656-bytes-any-scale", "out"),
    ("leaves_fp8_rope_unscaled", "fp8/one-scale", "out"),
    ("flushes_fp8_subnormals", "fp8/656-bytes-subnormal", "out"),
    ("reads_fp8_queries_as_e5m2", "fp8-q/small", "out"),
    ("rounds_the_result_of_fp8_queries", "fp8-q/tally", "out"),
    ("wraps_page_offsets", "known/page-past-2^32", "out"),
    ("serves_whole_blocks_of_64_heads", "shape/heads-96", "out"),
    ("drafts_see_each_other", "golden/plain-bf16", "out"),
    ("counts_back_from_the_local_length", "shard/drafts-rank-0", "out"),
]
SPARSE_MLA = [
    ("clamps_pages", "broken/pages-of-1", "broken bounds"),
    ("clamps_padding_to_the_first_key", "known/padding-2-tokens-8-heads", "out"),
    ("stops_at_the_first_hole", "positions/holes", "out"),
    ("stops_at_the_first_hole", "golden/fp8-bf16", "out"),
    ("counts_a_repeat_once", "positions/repeats", "out"),
    ("trusts_positions", "positions/stale-keys", "out"),
    ("truncates_positions", "positions/beyond-int32", "out"),
    ("takes_positions_to_be_local", "shard/interleave-2", "out"),
]
PACK_TOPK = [
    ("ignores_the_interleave", "shard/local-5-is-token-23", "position"),
    ("shifts_the_position_too", "starts/ragged", "position"),
    ("loses_the_sign_of_zero", "value/zeros-bf16", "score"),
]
MERGE_TOPK = [
    ("ties_go_to_the_earlier_candidate", "size/plain-any", "ties"),
    ("takes_minus_inf_for_padding", "padding/loses-to-minus-inf", "count"),
    ("lets_padding_compete", "known/empty-rank-k-3", "count"),
    ("ranks_by_the_bits", "value/zeros", "ties"),
    ("rounds_positions_by_adding_a_half", "position/just-under-2^24-any", "range"),
]
WRITE_MLA = [
    ("floors_the_exponent_last", "exponents/floor", "stored"),
    ("leaves_the_eighth_byte", "exponents/packed", "stored"),
    ("rounds_up_by_a_logarithm", "scale/powers-of-two-fp32", "stored"),
    ("always_rounds_the_scale", "cache/packed-fp32-scales", "stored"),
    ("writes_scales_to_a_copy", "cache/packed", "stored"),
]
WRITE_INDEXER = [
    ("takes_the_floor_of_a_latent", "scale/floors", "stored"),
    ("stores_a_scale_for_padding", "slots/only-padding", "other slots"),
]
INDEXER_SCORES = [
    ("clamps_pages", "broken/pages", "broken bounds"),
    ("leaves_broken_rows_unwritten", "broken/beyond-the-table", "scores"),
    ("counts_back_from_the_local_length", "known/drafts-on-rank-0", "scores"),
    ("serves_64_heads", "shape/130-heads", "scores"),
    ("rounds_queries_to_fp8", "dtype/bf16-on-fp8", "scores"),
    ("rounds_weights_like_the_queries", "dtype/fp16-on-fp16", "scores"),
    ("flushes_fp8_subnormals", "value/every-fp8-pair", "scores"),
    ("ignores_table_rows", "cache/token-table", "scores"),
    ("sums_otherwise_in_a_decode", "same-scores/short", "same scores"),
]
INDEXER_TOPK = [
    ("counts_back_from_the_last_entry", "ratio/drafts-across-a-group", "count"),
    ("cuts_at_the_table_s_end", "broken/beyond-the-table-one-query", "broken bounds"),
    ("returns_local_positions", "known/drafts-on-rank-1", "range"),
    ("drafts_see_each_other", "shard/interleave-3", ""),
    ("ties_go_high", "selection/ties", "ties"),
    ("pads_candidates_with_zeros", "selection/candidates", "padding"),
    ("stops_where_the_workspace_ends", "workspace/pieces-of-candidates", "selection"),
    ("holds_all_scores", "bounded-memory/rows", "bounded memory"),
]
ATTN_RES = [
    ("rounds_by_the_batch_size", "batch-invariance/more-tokens-than-sms", "batch invariance"),
    ("updates_a_copy", "known/padded-rows", "prefix"),
    ("takes_the_size_for_the_stride", "known/padded-rows", "prefix"),
    ("mixes_the_unrounded_sum", "value/sum-is-rounded", "out"),
    ("mixes_the_unrounded_sum", "size/kimi", "out"),
    ("writes_its_block_last", "write/then-read-0", "out"),
    ("always_writes_the_next_block", "write/beyond-the-next", "blocks"),
    ("normalizes_a_rounded_mix", "option/output-norm", "out"),
    ("has_one_epsilon", "value/near-the-epsilons", "out"),
    ("takes_off_no_maximum", "value/scores-far-above-zero", "out"),
    ("takes_off_no_maximum", "value/scores-far-below-zero", "out"),
]
RECURRENT_KDA = [
    ("stops_at_the_last_column", "known/one-column", "out"),
    ("clamps_the_count_to_the_table", "rollback/beyond-the-table", "other slots"),
    ("takes_slots_past_the_end_for_null", "slots/past-the-end", "broken bounds"),
    ("repairs_cu_seqlens", "bounds/descending", "other slots"),
    ("never_rolls_back", "known/rollback", "out"),
    ("never_rolls_back", "golden/spec-bounded-bf16", ""),
    ("clamps_the_count_to_the_length", "rollback/beyond-the-length", "out"),
    ("padding_goes_to_the_last_slot", "known/strided-pool", "out"),
    ("uses_slot_0", "slots/null-write", "other slots"),
    ("leaves_padding_unwritten", "length/padding", "output written"),
    ("has_keys_first", "size/square", "out"),
    ("goes_on_from_the_stored_state", "dtype/bf16-state", "out"),
    ("has_no_epsilon", "value/near-the-epsilon", "out"),
    ("multiplies_in_tf32", "option/bounded", "out"),
    ("softplus_overflows", "value/extreme-softplus", "out"),
    ("interleaves_the_groups", "gdn/drafts", "out"),
]
SEQUENCES = [
    ("takes_slots_past_the_end_for_null", "slots/past-the-end", "broken bounds"),
    ("padding_goes_to_the_last_slot", "slots/null", ""),
    ("repairs_cu_seqlens", "bounds/descending", ""),
]
PROMPTS = [
    *SEQUENCES,
    ("ignores_the_initial_state", "initial/shared-prefix", "out"),
    ("reads_a_new_prompt_s_slot", "initial/null", "out"),
    ("aligns_checkpoints", "checkpoint/any-order", "state"),
    ("clamps_checkpoints", "checkpoint/skipped", "other slots"),
]
CHUNKED_KDA = [
    *PROMPTS,
    ("interleaves_the_groups", "gdn/grouped", "out"),
    ("has_keys_first", "size/kimi", "out"),
    ("divides_by_the_decay", "known/strongest-decay", "out"),
    ("inverts_by_a_series", "known/one-key", "out"),
    ("decays_through_padding", "length/chunk-edges", "state"),
    ("carries_the_state_in_bf16", "length/chunk-edges", "out"),
    ("rounds_beta_to_bf16", "option/bounded", "out"),
    ("masks_by_a_weight_of_zero", "slots/null", "out"),
]
CHUNKED_CONV = [
    *PROMPTS,
    ("drops_the_history_of_a_short_chunk", "known/short-chunks", "state"),
    ("stores_before_it_reads", "length/tiles", "out"),
    ("sums_in_bf16", "option/bias", "out"),
]
RECURRENT_CONV = [
    ("rounds_by_the_batch_size", "batch-invariance/ragged", "batch invariance"),
    *SEQUENCES,
    ("never_rolls_back", "known/rollback", "out"),
    ("clamps_the_count_to_the_length", "known/fewer-drafts", "out"),
    ("clamps_the_count_to_the_state", "rollback/beyond-the-state", ""),
    ("skips_a_count_of_zero", "known/none-accepted", "out"),
]
FIND_PREFIXES = [
    ("compares_past_the_lengths", "known/padding-is-not-shared", "out"),
    ("ignores_table_rows", "layout/table-rows", "out"),
]
COMPRESSED_ATTENTION = [
    ("window_one_too_short", "window/64", "out"),
    ("drafts_see_each_other", "known/drafts-across-a-group", "out"),
    ("ignores_the_list", "option/listed-entries", "out"),
    ("counts_a_repeated_entry_once", "positions/repeats", "out"),
    ("counts_the_sink_per_split", "option/all-entries", "out"),
    ("leaves_rope_out_of_the_value", "dtype/584", "out"),
    ("one_exponent_for_128_channels", "dtype/584", "out"),
    ("takes_the_window_s_table_rows", "cache/table-rows-of-the-entries", "out"),
    ("clamps_pages", "broken/entry-pages", "broken bounds"),
]
COMPRESS_KV = [
    ("pools_zeros_before_entry_0", "known/prompts-around-a-group", "out"),
    ("swaps_the_halves", "option/no-bias", "out"),
    ("takes_the_bias_by_row", "option/no-overlap", "out"),
    ("stores_before_it_reads", "known/chunk-longer-than-the-ring", "out"),
    ("completes_only_at_a_step_s_end", "known/drafts-across-a-group", "out"),
    ("leaves_padding_unwritten", "length/padding", "output written"),
    ("clamps_pages", "broken/pages", "broken bounds"),
]

# For each operation, its faults and a case that is too plain to show them.
FAULTS = {
    "topk": (TOPK, "value/negative-fp32-unstable"),
    "chunked_prefill": (CHUNKED_PREFILL, "option/none"),
    "decode": (DECODE, "option/none"),
    "write_kv": (WRITE_KV, "slots/first-and-last"),
    "merge_attention": (MERGE_ATTENTION, "layout/stride-0"),
    "find_prefixes": (FIND_PREFIXES, "known/two-groups"),
    "mla_prefill": (MLA_PREFILL, "option/none"),
    "mla_decode": (MLA_DECODE, "option/none"),
    "sparse_mla": (SPARSE_MLA, "positions/k-1"),
    "compressed_attention": (COMPRESSED_ATTENTION, "option/none"),
    "compress_kv": (COMPRESS_KV, "option/none"),
    "pack_topk": (PACK_TOPK, "shard/whole"),
    "merge_topk": (MERGE_TOPK, "size/one-candidate"),
    "write_mla": (WRITE_MLA, "slots/first-and-last"),
    "write_indexer": (WRITE_INDEXER, "slots/first-and-last"),
    "indexer_scores": (INDEXER_SCORES, "shape/7-heads"),
    "indexer_topk": (INDEXER_TOPK, "selection/plain"),
    "attn_res": (ATTN_RES, "option/none"),
    "recurrent_kda": (RECURRENT_KDA, "option/none"),
    "chunked_kda": (CHUNKED_KDA, "option/none"),
    "chunked_conv": (CHUNKED_CONV, "option/none"),
    "recurrent_conv": (RECURRENT_CONV, "option/none"),
}
CAUGHT = [(op, *fault) for op, (faults, _) in FAULTS.items() for fault in faults]
NAMES = sorted({fault[:2] for fault in CAUGHT})

# The kinds of fault that have hurt users, with the kernels of that name in any operation. The rest of the kernels lose
# precision or miss a rule of one operation.
KINDS = {
    "clustered scores": "compares_in_bf16 trusts_its_sample gives_each_slice_a_quota stops_where_the_workspace_ends",
    "ties at the cut": "ties_go_high negative_zero_loses ties_vary_by_run",
    "masked scores and short rows": "skips_masked_scores reads_whole_vectors",
    "NaN scores": "nan_wins",
    "negative lengths": "unsigned_lengths",
    "state that calls share": "shares_scratch",
    "misaligned views": "takes_width_for_stride aligns_its_pointer stores_whole_vectors takes_the_weight_to_be_packed",
    "ties and padding across ranks": "ties_go_to_the_earlier_candidate lets_padding_compete pads_candidates_with_zeros",
    "local and global positions": "ignores_the_interleave returns_local_positions takes_positions_to_be_local",
    "draft tokens across shards": "counts_back_from_the_local_length",
    "NaN in unused cells": "weighs_unused_values_by_zero weighs_empty_parts_by_zero hands_the_layer_whole_pages",
    "padded requests": "divides_zero_by_zero leaves_padding_unwritten",
    "offsets past 2^31": "wraps_offsets wraps_page_offsets",
    "edges of a mask": "window_one_too_short drafts_see_each_other",
    "broken bounds": "cuts_at_the_table_s_end cuts_at_max_kv_len clamps_pages skips_queries_beyond_its_share",
    "stale lengths": "trusts_the_host_s_lengths",
    "plausible wrong values": "biases_by_signed_distance drops_small_weights_from_the_sum",
    "odd shapes": "takes_pages_to_be_packed serves_64_heads_of_a_group serves_whole_blocks_of_64_heads serves_64_heads",
    "options that must act once": "counts_the_sink_per_split one_scale_for_all_heads leaves_fp8_rope_unscaled",
    "an option ignored": "ignores_next_n ignores_order always_causal ignores_table_rows always_rounds_the_scale",
    "graph safety falsely claimed": "plans_once_per_batch",
    "batch invariance falsely claimed": "ties_vary_by_batch rounds_by_batch_size rounds_by_query_count",
    "LSEs and empty parts": "lse_in_base_2 reads_lses_in_base_2 plus_inf_wins reads_parts_alike",
    "sparse padding": "clamps_padding_to_the_first_key trusts_positions",
    "padded rows and writes in place": "takes_the_size_for_the_stride updates_a_copy writes_to_a_copy",
    "speculative slots": "never_rolls_back clamps_the_count_to_the_length",
    "null slots": "padding_goes_to_the_last_slot uses_slot_0 stores_a_scale_for_padding",
}
NEVER_RIGHT = {"compares_in_bf16", "reads_lses_in_base_2"}


@pytest.mark.parametrize(("op", "kernel", "case", "clause"), CAUGHT)
def test_it_is_caught(judge, op, kernel, case, clause):
    right = judge(REGISTRY, "reference", "torch", case, op)
    if right.status is Status.NOT_RUN:
        pytest.skip(right.reason)
    assert right.status is Status.PASSED
    status, reason = judge(REGISTRY, "wrong", kernel, case, op)
    assert status is Status.FAILED
    assert reason.startswith(clause)
    assert reason.startswith("raised") == (clause == "raised")


@pytest.mark.parametrize(("op", "kernel"), [(op, kernel) for op, kernel in NAMES if kernel not in NEVER_RIGHT])
def test_it_passes_on_plain_input(judge, op, kernel):
    """This shows that the case is what exposes the fault, and that the kernel is not simply broken."""
    assert judge(REGISTRY, "wrong", kernel, FAULTS[op][1], op) == (Status.PASSED, "")


def test_none_is_left_out():
    assert sorted((kernel.op, kernel.name) for kernel in REGISTRY.get_backend("wrong").kernels) == NAMES


def test_the_known_kinds_of_fault_reach_every_operation():
    named = {name for names in KINDS.values() for name in names.split()}
    assert named <= {name for _, name in NAMES}
    ops = [op for op, name in NAMES if name in named]
    assert set(ops) == set(OPERATIONS)
    assert len(ops) >= 60
