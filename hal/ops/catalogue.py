"""The operations, by the name of their hook and of their `Backend` method."""

from hal.ops import topk

OPERATIONS = {"topk": topk.OPERATION}
