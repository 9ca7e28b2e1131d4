"""What each way of starting imports. The benchmarks time it."""

import json
import os
import subprocess
import sys

import pytest

from hf_tinygpt import cli
from hf_tinygpt.model.configuration_tinygpt import PRESETS
from hf_tinygpt.training import options
from support import run_python

SCRIPT = "import sys\nfrom hf_tinygpt.cli import main\nsys.exit(main())\n"  # as an installer writes it
MODULE = ("-m", "hf_tinygpt")
COMMANDS = ["train", "sweep", "compare", "generate", "chat", "push", "eval", "inspect", "import", "export"]


def run(*words, cwd):
    """The exit code, and every module that was imported."""
    command, environment = [sys.executable, "-X", "importtime", *map(str, words)], os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace")
    lines = (line for line in done.stderr.splitlines() if line.startswith("import time:"))
    return done.returncode, {line.rpartition("|")[2].strip() for line in lines}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        *((["tinygpt", command, "--help"], 0) for command in COMMANDS),
        (["tinygpt", "--version"], 0),
        (["tinygpt", "generate", "run", "--tempratur", "1"], 2),
        ([*MODULE, "--help"], 0),
        (["-mhf_tinygpt", "train", "book.txt", "--out", "run", "--time", "5x"], 1),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else None,
)
def test_help_and_mistakes_import_no_large_library(words, expected, tmp_path):
    (tmp_path / "tinygpt").write_text(SCRIPT)
    code, modules = run(*words, cwd=tmp_path)
    assert (code, "hf_tinygpt.cli" in modules) == (expected, True)
    assert modules & {"torch", "transformers", "numpy", "tokenizers", "huggingface_hub"} == set()


def test_a_command_imports_no_other_commands_work(trained, tmp_path):
    code, modules = run(*MODULE, "generate", trained.out, "--max-new-tokens", 1, cwd=tmp_path)
    others = ("training.api", "importing.api", "exporting.api", "publishing.hub", "evaluation.verdict")
    assert (code, "hf_tinygpt.inference.sampling" in modules) == (0, True)
    assert modules & {*(f"hf_tinygpt.{name}" for name in others), "datasets", "matplotlib"} == set()


@pytest.mark.parametrize(
    ("file", "words", "imports"),
    [
        ("tinygpt.py", ["tinygpt.py"], "hf_tinygpt, transformers"),
        ("mine/__init__.py", ["-m", "mine", "hf_tinygpt"], "transformers.models.auto.modeling_auto, hf_tinygpt"),
    ],
)
def test_a_users_program_gets_the_auto_classes_in_either_order(file, words, imports, trained, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__main__.py").touch()
    (tmp_path / file).write_text(
        f"import {imports}\nmodel = transformers.AutoModelForCausalLM.from_pretrained({str(trained.out)!r})\n"
        "print(model.choose_loop.__module__, model.uploader_class.__name__)"
    )
    assert run_python(*words, cwd=tmp_path).split() == ["hf_tinygpt.inference.fast.loop", "PackageUploader"]


@pytest.mark.parametrize(("is_command", "charged"), [(True, 3), (False, 0)])
def test_train_charges_the_commands_start_up_to_its_budget(is_command, charged, tinygpt, book, monkeypatch):
    def run_training(data, texts, options, clock):
        raise cli.InputError(json.dumps([clock.elapsed(), clock.grace]))

    monkeypatch.setattr(cli, "IS_COMMAND", is_command)
    monkeypatch.setattr(cli, "_import_libraries", lambda: monkeypatch.setattr(cli.time, "process_time", lambda: 3))
    monkeypatch.setattr(cli.time, "perf_counter", lambda: 100)
    monkeypatch.setattr("hf_tinygpt.training.api.run_training", run_training)
    error = tinygpt("train", book, "--out", "run", "--time", "5s")[2]
    assert json.loads(error.removeprefix("Error: ")) == [charged, max(0, charged - 2)]


def test_the_help_names_every_preset():
    assert tuple(PRESETS) == options.PRESETS
