"""The tests of `find_prefixes`."""

from hal_conformance.find_prefixes import problem
from hal_conformance.harness.op_info import OpInfo

OPS = [OpInfo("find_prefixes", "hal_conformance.find_prefixes.cases:CASES", problem.compare)]
