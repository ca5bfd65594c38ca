from collections.abc import Sequence

import hal
from benchmarks import mla
from benchmarks.driver import Driver, exit_with
from benchmarks.mla import beyond, decode, fp8, prefill, sparse
from benchmarks.mla.peers import VLLM_LIBRARIES, Peers
from benchmarks.mla.run import Run

SECTIONS = {"decode": decode, "sparse": sparse, "prefill": prefill, "fp8": fp8, "beyond": beyond}


def main(argv: Sequence[str] | None = None) -> int:
    driver = Driver(mla, SECTIONS, " and ".join(VLLM_LIBRARIES.values()))
    args = driver.parse(argv)
    return driver.drive(Run(hal.get_backend(args.backend, strict=True), Peers(args.vllm)), args)


if __name__ == "__main__":
    exit_with(main)
