"""That the examples work, and that the benchmarks run and compare the right things. Timings are never asserted."""

import json
import math
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import benchmark_commands
import benchmark_draft
import benchmark_generation
import benchmark_import
import benchmark_large_corpora
import benchmark_learning
import benchmark_sampling
import benchmark_trainer_step
import benchmark_training
import finetune_with_trainer
import fit_sizing
import hf_tinygpt
import load_model
import publish_model
import yardstick
from hf_tinygpt import cli
from hf_tinygpt.data.encoding import TokenStream
from hf_tinygpt.runtime.devices import using_threads
from support import ROOT, invented, random_ids, run_python, tiny_model


def test_the_yardstick_follows_the_published_recipe():
    assert sum(weight.numel() for weight in yardstick.CharacterGPT(65).parameters()) == 804_096
    assert [yardstick.learning_rate(step) for step in (0, 100, 1050, 2000)] == pytest.approx(
        [1e-3 / 101, 1e-3, 5.5e-4, 1e-4]
    )


def test_the_training_benchmark_keeps_the_scored_text_from_train(book, monkeypatch, capsys):
    given, real_train = [], hf_tinygpt.train

    def train(file, **options):
        given.append(file.read_text())
        return real_train(file, **options)

    monkeypatch.setattr(hf_tinygpt, "train", train)
    monkeypatch.setattr(benchmark_training, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(
        sys, "argv", ["benchmark", str(book), "--yardstick-steps", "20", "--divisors", "1", "--seeds", "0"]
    )
    benchmark_training.main()
    assert given == [book.read_text()[:54_000]]
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1].strip() for row in rows] == ["Yardstick", "train, T/1"]
    assert all(0 < float(row[4]) < 8 for row in rows)


def test_the_sampling_benchmark_runs_both_sides(tmp_path, monkeypatch, capsys):
    (names := tmp_path / "names.txt").write_text("\n".join(invented(600).split()))
    words = ["--steps", "1", "--count", "2", "--long", "2", "3", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["benchmark", str(names), *words])
    monkeypatch.setattr(benchmark_sampling.logging, "set_verbosity_error", lambda: None)
    benchmark_sampling.main()
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1].strip(), row[6].strip()[-1]) for row in rows] == [("2 names", "x"), ("2 x 3 tokens", "x")]


def test_the_learning_benchmark_scores_lines_that_train_was_not_given(tmp_path, monkeypatch, capsys):
    (corpus := tmp_path / "lines.txt").write_text("\n".join(f"n{number}" for number in range(1500)))
    given = []

    def train(command, cwd):
        given.extend(Path(command[3]).read_text().split())
        hf_tinygpt.train(command[3], out=command[4], separator=command[7], steps=3, quiet=True)
        return b"1.5"

    monkeypatch.setattr(benchmark_learning.subprocess, "check_output", train)
    monkeypatch.setattr(sys, "argv", ["benchmark", str(corpus), "--lines", "--earlier", "--today", "2"])
    benchmark_learning.main()
    name, seconds, nats = capsys.readouterr().out.splitlines()[-1].split(" | ")[:3]
    assert (len(set(given)), name, seconds) == (500, "| today, given 2 s", "1.5")
    assert math.log(1500) / 5.3 < float(nats) < 6


def test_the_cost_of_a_window_step_is_that_of_the_shorter_windows():
    ids = random_ids(30)
    stream = TokenStream(ids.numpy(), torch.ones(30, dtype=bool).numpy())
    assert benchmark_training.window_step_cost(tiny_model(max_position_embeddings=4), stream) == 0
    model = tiny_model(max_position_embeddings=4, window_step=2)

    def loss(length_at):
        return sum(
            -model(ids[None, at - length_at(at) : at]).logits[0, -1].log_softmax(0)[ids[at]] for at in range(5, 26)
        )

    expected = (loss(lambda at: 4 - at % 2) / loss(lambda at: 4)).item() - 1
    assert benchmark_training.window_step_cost(model, stream) == pytest.approx(expected, abs=1e-5)


def test_the_generation_benchmark_reports_each_call(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--tokens", "2", "--sizes", "1M"])
    monkeypatch.setattr(benchmark_generation, "ROUNDS", {"1M": 1})
    monkeypatch.setattr(benchmark_generation.logging, "set_verbosity_error", lambda: None)
    benchmark_generation.main()
    printed = capsys.readouterr().out
    assert (printed.count("x)"), printed.count("of inside")) == (10, 2)
    assert printed.count("of stock") == 5


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_engine_benchmark_runs_one_model_in_each(tmp_path):
    script = ROOT / "scripts" / "benchmark_engines.py"
    printed = run_python(script, "--sizes", "1M", "--contexts", 16, cwd=tmp_path, HF_ASSETS_CACHE=str(tmp_path))
    assert printed.splitlines()[-1].startswith("| 1M | 8 |")
    assert printed.endswith("x |\n")


def test_the_command_benchmark_runs_each_job_both_ways(book, monkeypatch, capsys):
    codes = []

    def in_this_process(*words, code=0):
        return lambda: words[0] == "-m" and codes.append(exit_code(words[2:]))

    def exit_code(words):
        with pytest.raises(SystemExit) as stopped:
            cli.main(list(map(str, words)))
        return stopped.value.code

    monkeypatch.setattr(benchmark_commands, "python", in_this_process)
    monkeypatch.setattr(benchmark_commands, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(sys, "argv", ["benchmark", str(book), "--sizes", "1M", "--rounds", "1"])
    benchmark_commands.main()
    assert codes == [0] * 5
    assert "| Tokenize" in capsys.readouterr().out


@pytest.mark.deprecated_call
def test_the_draft_benchmark_compares_the_same_greedy_text(trained, book, monkeypatch, capsys):
    words = [book, "--target", trained.out, "--time", "1s", "--prompts", 2, "--tokens", 4]
    monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, words)])
    benchmark_draft.main()
    *_, greedy, sampled = capsys.readouterr().out.splitlines()
    assert greedy.startswith("| Greedy (2 of 2 texts the same) |")
    assert 1 <= float(sampled.split("|")[5]) <= 4


def test_the_sizing_fit_finds_a_planted_threshold_and_vocabulary(tmp_path, capsys):
    def run(steps, rung, factor, score):
        sizes = {"layers": rung + 1, "width": 8, "vocab_size": 300, "steps": steps, "tokens": 10**6, "rung": rung}
        moves = {"vocabulary_factor": factor, "speed": [1e11, 1e10], "batch_size": 1, "context": 1, "longest": 1}
        return json.dumps({"corpus": "a", "seconds": steps, **sizes, **moves, "bits_per_byte": score})

    runs = []
    for steps in (100, 200, 400, 800):
        runs += [run(steps, 0, factor, math.exp(math.log(factor / 1.5) ** 2)) for factor in (0.5, 1, 2)]
        runs.append(run(steps, 1, 1, 1.1 if steps > 300 else 1.3))
    (results := tmp_path / "runs.jsonl").write_text("\n".join(runs))
    fit_sizing.fit(results)
    printed = capsys.readouterr().out
    assert "min_steps over 200 and up to 400" in printed
    assert "vocabulary is 1.50" in printed


def test_the_sizing_sweep_trains_the_rules_choice_once(book, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_sizing, "ProcessPoolExecutor", lambda *given: ThreadPoolExecutor(1))
    with using_threads(torch.get_num_threads()):
        for _ in range(2):
            fit_sizing.sweep([book], [0.1], [2], [-1, 0], tmp_path / "runs.jsonl")
    own, doubled = fit_sizing.read_lines(tmp_path / "runs.jsonl")
    assert (own["rung"], doubled["vocab_size"]) == (0, 2 * own["vocab_size"])
    assert 0 < own["bits_per_byte"] < 8


def test_the_trainer_benchmark_reports_each_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--steps", "1", "--rounds", "1", "--batch-size", "1"])
    benchmark_trainer_step.main()
    assert capsys.readouterr().out.count("x |") == len(benchmark_trainer_step.SIZES)


def test_the_examples_fine_tune_publish_and_load(hub, trained, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "new.txt").write_text("The key key.\n" * 400)
    for script, *words in [
        (finetune_with_trainer, trained.out, text, tmp_path / "tuned", "--steps", 100),
        (publish_model, tmp_path / "tuned", "you/cat"),
        (load_model, "you/cat", "The key"),
    ]:
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["script", *map(str, words)])
        script.main()
    assert hub.repos["you/cat"].private
    assert not [file for file in (tmp_path / "tuned").rglob("*") if tmp_path.name.encode() in file.read_bytes()]
    assert capsys.readouterr().out.startswith("The key key.")


def test_the_large_corpus_benchmark_reports_time_and_memory(book, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", str(book), "--megabytes", "0.05", "--shapes", "one-line"])
    benchmark_large_corpora.main()
    assert 0.1 < float(capsys.readouterr().out.splitlines()[2].split("|")[4]) < 2


def test_the_import_benchmark_ends_in_a_verified_model(monkeypatch, capsys):
    monkeypatch.setattr(benchmark_import, "in_new_process", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(sys, "argv", ["benchmark", "--sizes", "1M"])
    benchmark_import.main()
    assert "| 1M | verified |" in capsys.readouterr().out


def test_the_worked_experiments_draw_their_plots(book, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text(book.read_text()[:5000])
    for script, arguments in [
        ("norm_placement", ["short.txt", "--steps", "1", "--seeds", "1", "--jobs", "1"]),
        ("arithmetic", ["addition", "--budget", "1s"]),
        ("arithmetic", ["grokking", "--budget", "2"]),
    ]:
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / "scripts" / "experiments" / f"{script}.py"), run_name="__main__")
    assert sorted(file.parent.name for file in tmp_path.glob("*/plot.png")) == ["addition", "grokking", "norms"]
    printed = capsys.readouterr().out
    assert (printed.count(" post "), printed.count("exact match, decoding greedily")) == (3, 2)
