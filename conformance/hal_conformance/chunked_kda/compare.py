"""Compares a kernel's results of `chunked_kda` with the reference's."""

import functools

from hal_conformance.chunked_kda.oracle import oracle
from hal_conformance.recurrent_kda.compare import with_heads
from hal_conformance.state_slots.compare import compare_with

chunked_kda = functools.partial(compare_with, oracle, with_heads=with_heads)
