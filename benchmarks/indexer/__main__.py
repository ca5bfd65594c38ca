from collections.abc import Sequence

import hal
from benchmarks import indexer
from benchmarks.driver import Driver, exit_with
from benchmarks.indexer import scores, topk
from benchmarks.indexer.run import Run
from benchmarks.peers import BasePeers


def main(argv: Sequence[str] | None = None) -> int:
    driver = Driver(indexer, {"scores": scores, "topk": topk}, "libraries (unused: the indexer is timed without peers)")
    args = driver.parse(argv)
    return driver.drive(Run(hal.get_backend(args.backend, strict=True), BasePeers()), args)


if __name__ == "__main__":
    exit_with(main)
