"""The file that carries a tuned choice to later processes."""

import json
import pathlib

import pytest

import hal


@pytest.fixture
def path(planted):
    planted.pair()
    planted.tuned()
    return planted.report.path


def choice(planted, name="reference", heads=2):
    return planted.backend(name).explain("decode", *planted.decode(1, heads)).kernel


def test_a_later_process_follows_it(planted, path, caplog):
    assert choice(planted) == "small"
    assert list(path.parent.iterdir()) == [path]
    assert not caplog.records


def test_a_process_that_never_tuned_asks_its_platform_nothing(planted, caplog):
    asked = []
    platform = hal.Platform(name="acme", device_type="cpu", device_name=asked.append, versions=lambda: asked.append(0))
    planted.plugin.hal_backend = hal.hookimpl(lambda: platform)
    planted.kernel("usual", 1, backend="acme", preference=hal.Preference.TUNED)
    assert (choice(planted, "acme"), asked, caplog.records) == ("usual", [], [])


def test_a_second_model_is_added(planted, path):
    planted.tuned(spec=hal.ModelSpec.from_layers([planted.layer._replace(heads=4)], max_batch=1, max_context=64))
    assert [choice(planted, heads=heads) for heads in (2, 4)] == ["small", "small"]


DAMAGE = {
    "cut short": (lambda data: data[: len(data) // 2], "damaged"),
    "empty": (lambda data: b"", "damaged"),
    "not text": (lambda data: b"\xff\x00\xfe" + data, "damaged"),
    "another kind of JSON": (lambda data: b"[1]", "damaged"),
    "edited": (lambda data: data.replace(b'"default": "torch"', b'"default": "large"'), "checksum is wrong"),
    "a later format": (lambda data: data.replace(b'"format_version": 1', b'"format_version": 2'), "format version 2"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_reported_once_and_replaced_by_the_next_run(planted, path, caplog, kind):
    damage, words = DAMAGE[kind]
    path.write_bytes(damage(path.read_bytes()))
    backend = planted.backend()
    assert [backend.explain("decode", *planted.decode(n)).kernel for n in (1, 8)] == ["torch", "torch"]
    (message,) = caplog.messages
    assert message.startswith(f"{path} is not used") and words in message
    planted.tuned()
    assert choice(planted) == "small"


def test_its_spacing_and_encoding_do_not_matter(planted, path):
    text = json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert choice(planted) == "small"


def test_it_is_kept_by_device_and_versions(planted, caplog):
    def machine(device, compiler):
        fields = {"device_name": lambda _: device, "versions": lambda: {"compiler": compiler}}
        planted.plugin.hal_backend = hal.hookimpl(lambda: hal.Platform(name="acme", device_type="cpu", **fields))

    planted.kernel("usual", 1, backend="acme", preference=hal.Preference.TUNED)
    planted.kernel("fast", 0.5, backend="acme")
    machine("Acme X/1", "1.0")
    planted.tuned("acme")
    machine("Acme X/2", "1.0")
    assert (choice(planted, "acme"), caplog.messages) == ("usual", [])
    machine("Acme X/1", "2.0")
    assert choice(planted, "acme") == "usual"
    assert "it is stale (compiler was 1.0 and is 2.0)" in caplog.text
    planted.tuned("acme")
    machine("Acme X/1", "1.0")
    assert choice(planted, "acme") == "fast"


def test_a_new_kernel_makes_it_stale(planted, path, caplog):
    planted.kernel("new", 0.01)
    assert choice(planted) == "torch"
    assert "it is stale (the list of kernels was" in caplog.text


def test_a_disk_that_fills_leaves_the_old_file_whole(planted, path, monkeypatch):
    before, write_text = path.read_bytes(), pathlib.Path.write_text

    def write_a_part(file, text, **options):
        if write_text(file, text[:100], **options) < len(text):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(pathlib.Path, "write_text", write_a_part)
    with pytest.raises(hal.InvalidInput, match="No space left on device"):
        planted.tuned()
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_folder_that_cannot_be_written_is_refused_before_any_kernel_runs(planted, tmp_path):
    (tmp_path / "tuning").touch()
    planted.pair()
    with pytest.raises(hal.InvalidInput, match=r"cannot be written .*: set HAL_CACHE_DIR"):
        planted.tuned()
    assert not planted.ran
