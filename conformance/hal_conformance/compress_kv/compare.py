"""Compares a kernel's results of `compress_kv` with the reference's."""

import hal
from hal_conformance.compress_kv.oracle import oracle
from hal_conformance.harness import agreement
from hal_conformance.harness.problem import Tensors
from hal_conformance.harness.tolerance import roundoff


def results(call: hal.CompressKVCall, got: Tensors, expected: Tensors) -> None:
    pair = agreement.specified(got["out"], expected["out"])
    if rows := agreement.worst_rows(agreement.distance(*pair, roundoff(call.out.dtype))):
        agreement.expect_within("out", *pair, rows, oracle(call._asdict(), rows)[0].error)
