"""Limits that several kernels have."""

import itertools
import os

import torch

HALVES = (torch.float16, torch.bfloat16)
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)
SOCS = {"Ascend910B": "A2", "Ascend910_93": "A3", "Ascend950": "A5", "Ascend310P": "310P"}


class Refused(RuntimeError):
    """A call that the vendor's documents rule out."""


def need(condition, limit):
    if not condition:
        raise Refused(limit)


def chip():
    return next(family for prefix, family in SOCS.items() if os.environ["SIMULATED_SOC"].startswith(prefix))


def cann():
    return tuple(map(int, os.environ["SIMULATED_CANN"].split(".")[:2]))


def runs_on(*families):
    need(chip() in families, f"the chip must be one of {families}")


def tensors(dtypes, paged=(), **named):
    """Check that the given tensors are contiguous, and all have the same one of these dtypes.

    From CANN 9.2 on, those named in `paged` may have any stride between their pages.
    """
    given = {name: tensor for name, tensor in named.items() if tensor is not None}
    takes_page_stride = cann() >= (9, 2)
    for name, tensor in given.items():
        part = tensor[0] if name in paged and takes_page_stride else tensor
        need(part.is_contiguous(), f"{name} must be contiguous")
        need(tensor.dtype in dtypes, f"{name} must have a dtype among {dtypes}")
    need(len({tensor.dtype for tensor in given.values()}) <= 1, f"{list(given)} must have one dtype")


def block_size(size):
    need(size % 16 == 0 and 0 < size <= 1024, "the block size must be a multiple of 16, at most 1024")


def spans(totals, tokens, name):
    """Return each sequence's rows, from running totals without a leading 0."""
    pairs = list(itertools.pairwise([0, *totals]))
    need(all(start <= end for start, end in pairs), f"{name} must be running totals")
    need(totals and totals[-1] == tokens, f"{name} must end at T")
    return [slice(start, end) for start, end in pairs]


def blocks_of(block_table, lengths, sequences, blocks, size):
    """Return each sequence's blocks. The kernels do not check their ids, and would read any memory."""
    need(block_table is not None, "block_table must be given")
    tensors([torch.int32], block_table=block_table)
    need(block_table.ndim == 2 and len(block_table) == len(lengths) == sequences, "the batch sizes must agree")
    need(min(lengths) >= 0, "a length must not be negative")
    need(max(lengths) <= block_table.shape[1] * size, "block_table must reach as far as the longest sequence")
    rows = [row[: -(-length // size)].long() for row, length in zip(block_table, lengths, strict=True)]
    used = torch.cat(rows)
    need(((used >= 0) & (used < blocks)).all(), "a block id must lie in the cache")
    return rows


def keys_of(layout, block_table, lengths, sequences, cache):
    """Return each sequence's rows of the cache as `[tokens, 1, D]`, from either layout of the sparse kernels."""
    if layout == "TND":
        need(block_table is None and cache.ndim == 3, "TND takes [T, 1, D] and no block_table")
        need(len(lengths) == sequences, "the batch sizes must agree")
        return [torch.arange(own.start, own.stop) for own in spans(lengths, len(cache), "the keys' lengths")]
    need(cache.ndim == 4, "PA_BSND takes [blocks, block size, 1, D]")
    blocks, size = cache.shape[:2]
    block_size(size)
    tables = blocks_of(block_table, lengths, sequences, blocks, size)
    cells = ((table[:, None] * size + torch.arange(size)).flatten() for table in tables)
    return [own[:length] for own, length in zip(cells, lengths, strict=True)]
