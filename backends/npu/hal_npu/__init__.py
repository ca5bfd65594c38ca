"""The Ascend backend."""

import hal


@hal.hookimpl
def hal_backend() -> hal.Platform:
    return hal.Platform(name="npu", device_type="npu", missing=lambda: ["not written yet"])
