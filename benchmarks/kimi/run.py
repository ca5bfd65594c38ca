"""The state and helpers that the sections of this comparison share."""

from benchmarks.driver import BaseRun
from benchmarks.kimi.peers import Peers
from benchmarks.report import Row, Table, ratio
from hal_bench.kimi import InPlace


class Run(BaseRun[Peers]):
    def versus(self, title: str, kind: type[InPlace]) -> Table:
        shapes = [shape for shape in kind.grid(self.device) if not getattr(shape, "key_heads", None)]  # only Kimi's
        return Table(title, [self._row(kind(shape, self.device)) for shape in shapes])

    def _row(self, workload: InPlace) -> Row:
        us, peer_us = self.time(workload), self.peers.time(workload)
        return {
            **workload.shape._asdict(),
            "hal µs": us,
            "vLLM µs": peer_us,
            "speed-up": ratio(peer_us, us),
            "speed-up apart": ratio(self.peers.time(workload, no_overlap=True), self.time(workload, no_overlap=True)),
            "limit µs": self.roofline.us(workload.nbytes),
        }
