"""The tests of `chunked_conv` and `recurrent_conv`."""

from hal_conformance.conv import compare
from hal_conformance.harness.op_info import OpInfo

OPS = [
    OpInfo("chunked_conv", "hal_conformance.conv.cases:CHUNKED", compare.chunked_conv),
    OpInfo("recurrent_conv", "hal_conformance.conv.cases:RECURRENT", compare.recurrent_conv),
]
