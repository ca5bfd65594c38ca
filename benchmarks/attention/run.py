"""What the sections share."""

from benchmarks.attention.peers import Peers
from benchmarks.driver import BaseRun
from benchmarks.report import Row, ratio
from hal.bench.attention import Attention

CPU_DIVISOR = 32


class Run(BaseRun[Peers]):
    def fit(self, *sizes: int) -> list[int]:
        """The sizes, cut down if this is only a trial on a CPU."""
        return [max(size // CPU_DIVISOR, 1) if self.device.type == "cpu" else size for size in sizes]

    def versus(self, workload: Attention) -> Row:
        """There is a speed-up only if every peer was timed, as an absent one may be the fastest."""
        shape, us, peers = workload.shape, self.time(workload), self.peers.time(workload)
        timed = [time for time in peers.values() if time is not None]
        return {
            "batch": shape.batch,
            "queries": shape.queries,
            "keys": shape.keys,
            "page": shape.page,
            "hal µs": us,
            **{f"{name} µs": time for name, time in peers.items()},
            "speed-up": ratio(min(timed), us) if len(timed) == len(peers) else None,
            "limit µs": self.limit.us(workload.nbytes, workload.flops),
            "kernel": workload.explain(self.backend).kernel,
        }
