"""The tests of `compress_kv`. Its batches are those of the package `attention`."""

from hal_conformance.compress_kv import compare
from hal_conformance.harness.op_info import OpInfo

OPS = [OpInfo("compress_kv", "hal_conformance.compress_kv.cases:CASES", compare.results)]
