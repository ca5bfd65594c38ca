"""`attn_implementation="hal"` for Hugging Face transformers, which is imported only by `register`."""

import functools

import torch

from hal.errors import BackendUnavailable
from hal.transformers.attention import attend
from hal.transformers.masks import read_mask

__all__ = ["register"]


def register() -> None:
    """Let models be loaded with `attn_implementation="hal"`. Each layer runs on the best backend for its device."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise BackendUnavailable(f"{error}: pip install 'kernel-hal[transformers]'") from error

    # `generate` compiles a model that has a static cache, and neither function can be traced.
    AttentionInterface.register("hal", torch.compiler.disable(attend))
    build = AttentionMaskInterface()["sdpa"]  # type: ignore[no-untyped-call]
    AttentionMaskInterface.register("hal", functools.partial(torch.compiler.disable(read_mask), build))
