"""What a plugin may implement. Each docstring is a contract, and the conformance suite enforces it.

Every operation's hook takes one validated, immutable record and writes its result into `call.out`. For all of them:

- Tensors come in any strides and alignment, may require grad, and their offsets may pass 2^31.
- Nothing is written but the output, and no device value is read on the host.
- The work runs on the current stream of the tensors' device, and is safe from several threads and streams.
- Temporary memory stays within `call.workspace_bytes`, plus a few times the size of the output.
- An empty call never reaches a kernel.
"""

import pluggy

from hal.declarations import Platform
from hal.ops.topk import TopkCall

hookspec = pluggy.HookspecMarker("hal")


@hookspec
def hal_backend() -> Platform | None:
    """Add a backend. A plugin that only adds kernels to an existing backend leaves this hook out.

    It is called once, when plugins load, and must neither start a device context nor import a compiler.
    """


@hookspec
def topk(call: TopkCall) -> None:
    """Write the positions of each row's k largest scores: `scores [R, C]` to int32 `out [R, k]`.

    Window. Row r looks at the columns `[starts[r], ends[r])`, both clamped to the row; without them, at the whole row.
    If `next_n` is above 1, `ends` holds R / next_n sequence lengths, and row `b * next_n + j` ends at
    `ends[b] - next_n + 1 + j`. Columns outside the window may hold anything, NaN included.

    Result. The row gets `min(k, window)` distinct positions, relative to the clamped start, and then -1. Any k >= 1 is
    valid, also one above C.

    Ties. With `stable` the set is unique: ties go to the lower position, -0.0 equals 0.0, and NaN ranks as -inf, which
    is an ordinary value. Without it a kernel breaks ties as it likes, and a row with NaN in its window may hold any
    distinct positions of that window, and -1.

    Order. With `order="index"` the positions ascend, -1 last. With `"any"` their order may change from run to run.

    `max_len` may guide the choice of a kernel or a launch shape, but never changes the result.
    """
