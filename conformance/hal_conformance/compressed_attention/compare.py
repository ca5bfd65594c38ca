"""Compares a kernel's results of `compressed_attention` with the reference's."""

import hal
from hal_conformance.attention.compare import out_and_lse
from hal_conformance.compressed_attention.oracle import oracle
from hal_conformance.harness.problem import Tensors


def results(call: hal.CompressedAttentionCall, got: Tensors, expected: Tensors) -> None:
    out_and_lse(got, expected, lambda rows, _: oracle(call._asdict(), rows), rounds_keys=call.cache.is_quantized)
