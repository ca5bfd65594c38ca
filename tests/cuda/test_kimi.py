"""The Triton kernels of `attn_res` and `recurrent_kda` without a GPU: they compile, fit, and have few variants."""

import numpy as np
import pytest
import torch

from hal.ops import OPERATIONS
from hal_conformance.attn_res import cases as residual_cases
from hal_conformance.recurrent_kda import cases as kda_cases
from hal_cuda import platform
from hal_cuda.delta import recurrent as kda
from hal_cuda.residual import attn_res

pytest.importorskip("triton")

SHARED_BYTES = 99 << 10  # sm86's, the least
RESIDUAL, KDA = residual_cases.BASE.but(size=7168), kda_cases.HEADS


def key(recipe, arch=90):
    """Return the `Specialization` that the recipe's call would compile."""
    op, module = ("attn_res", attn_res) if isinstance(recipe, residual_cases.Recipe) else ("recurrent_kda", kda)
    problem = recipe(np.random.default_rng(0))
    call = OPERATIONS[op].prepare(**problem.inputs, **problem.outputs, **problem.updated, workspace_bytes=1 << 20)
    return module.specialization(call, platform.Gpu(arch, 4, SHARED_BYTES))


CALLS = {
    "few-tokens": RESIDUAL,
    "many-tokens": RESIDUAL.but(tokens=5, dtype=torch.float32),
    "multi-pass": RESIDUAL.but(size=301),
    "dense": KDA,
    "gdn": kda_cases.GDN,
    "general": kda_cases.ODD.but(dtypes={"state": torch.bfloat16}),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("arch", [80, 90])
def test_compiles_and_fits(arch, call):
    from triton.backends.compiler import GPUTarget

    compiled = key(CALLS[call], arch).compile(GPUTarget("cuda", arch, 32))
    assert compiled.metadata.shared <= SHARED_BYTES
    assert ("cp.async.cg" in compiled.asm["ptx"]) == (call == "many-tokens")


def test_a_model_has_three_variants_of_attn_res():
    layers = [{"num_blocks": 0, "write": 0, "delta": False}, {"num_blocks": 8, "norm": False, "epsilons": (0.1, None)}]
    layouts = [{}, *(residual_cases.TABLE[f"layout/{name}"].views for name in ("padded", "misaligned", "strided"))]
    recipes = [RESIDUAL.but(tokens=n, views=views, **layer) for n in (1, 16) for views in layouts for layer in layers]
    assert len({key(recipe) for recipe in recipes}) == 3


def test_a_model_has_two_variants_of_recurrent_kda():
    kinds = ("option/", "rollback/", "slots/", "bounds/", "layout/", "dtype/int64", "dtype/16-bit-parameters")
    kinds += ("length/empty", "length/padding", "length/far", "length/17")
    recipes = [recipe.but(dtype=torch.bfloat16) for name, recipe in kda_cases.TABLE.items() if name.startswith(kinds)]
    assert len({key(recipe) for recipe in recipes}) == 2
    assert dict(key(kda_cases.TABLE["layout/leading-axis"]).constants)["DENSE"]
