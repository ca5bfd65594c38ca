"""The tests of `compressed_attention`. They build on the packages `attention` and `mla`."""

from hal_conformance.compressed_attention import compare
from hal_conformance.harness.op_info import OpInfo

OPS = [OpInfo("compressed_attention", "hal_conformance.compressed_attention.cases:CASES", compare.results)]
