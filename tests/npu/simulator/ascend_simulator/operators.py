"""Python's side of `operators.cpp`: the stand-ins as operators, which it calls in place of the fused kernels."""

import ctypes

import torch

from ascend_simulator import package, stand_ins
from ascend_simulator.build import OPERATORS

library = ctypes.PyDLL(OPERATORS)

_stand_ins = torch.library.Library("stand_in", "DEF")


def start():
    _stand_ins.define("perform(int work) -> ()")  # an operator, so that an error in a graph's work reaches Python
    package.define()
    for name in stand_ins.BY_NAME:
        packet = stand_ins.operator(name)
        for overload in packet.overloads() if packet else ():  # an older torch-npu may lack it
            _define(getattr(packet, overload))
    library.start()


def _define(operator):
    """Define a stand-in as an operator with the same arguments. It returns a list, with None for a missing result."""
    stand_in = stand_ins.find(operator)

    def listed(*args, **kwargs):
        results = stand_in(*args, **kwargs)
        return [] if results is None else [results] if isinstance(results, torch.Tensor) else list(results)

    signature = str(operator._schema).partition("::")[2].rpartition(" -> ")[0]
    _stand_ins.define(f"{signature} -> Tensor?[]")
    _stand_ins.impl(signature.partition("(")[0], listed, "CompositeExplicitAutograd")
