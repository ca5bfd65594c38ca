import sys
from collections.abc import Sequence

import hal
from benchmarks import attention
from benchmarks.attention import beyond, decode, fp8, memory, mixed, prefill, uneven, window
from benchmarks.attention.peers import VLLM_LIBRARY, Peers, compile_flashinfer
from benchmarks.attention.run import Run
from benchmarks.driver import Driver, exit_with

SECTIONS = {
    "decode": decode,
    "prefill": prefill,
    "beyond": beyond,
    "mixed": mixed,
    "uneven": uneven,
    "window": window,
    "fp8": fp8,
    "memory": memory,
}


def main(argv: Sequence[str] | None = None) -> int:
    driver = Driver(attention, SECTIONS, VLLM_LIBRARY)
    driver.parser.add_argument(
        "--prepare", action="store_true", help="only have FlashInfer compile its decode, which it keeps on disk"
    )
    args = driver.parse(argv)
    backend = hal.get_backend(args.backend, strict=True)
    if args.prepare:
        failure = compile_flashinfer(backend.device)
        print(f"FlashInfer's decode is {f'not ready: {failure}' if failure else 'ready'}", file=sys.stderr)
        return int(bool(failure))
    return driver.drive(Run(backend, Peers(backend.device, args.vllm)), args)


if __name__ == "__main__":
    exit_with(main)
