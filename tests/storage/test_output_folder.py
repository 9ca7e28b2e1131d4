"""No command costs the user an input, and a damaged file is named before any work."""

import json
import os
import shutil
import signal

import pytest

import hf_tinygpt
from hf_tinygpt import InputError
from hf_tinygpt.training.monitor import Monitor
from support import assert_same_weights, prose

SMALL = {"steps": 6, "width": 16, "heads": 2, "layers": 1, "context": 16, "tokenizer": "char", "device": "cpu"}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (file := tmp_path_factory.mktemp("text") / "text.txt").write_text(prose(3000), encoding="utf-8")
    return file


@pytest.fixture(scope="module")
def original(text, tmp_path_factory):
    return hf_tinygpt.train(text, out=tmp_path_factory.mktemp("original"), **SMALL)


@pytest.fixture
def run(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original.out, tmp_path / "run")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "train TEXT --base run/_run/unfinished/model",
        "train TEXT --base run/_run/saving/model",
        "train TEXT --base link",
        "train TEXT --base links",
        "train TEXT --tokenizer run",
        "train TEXT --tokenizer run/tokenizer.json",
        "train TEXT --config run/config.json",
        "train TEXT --val run/_run/unfinished/model/text.txt",
        "train run/_run/saving/model/text.txt",
        "train link/*.txt",
        "import run",
        "import run/_run/unfinished/model",
        "import TEXT --reference link/text.txt",
        "import TEXT --text link/text.txt",
        "import TEXT --tokenizer run/tokenizer.json",
        "export run/_run/unfinished/model --format transformers",
        "export links --format onnx",
    ],
)
def test_no_input_is_deleted_or_replaced(command, run, original, text, tinygpt, tmp_path):
    inside = run / "_run" / ("saving" if "saving" in command else "unfinished") / "model"
    shutil.copytree(original.out, inside, ignore=shutil.ignore_patterns("_run"))
    shutil.copy(text, inside)
    if "link" in command:
        try:
            os.symlink(inside, "link", target_is_directory=True)
            os.mkdir("links")
            for file in run.glob("*.*"):
                os.symlink(file, f"links/{file.name}")
            assert os.path.exists("link/text.txt")
        except (OSError, AssertionError):
            pytest.skip("Windows needs a privilege for symbolic links")
    before = contents(tmp_path)
    code, _, err = tinygpt(
        *(text if word == "TEXT" else word for word in command.split()), "--out", "run", "--overwrite"
    )
    assert (code, "is an input" in err, contents(tmp_path)) == (1, True, before)


def test_a_base_may_be_its_own_out_and_data_may_lie_in_it(run, text, original):
    shutil.copy(text, run)
    hf_tinygpt.train(run / text.name, base="run", out=run, overwrite=True, steps=2)
    assert (run / text.name).read_bytes() == text.read_bytes()
    assert (run / "model.safetensors").read_bytes() != (original.out / "model.safetensors").read_bytes()


WRONG_TYPES = {
    "config.json": [{"hidden_size": "wide"}, {"architectures": [3]}, {"tokenizer_digest": "x"}],
    "generation_config.json": [{"temperature": "hot"}, {"eos_token_id": ["end"]}],
    "_run/run.json": [{"files": []}, {"identity": 3}],
}


@pytest.mark.parametrize("name", WRONG_TYPES)
def test_a_damaged_file_is_named_before_any_work(name, run, text, hub, tinygpt, tmp_path):
    commands = [["push", run, "you/model"], ["export", run, "--format", "transformers", "--out", "new"]]
    if name == "_run/run.json":
        commands += [["train", text, "--out", run], ["import", text, "--out", run]]
    else:
        commands += [["generate", run], ["chat", run], ["eval", run, text], ["import", run, "--out", "new"]]
        commands += [["train", text, "--base", run, "--out", "new"]]
    whole = (run / name).read_text(encoding="utf-8")
    for damaged in ["", "[]", whole[:50], *(json.dumps(json.loads(whole) | wrong) for wrong in WRONG_TYPES[name])]:
        (run / name).write_text(damaged, encoding="utf-8")
        for command in commands:
            code, _, err = tinygpt(*command)
            assert (code, str(run / name) in err) == (1, True), (damaged, command, err)
    assert (hub.repos, (tmp_path / "new").exists()) == ({}, False)


def test_overwriting_replaces_a_damaged_record(run, text, capsys):
    (run / "_run" / "run.json").write_text('{"files": 3}', encoding="utf-8")
    assert hf_tinygpt.train(text, out=run, overwrite=True, **SMALL).verdict()
    assert "run.json is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "import", "export --format gguf", "export --format transformers"])
def test_an_out_that_is_not_utf8_is_refused(command, run, tinygpt, tmp_path):
    code, _, err = tinygpt(*command.split(), run, "--out", "caf\udce9")
    assert (code, "is not valid UTF-8" in err, list(tmp_path.iterdir())) == (1, True, [run])


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b"[]\n\xff\x00\n" + whole.replace(b'"lr": ', b'"lr": "x", "was": ', 1),
    ],
    ids=["cut short", "garbage"],
)
def test_a_run_resumes_from_damaged_metrics(damage, original, text, tmp_path, monkeypatch, capsys):
    end_step = Monitor.end_step

    def interrupting(self, *figures):
        if self.step == 4:
            signal.raise_signal(signal.SIGINT)
        return end_step(self, *figures)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Monitor, "end_step", interrupting)
        hf_tinygpt.train(text, out=tmp_path, **SMALL)
    file = tmp_path / "_run" / "metrics.jsonl"
    file.write_bytes(damage(file.read_bytes()))
    result = hf_tinygpt.train(text, out=tmp_path, **SMALL)
    assert f"{file} is damaged" in capsys.readouterr().err
    assert_same_weights(result.model, original.model)
    steps = [json.loads(line)["step"] for line in file.read_bytes().splitlines()]
    assert (steps == sorted(set(steps)), steps[-2:], result.report().is_file()) == (True, [5, 6], True)


def test_a_file_that_another_program_holds_open_costs_no_model(run, text, monkeypatch):
    replace = type(run).replace

    def refuse(path, target):
        if target == run / "model.safetensors":
            raise PermissionError(13, "Access is denied")  # as Windows answers
        return replace(path, target)

    options, before = SMALL | {"steps": 2}, (run / "model.safetensors").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Close any program"):  # noqa: PT012
        patch.setattr(type(run), "replace", refuse)
        hf_tinygpt.train(text, out=run, overwrite=True, **options)
    assert (run / "model.safetensors").read_bytes() == before
    assert hf_tinygpt.train(text, out=run, **options).metrics["steps"] == 2
    assert (run / "model.safetensors").read_bytes() != before
