"""Deliberately wrong kernels for `find_prefixes`."""

import torch

import hal_reference
from hal import Batch, FindPrefixesCall
from hal_conformance.harness.wrong import declarer

_wrong = declarer("find_prefixes")


@_wrong
def compares_past_the_lengths(call: FindPrefixesCall) -> None:
    batch = call.batch
    hal_reference.find_prefixes(call._replace(batch=Batch(batch.page_table, torch.full_like(batch.kv_lens, 2**20))))


@_wrong
def ignores_table_rows(call: FindPrefixesCall) -> None:
    hal_reference.find_prefixes(call._replace(batch=Batch(call.batch.page_table, call.batch.kv_lens)))
