"""The forms in which a model hands over its `kv_b_proj`, when that is not the bare weight."""

import torch


class Linear:
    """It states its sizes, as `torch.nn.Linear` does."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        self.out_features, self.in_features = weight.shape

    def __call__(self, latents: torch.Tensor) -> torch.Tensor:
        if latents.ndim != 2 or latents.dtype != self.weight.dtype:
            raise TypeError(f"the layer takes {self.weight.dtype} [n, Dc], got {latents.dtype} {list(latents.shape)}")
        # In fp32, as a library may split a 16-bit product and round the parts.
        return (latents.float() @ self.weight.float().T).to(latents.dtype)


class Quantized:
    """It states nothing, and returns a pair. As with one scale for all its inputs, a NaN in any row spoils them all."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight

    def __call__(self, latents: torch.Tensor) -> tuple[torch.Tensor, None]:
        return Linear(self.weight)(latents + (0 * latents).sum()), None
