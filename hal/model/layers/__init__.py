"""The kinds of layer. Each module has a layer's sizes, their validation, and sample calls of its operations."""

from hal.model.layers.attention import Attention
from hal.model.layers.attn_res import AttnRes
from hal.model.layers.indexer import Indexer
from hal.model.layers.linear import KDA, Conv
from hal.model.layers.mla import MLA

# `ModelSpec` has a field for each of these, and pickles find them here. Other kinds need no listing.
__all__ = ["KDA", "MLA", "Attention", "AttnRes", "Conv", "Indexer"]
