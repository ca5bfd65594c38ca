"""`chunked_kda` and the convolution refuse bad input in clear words, before they write anything."""

import re

import pytest
import torch

import hal

BACKEND = hal.get_backend("reference")
PROMPTS = {"cu_seqlens": [0, 2, 3], "state_indices": [1, 2], "initial_indices": [1, 5]}
PROMPTS |= {"checkpoint_offsets": [1, 1], "checkpoint_indices": [3, 4]}


def arguments_of(op, **changes):
    shapes = {"x": (3, 8), "weight": (8, 3), "bias": (8,), "state": (6, 3, 8)}
    if op == "chunked_kda":
        shapes = {"q": (3, 2, 8), "k": (3, 2, 8), "v": (3, 4, 5), "raw_g": (3, 4), "raw_beta": (3, 4)}
        shapes |= {"A_log": (4,), "dt_bias": (4,), "state": (6, 4, 5, 8)}
        changes = {"lower_bound": None} | changes
    indices = {"cu_seqlens": [0, 2, 3], "state_indices": [1, 2]} if op == "recurrent_conv" else PROMPTS
    given = {name: torch.ones(shape) for name, shape in shapes.items()} | indices | changes
    return {name: torch.tensor(x) if isinstance(x, list) else x for name, x in given.items()}


def expect_refusal(op, changes, message):
    arguments = arguments_of(op, **changes)
    with pytest.raises(hal.InvalidInput, match=re.escape(message)):
        getattr(BACKEND, op)(**arguments)
    assert (arguments["state"] == 1).all()


FORMS = {
    "chunked_kda": [
        ({"v": torch.ones(3, 3, 5)}, "the number of heads in v must be a multiple of q's 2, got 3"),
        ({"raw_g": torch.ones(3, 2)}, "raw_g must have shape [3, 4], got [3, 2]"),
        ({"raw_g": torch.ones(3, 4, 1)}, "raw_g must have shape [3, 4, 8], got [3, 4, 1]"),
        ({"dt_bias": torch.ones(32)}, "dt_bias must have shape [4], got [32]"),
        ({"cu_seqlens": None}, "cu_seqlens must be a tensor, got NoneType"),
        ({"state_indices": [[1], [2]]}, "state_indices must have shape [2], got [2, 1]"),
        ({"initial_indices": [True, False]}, "initial_indices must have dtype torch.int32 or torch.int64"),
        ({"checkpoint_indices": None}, "checkpoint_offsets and checkpoint_indices must be given together"),
        ({"checkpoint_offsets": [[1], [1]]}, "checkpoint_indices must have shape [2, 1], got [2]"),
    ],
    "chunked_conv": [
        ({"weight": torch.ones(8, 2, 3)}, "weight must have shape [8, 1, W], got [8, 2, 3]"),
        ({"weight": torch.ones(8, 1)}, "the width of weight must be at least 2, got 1"),
        ({"weight": torch.ones(8, 5)}, "state must have at least W - 1 = 4 rows in a slot, got 3"),
        ({"state": torch.ones(6, 8, 3)}, "state must have shape [slots, L, 8], got [6, 8, 3]"),
        ({"state": torch.ones(6, 3, 8).half()}, "state must have dtype torch.float32, got"),
        ({"activation": "gelu"}, "activation must be 'silu' or None, got 'gelu'"),
        (dict.fromkeys(["x", "out"], torch.ones(3, 8)), "out must not share memory with x"),
    ],
    "recurrent_conv": [
        ({"cu_seqlens": None}, "state_indices must have shape [3], got [2]"),
        ({"num_accepted_tokens": [1]}, "num_accepted_tokens must have shape [2], got [1]"),
    ],
}
VALUES = {
    "chunked_kda": [
        ({"cu_seqlens": [0, 2, 4]}, "cu_seqlens[2] must be at most 3"),
        ({"state_indices": [1, 6]}, "state_indices of sequence 1 must be below 6, the state's size, got 6"),
        ({"initial_indices": [7, 0]}, "initial_indices of sequence 0 must be below 6"),
        ({"checkpoint_indices": [3, 6]}, "checkpoint_indices of sequence 1 must be below 6"),
    ],
    "chunked_conv": [
        ({"checkpoint_indices": [1, 4]}, "must be distinct, got slot 1 by sequence 0 and again by sequence 0"),
        ({"initial_indices": [1, 3]}, "sequence 1 must be a slot that no other sequence writes, got 3"),
    ],
    "recurrent_conv": [
        ({"cu_seqlens": [0, 3, 3]}, "the length of sequence 0 must be at most 2, as the state has 3 rows, got 3"),
        ({"num_accepted_tokens": [1, 3]}, "num_accepted_tokens of sequence 1 must be at most 2"),
        ({"state_indices": [2, 2]}, "state_indices of sequences 0 and 1 must differ, got 2 twice"),
    ],
}


@pytest.mark.parametrize(("op", "changes", "message"), [(op, *row) for op in FORMS for row in FORMS[op]])
def test_it_refuses(op, changes, message):
    expect_refusal(op, changes, message)


@pytest.mark.parametrize(("op", "changes", "message"), [(op, *row) for op in VALUES for row in VALUES[op]])
def test_checked_mode_refuses_values(op, changes, message):
    with hal.checked():
        expect_refusal(op, changes, message)


@pytest.mark.parametrize(
    ("op", "changes"),
    [
        ("chunked_kda", {"initial_indices": [5, 5]}),
        ("chunked_kda", {"state_indices": [1, 0], "initial_indices": [0, 99], "checkpoint_indices": [3, 3]}),
        ("chunked_conv", {"checkpoint_offsets": [0, 2], "checkpoint_indices": [99, 1]}),
        ("recurrent_conv", {"state_indices": [0, 1], "cu_seqlens": [0, 3, 3], "num_accepted_tokens": [9, 9]}),
    ],
)
def test_checked_mode_accepts_shared_prefixes_and_what_engines_pad_with(op, changes):
    with hal.checked():
        assert getattr(BACKEND, op)(**arguments_of(op, **changes)).isfinite().all()


@pytest.mark.parametrize("name", ["q", "k", "v", "raw_g", "raw_beta"])
def test_a_nan_stays_in_its_sequence(name):
    arguments = arguments_of("chunked_kda")
    arguments[name][1] = torch.nan
    out = BACKEND.chunked_kda(**arguments)
    assert out[1].isnan().all()
    assert out[2].isfinite().all()
    assert arguments["state"][[2, 4]].isfinite().all()


def test_a_kernel_without_the_new_options_declines_them():
    call = hal.ops.OPERATIONS["chunked_kda"].prepare(1, **arguments_of("chunked_kda"))
    kernel = hal.kernel("chunked_kda", backend="old", name="old", options=["dt_bias", "initial_indices"])(
        lambda call: 0
    )
    refused = ["fewer heads in q and k than in v", "one gate for each head", "checkpoints"]
    assert kernel.hal_kernel.refusals(call) == [f"does not honour {words}" for words in refused]
