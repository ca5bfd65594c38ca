"""The tests of `chunked_kda`."""

from hal_conformance.chunked_kda import compare
from hal_conformance.harness.op_info import OpInfo

OPS = [OpInfo("chunked_kda", "hal_conformance.chunked_kda.cases:CASES", compare.chunked_kda)]
