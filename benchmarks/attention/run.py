"""What the sections share."""

from benchmarks.attention.peers import Peers
from benchmarks.driver import BaseRun
from benchmarks.report import Row
from hal.bench.attention import Attention

CPU_DIVISOR = 32


class Run(BaseRun[Peers]):
    def fit(self, *sizes: int) -> list[int]:
        """The sizes, cut down if this is only a trial on a CPU."""
        return [max(size // CPU_DIVISOR, 1) if self.device.type == "cpu" else size for size in sizes]

    def versus(self, workload: Attention) -> Row:
        sizes = {name: getattr(workload.shape, name) for name in ("batch", "queries", "keys", "page")}
        return sizes | self.against(workload, self.peers.time)
