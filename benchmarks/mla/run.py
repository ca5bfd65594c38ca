"""What the sections share."""

from collections.abc import Iterator, Sequence

from benchmarks.driver import BaseRun
from benchmarks.mla.peers import Peers
from benchmarks.report import Table, column, mean_at_least
from hal.bench.mla import Latent, Shape

FLOORS = {16: 0.9, 128: 0.45}  # by heads, in the absorbed form


class Run(BaseRun[Peers]):
    def versus(self, title: str, kind: type[Latent], shapes: Sequence[Shape], floor: float) -> Table:
        rows = []
        for shape in shapes:
            workload = kind(shape, self.device)
            sizes = {name: getattr(shape, name) for name in ("heads", "batch", "queries", "keys")}
            rows.append(sizes | self.against(workload, self.peers.time))
        return Table(title, rows, [mean_at_least("Speed-up", column(rows, "speed-up"), floor)])

    def by_heads(self, kind: type[Latent]) -> Iterator[Table]:
        for heads, floor in FLOORS.items():
            shapes = [shape for shape in kind.grid(self.device) if shape.heads == heads]
            yield self.versus(f"`{kind.op}` with {heads} heads against the fastest peer", kind, shapes, floor)
