"""Compares a kernel's results of `recurrent_kda` with the reference's."""

import functools

from hal_conformance.recurrent_kda.oracle import oracle
from hal_conformance.state_slots.compare import compare_with

recurrent_kda = functools.partial(compare_with, oracle)
