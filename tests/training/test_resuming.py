"""Nothing is lost: signals, kills, a full disk, damage, and commands that meet an earlier run."""

import errno
import io
import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_tinygpt
from hf_tinygpt import InputError, train
from hf_tinygpt.storage.folder import OutputFolder
from hf_tinygpt.training.budget import Clock
from hf_tinygpt.training.checkpoint import Checkpoint
from hf_tinygpt.training.monitor import Monitor
from support import assert_same_weights, prose, run_python

RUN = {"steps": 40, "preset": "gpt2", "context": 16, "device": "cpu"}  # with dropout


@pytest.fixture
def at_step(monkeypatch):
    """Does something once, as that step ends. Every step is then checkpointed."""
    actions, end_step = {}, Monitor.end_step

    def acting(self, *figures):
        actions.pop(self.step, lambda _: None)(self)
        self.next_checkpoint = 0
        return end_step(self, *figures)

    monkeypatch.setattr(Monitor, "end_step", acting)
    return actions.__setitem__


@pytest.fixture
def interrupted(at_step):
    def run(*data, step=20, **options):
        at_step(step, lambda _: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(*data, **options)

    return run


def figures(folder):
    rows = map(json.loads, (folder / "_run" / "metrics.jsonl").read_text().splitlines())
    return [row | {"seconds": 0} for row in rows]


def checkpoints(folder):
    return sorted((folder / "_run" / "unfinished").glob("step-*"))


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("kind", ["text", "conversations", "base", "lora"])
def test_ctrl_c_leaves_a_model_and_resumed_equals_straight(
    kind, interrupted, book, instructions, trained, tmp_path, capsys
):
    data = instructions if kind in ("conversations", "lora") else book
    options = {
        "text": RUN,
        "conversations": RUN | {"context": None},
        "base": {"steps": 40, "base": trained.out, "device": "cpu"},
        "lora": {"steps": 40, "base": trained.out, "lora": True, "device": "cpu"},
    }[kind]
    straight = train(data, out=tmp_path / "straight", **options)
    for step in (20, 21):
        interrupted(data, out=tmp_path / "run", step=step, **options)
    assert hf_tinygpt.evaluate(tmp_path / "run", data).bits_per_byte < 8
    assert "stopped before the end" in (tmp_path / "run" / "README.md").read_text()
    capsys.readouterr()
    resumed = train(data, out=tmp_path / "run", **options)
    assert "Resuming from step 21" in capsys.readouterr().err
    assert_same_weights(resumed.model, straight.model)
    assert figures(resumed.out) == figures(straight.out)
    assert not (resumed.out / "_run" / "unfinished").exists()


def test_a_timed_run_resumes_with_the_time_it_had_left_and_still_repeats(interrupted, book, tmp_path):
    interrupted(book, out=tmp_path / "run", time="5s", device="cpu", step=4)
    spent = json.loads((tmp_path / "run/_run/metrics.jsonl").read_text().splitlines()[-1])["seconds"]
    result = train(book, out=tmp_path / "run", time=5, device="cpu")
    assert json.loads((tmp_path / "run/_run/metrics.jsonl").read_text().splitlines()[4])["seconds"] > spent
    pinned = json.loads((result.out / "_run/run.json").read_text())["options"]
    assert_same_weights(train(book, **pinned | {"out": None}).model, result.model)


def test_a_changed_command_is_named_and_touches_nothing(interrupted, book, tmp_path):
    interrupted(book, out=tmp_path / "run", **RUN)
    (other := tmp_path / "book.txt").write_text(book.read_text() + "More.")
    for finished in (False, True):
        before = files(tmp_path / "run")
        with pytest.raises(InputError, match=r"--seed was 0, and is now 1.*--lr was not given, and is now 0.01"):
            train(book, out=tmp_path / "run", seed=1, lr=0.01, **RUN)
        with pytest.raises(
            InputError, match=f"holds {'a model' if finished else 'an interrupted run'}.*training text has changed"
        ):
            train(other, out=tmp_path / "run", **RUN)
        assert files(tmp_path / "run") == before
        train(book, out=tmp_path / "run", **RUN)


def test_the_same_command_on_a_finished_run_returns_it(book, tinygpt, tmp_path):
    first = train(book, out=tmp_path / "run", **RUN)
    before = files(tmp_path / "run")
    again = train(texts=[book.read_text()], out=tmp_path / "run", quiet=True, **RUN)
    assert (again.metrics, again.sample, files(tmp_path / "run")) == (first.metrics, first.sample, before)
    assert_same_weights(again.model, first.model)
    code, _, err = tinygpt("train", book, "--out", tmp_path / "run", "--steps", 40, "--preset", "gpt2", "--context", 16)
    assert (code, "already holds this run" in err) == (0, True)


def test_weights_saved_over_a_runs_are_not_taken_for_it(book, tmp_path):
    model = train(book, out=tmp_path, **RUN).model
    model.model.norm.weight.data.mul_(2)
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="have been changed since its run"):
        train(book, out=tmp_path, **RUN)
    assert hf_tinygpt.verdict(tmp_path, texts=["The king"]).fit is None


def test_fine_tuning_in_place_keeps_its_base_until_it_finishes(interrupted, book, tmp_path, capsys):
    interrupted(book, out=tmp_path, **RUN)
    base, options = (tmp_path / "model.safetensors").read_bytes(), {"base": tmp_path, "overwrite": True, "steps": 30}
    interrupted(book, out=tmp_path, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == base
    train(book, out=tmp_path, **options)
    assert "Resuming from step 20" in capsys.readouterr().err


def test_ctrl_c_saves_even_if_it_also_ended_the_reader_of_the_output(at_step, book, tmp_path, monkeypatch):
    class Pipe(io.StringIO):
        broken = False

        def write(self, text):
            if self.broken:
                raise BrokenPipeError
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", pipe := Pipe())
    at_step(20, lambda _: (setattr(pipe, "broken", True), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        train(book, out=tmp_path, **RUN)
    assert (tmp_path / "model.safetensors").exists()


def test_a_base_that_was_trained_again_is_a_change(book, tmp_path):
    train(book, out=tmp_path / "base", **RUN)
    train(book, out=tmp_path / "run", base=tmp_path / "base", steps=2)
    train(book, out=tmp_path / "base", overwrite=True, seed=1, **RUN)
    with pytest.raises(InputError, match="--base was base"):
        train(book, out=tmp_path / "run", base=tmp_path / "base", steps=2)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_base_with_new_weights_on_the_hub_is_a_change(overwrite, hub, interrupted, book, tmp_path, capsys):
    base = train(book, steps=1, width=16, heads=2, layers=1, context=16, vocab_size=280, device="cpu").model
    base.push_to_hub("you/base")
    options = {"base": "you/base", "out": tmp_path, "steps": 5, "overwrite": overwrite, "device": "cpu"}
    interrupted(book, step=2, **options)
    base.push_to_hub("you/base", tags=["only-the-card"])
    interrupted(book, step=3, **options)
    assert "Resuming from step 2" in capsys.readouterr().err
    base.model.norm.weight.data.mul_(2)
    base.push_to_hub("you/base")
    if not overwrite:
        with pytest.raises(InputError, match="you/base has changed on the Hub"):
            train(book, **options)
    train(book, **options | {"overwrite": True})
    assert "Resuming" not in capsys.readouterr().err


def test_overwrite_starts_anew_unless_it_is_the_interrupted_command(interrupted, book, tmp_path, capsys):
    interrupted(book, out=tmp_path, **RUN)
    finished = train(book, out=tmp_path, overwrite=True, **RUN)
    assert "Resuming" not in capsys.readouterr().err
    interrupted(book, out=tmp_path, overwrite=True, seed=1, **RUN)
    assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path), finished.model)
    assert len(figures(tmp_path)) == 40
    assert hf_tinygpt.generate(tmp_path / "_run" / "unfinished" / "model", "The", max_new_tokens=3)
    assert_same_weights(
        train(book, out=tmp_path, overwrite=True, seed=1, **RUN).model, train(book, seed=1, **RUN).model
    )
    assert "Resuming from step 20" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_never_resumed_silently(interrupted, book, tmp_path, capsys):
    interrupted(book, out=tmp_path / "one", **RUN)
    shutil.copytree(tmp_path / "one", tmp_path / "all")
    for file in [checkpoints(tmp_path / "one")[-1], *checkpoints(tmp_path / "all")]:
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    assert_same_weights(train(book, out=tmp_path / "one", **RUN).model, train(book, **RUN).model)
    err = capsys.readouterr().err
    assert ("is damaged" in err, "Resuming from step 19" in err) == (True, True)
    with pytest.raises(InputError, match=r"Every checkpoint.*is damaged"):
        train(book, out=tmp_path / "all", **RUN)


@pytest.mark.parametrize("step", [10, 40])
def test_a_full_disk_keeps_the_last_checkpoint(step, at_step, book, tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(step, lambda _: patch.setattr(os, "fsync", full))
        with pytest.raises((InputError, OSError), match="No space left"):
            train(book, out=tmp_path, **RUN)
    assert_same_weights(train(book, out=tmp_path, **RUN).model, train(book, **RUN).model)
    assert f"Resuming from step {step - 1}" in capsys.readouterr().err


def test_a_nan_stops_the_run_names_the_step_and_keeps_what_was_good(at_step, book, tinygpt, tmp_path):
    at_step(18, lambda run: run.weights.parameters[3].register_hook(lambda gradient: gradient * torch.nan))
    code, _, err = tinygpt("train", book, "--out", tmp_path, "--steps", 40)
    assert (code, "diverged at step 19" in err, checkpoints(tmp_path)[-1].name[:15]) == (1, True, "step-0000000018")
    assert hf_tinygpt.evaluate(tmp_path, book).bits_per_byte < 8


def test_two_commands_cannot_share_a_folder(book, tmp_path):
    with OutputFolder(tmp_path), pytest.raises(InputError, match="in use by another run"):
        train(book, out=tmp_path, overwrite=True, **RUN)
    assert train(book, out=tmp_path, **RUN).out == tmp_path


def test_checkpoints_take_two_percent_of_the_time(book, tmp_path, monkeypatch):
    now, saves = [0.0], []

    def end_step(self, *figures, real=Monitor.end_step):
        now[0] += 1
        return real(self, *figures)

    def save(self, folder):
        now[0] += 0.2
        saves.append(self.step)

    monkeypatch.setattr(Clock, "elapsed", lambda _: now[0])
    monkeypatch.setattr(Monitor, "end_step", end_step)
    monkeypatch.setattr(Checkpoint, "save", save)
    train(book, out=tmp_path, **RUN)
    assert saves == pytest.approx([2, 12, 22, 32], abs=3)


def test_a_checkpoint_of_format_1_still_resumes(tmp_path, capsys):
    """Written by the release that introduced them. Never regenerate it: add a new folder for a new format."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "_run" / "unfinished")
    result = train(texts=[prose(3000)], out=tmp_path, steps=30, tokenizer="char", width=8, layers=1, device="cpu")
    assert "Resuming from step 20" in capsys.readouterr().err
    # The next step's figures depend on the stored weights, tokenizer and plan, and not on how the optimizer is tuned.
    first = json.loads((tmp_path / "_run" / "metrics.jsonl").read_text().splitlines()[0])
    assert [first[name] for name in ("step", "loss", "lr", "grad_norm")] == pytest.approx(
        [21, 3.024131, 0.0138889, 0.359411], rel=1e-5
    )
    assert result.metrics["loss"] < first["loss"]
    # It goes on with the text that it held out then. Any other has been trained on.
    assert json.loads((tmp_path / "_run" / "excerpts.json").read_text())["validation"] == [prose(3000)[1462:1633]]


# Each trial is a fork of one process that has done the imports, killed for real just before one of its file operations.
KILLS = """
import json, os, signal, sys
import hf_tinygpt, hf_tinygpt.training.loop
from hf_tinygpt.training import monitor
monitor.CHECKPOINT_SECONDS, monitor.CHECKPOINT_SHARE = 0, 1e9
book, options, moments = sys.argv[1], json.loads(sys.argv[2]), json.loads(sys.argv[3])

def attempt(out, moment=None, number=signal.SIGKILL):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    seen = []
    def watch(event, arguments):
        if event in ("open", "os.rename", "os.remove") and out in str(arguments[0]):
            seen.append(event)
            if len(seen) == moment:
                os.kill(os.getpid(), number)
    sys.addaudithook(watch)
    hf_tinygpt.train(book, out=out, quiet=True, **options)
    print(len(seen), flush=True) if out == "straight" else None
    os._exit(0)

attempt("straight")
for index, moment in enumerate(moments):
    killed = attempt(f"killed-{index}-", moment)
    kept = len([name for _, _, names in os.walk(f"killed-{index}-") for name in names if name.startswith("step-")])
    print(killed, kept, attempt(f"killed-{index}-"), flush=True)
print(attempt("terminated", 50, signal.SIGTERM), int(os.path.exists("terminated/config.json")), attempt("terminated"))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has imported PyTorch")
def test_twenty_kills_at_seeded_moments_lose_nothing(book, tmp_path):
    draw = random.Random(0)
    moments = [*draw.sample(range(1, 90), 11), *draw.sample(range(90, 140), 9)]  # the last are in the final save
    options = json.dumps(RUN | {"steps": 18, "batch_size": 4})
    environment = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    _, *trials, terminated = run_python(
        "-c", KILLS, book, options, json.dumps(moments), cwd=tmp_path, **environment
    ).splitlines()
    codes = [list(map(int, line.split())) for line in trials]
    assert [(killed, resumed) for killed, _, resumed in codes] == [(-signal.SIGKILL, 0)] * 20
    assert all(kept for (_, kept, _), moment in zip(codes, moments, strict=True) if 25 < moment < 90)
    assert terminated.split() == [str(-signal.SIGTERM), "1", "0"]
    for folder in [*tmp_path.glob("killed-*"), tmp_path / "terminated"]:
        assert (folder / "model.safetensors").read_bytes() == (tmp_path / "straight" / "model.safetensors").read_bytes()
        assert figures(folder) == figures(tmp_path / "straight")
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "straight"))
