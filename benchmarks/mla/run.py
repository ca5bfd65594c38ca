"""What the sections share."""

from benchmarks.driver import BaseRun
from benchmarks.mla.peers import Peers
from benchmarks.report import Table, at_least, column, mean_at_least
from hal.bench.mla import Latent


class Run(BaseRun[Peers]):
    def versus(self, kind: type[Latent], floor: float) -> Table:
        rows = []
        for shape in kind.grid(self.device):
            sizes = {name: getattr(shape, name) for name in ("heads", "batch", "queries", "keys")}
            rows.append(sizes | self.against(kind(shape, self.device), self.peers.time))
        speedups = column(rows, "speed-up")
        floors = [mean_at_least("Speed-up", speedups, floor), at_least("Speed-up", speedups, 0.85)]
        return Table(f"`{kind.op}` against the fastest peer", rows, floors)
