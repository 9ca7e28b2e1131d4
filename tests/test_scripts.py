"""That the examples work, and that the benchmarks run and compare the right things. Timings are never asserted."""

import sys

import pytest

import benchmark_generation
import benchmark_large_corpora
import benchmark_trainer_step
import benchmark_training
import finetune_with_trainer
import hf_tinygpt
import load_model
import publish_model
import yardstick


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
    monkeypatch.setattr(sys, "argv", ["benchmark", str(book), "--yardstick-steps", "20", "--divisors", "1"])
    benchmark_training.main()
    assert given == [book.read_text()[:54_000]]
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [row[1].strip() for row in rows] == ["Yardstick", "train, T/1"]
    assert all(0 < float(row[4]) < 8 for row in rows)


def test_the_generation_benchmark_reports_each_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--tokens", "2"])
    benchmark_generation.main()
    assert capsys.readouterr().out.count("x)") == 4 * len(benchmark_generation.SHAPES)


def test_the_trainer_benchmark_reports_each_size(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--steps", "1", "--rounds", "1", "--batch-size", "1"])
    benchmark_trainer_step.main()
    assert capsys.readouterr().out.count("x |") == len(benchmark_generation.SHAPES)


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
    assert capsys.readouterr().out.startswith("The key key.")


def test_the_large_corpus_benchmark_reports_time_and_memory(book, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", str(book), "--megabytes", "0.05", "--shapes", "one-line"])
    benchmark_large_corpora.main()
    assert 0.1 < float(capsys.readouterr().out.splitlines()[2].split("|")[4]) < 2
