from collections.abc import Sequence

import hal
from benchmarks import kimi
from benchmarks.driver import Driver, exit_with
from benchmarks.kimi import attn_res, kda
from benchmarks.kimi.peers import VLLM_FILES, Peers
from benchmarks.kimi.run import Run


def main(argv: Sequence[str] | None = None) -> int:
    driver = Driver(kimi, {"attn_res": attn_res, "kda": kda}, VLLM_FILES)
    args = driver.parse(argv)
    backend = hal.get_backend(args.backend, strict=True)
    return driver.drive(Run(backend, Peers(backend.device, args.vllm)), args)


if __name__ == "__main__":
    exit_with(main)
