"""Top-k on a real model's attention logits."""

import pytest
import torch

import hal
from benchmarks import real_scores
from hal_conformance.topk.verify import verify

LAYERS = (1, 3)
TOKENS = 3000


def runnable_kernels():
    for info in hal.list_backends():
        for kernel in info.kernels if info.available else ():
            device = hal.get_backend(info.name).device
            if kernel.op == "topk" and not kernel.unavailable(device) and not list(kernel.slow_start()):
                yield pytest.param(kernel, id=f"{info.name}-{kernel.name}")


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    try:
        return real_scores.load_model(max(LAYERS) + 1)
    except OSError as error:
        pytest.skip(f"{real_scores.MODEL} is neither cached nor in reach: {error}")


@pytest.fixture(scope="module")
def tokens(model):
    return real_scores.tokenize(TOKENS - 1)


@pytest.fixture(scope="module")
def saved(model, tokens, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "real.pt"
    torch.save(real_scores.record(model, tokens, LAYERS), path)
    return real_scores.load(path)


def test_within_a_window_the_scores_are_the_models_own(model, tokens, monkeypatch):
    text = tokens[-199:]
    rows = real_scores.scores(real_scores.record(model, text, LAYERS), 12, 200, "cpu").view(2, len(LAYERS) * 3, 200)
    monkeypatch.setattr(model.config, "_attn_implementation", "eager")
    with torch.no_grad():
        weights = model(torch.cat([torch.tensor([model.config.bos_token_id]), text])[None], output_attentions=True)
    for step, end in enumerate((200, 199)):
        expected = [weights.attentions[layer][0, head, end - 1, :end] for head in range(3) for layer in LAYERS]
        # Queries and keys are saved in fp16, which moves a logit by a few hundredths at most.
        torch.testing.assert_close(rows[step, :, :end].log_softmax(1), torch.stack(expected).log(), atol=0.05, rtol=0)


@pytest.mark.parametrize("kernel", list(runnable_kernels()))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("k", [64, 2048])
def test_every_kernel_is_exact(saved, kernel, dtype, k):
    backend = hal.get_backend(kernel.backend)
    scores = real_scores.scores(saved, 12, TOKENS, backend.device).to(dtype)
    options = {"ends": TOKENS - torch.arange(12, device=backend.device) // 6, "stable": "stable" in kernel.options}
    try:
        out = backend.topk(scores, k, kernel=kernel.name, **options)
    except hal.Unsupported as refusal:
        pytest.skip(str(refusal))
    verify(out, scores, k, **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs it")
@pytest.mark.usefixtures("model")
def test_the_triton_kernel_is_exact_under_the_interpreter(interpreting_python):
    pytest.importorskip("triton")
    selection = f"{__file__}::test_every_kernel_is_exact", "-k", "per_row and 2048"
    assert "2 passed" in interpreting_python("-m", "pytest", *selection)


def test_a_shape_beyond_the_saved_tokens_is_refused(saved):
    with pytest.raises(ValueError, match=f"rows of {TOKENS}, got 1 rows of {TOKENS + 1}"):
        real_scores.scores(saved, 1, TOKENS + 1, "cpu")


def test_a_file_of_another_version_is_refused(tmp_path):
    torch.save({"format_version": 2}, tmp_path / "real.pt")
    with pytest.raises(ValueError, match="must have format_version 1, got 2"):
        real_scores.load(tmp_path / "real.pt")
