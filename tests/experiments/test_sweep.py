import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import numpy as np
import pandas
import psutil
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from hf_tinygpt import InputError, sweep
from hf_tinygpt.data import tokenizer
from hf_tinygpt.experiments import dataset, report
from hf_tinygpt.experiments.results import Comparison
from hf_tinygpt.experiments.trials import Arm, Trial, told_apart
from hf_tinygpt.training.plan import new_model
from support import assert_same_weights, prose, split_command, sums

SMALL = {"steps": 4, "seeds": 1, "width": 32, "context": 16, "batch_size": 4, "device": "cpu", "quiet": True, "jobs": 1}


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_text(prose(8000))
    return file


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr(report, "plots", lambda comparison: [])


def record(run):
    return json.loads((run / "_run" / "run.json").read_text())


def runs_of(comparison):
    return [trial.folder for trial in comparison.trials]


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def assert_repeats(command, folder, tinygpt):
    words = split_command(command)
    assert tinygpt(*words[1:])[0] == 0
    assert_same_weights(load(folder), load(words[words.index("--out") + 1]))


def test_the_command_gives_a_table_a_file_and_a_report_and_each_run_repeats(tinygpt, text, tmp_path):
    out = tmp_path / "a sweep"
    grid = ["--vary", "norm-placement=pre,post", "--vary", "lr=0.002, 0.03", "--seeds", 2, "--steps", 8, "--jobs", 2]
    code, table, _ = tinygpt("sweep", text, "--out", out, "--device", "cpu", *grid)
    assert code == 0
    rows = pandas.read_csv(out / "results.csv")
    assert sorted(zip(rows.norm_placement, rows.lr, rows.seed, strict=True)) == [
        (placement, lr, seed) for placement in ("post", "pre") for lr in (0.002, 0.03) for seed in (0, 1)
    ]
    scores = rows.groupby(["norm_placement", "lr"]).bits_per_byte.agg(["mean", "std"]).sort_values("mean")
    for number, ((placement, lr), (mean, spread)) in enumerate(scores.iterrows(), 1):
        assert re.search(rf"^{number} +{placement} +{lr} +{mean:.3f} ± {spread:.3f} ", table, re.MULTILINE)
    page = (out / "report.html").read_text(encoding="utf-8")
    assert (page.count("<img"), re.findall(r'(?:src|href)="(?!data:)', page)) == (3, [])

    records = [record(out / "runs" / os.path.basename(run)) for run in rows.run]
    differing = {
        name for each in records for name, value in each["options"].items() if value != records[0]["options"][name]
    }
    assert differing == {"out", "seed", "lr", "set"}
    assert records[0]["options"]["init"] == "embeddings"
    assert_repeats(rows.command[7], rows.run[7], tinygpt)


@pytest.mark.parametrize(
    ("vary", "fixed", "fields"),
    [
        ({"steps": [2, 300]}, {"steps": None, "width": 8}, set()),
        ({"norm_type": ["layer", "rms", "none"]}, {}, {"norm_type"}),
        ({"layers": [1, 2]}, {}, {"num_hidden_layers"}),
        (
            {"heads": [1, 3]},
            {"width": None},
            {"num_attention_heads", "num_key_value_heads", "head_dim", "attention_scale"},
        ),
        ({"position_embedding_type": ["rotary", "none"]}, {}, {"position_embedding_type"}),
    ],
    ids=lambda value: next(iter(value), None) if isinstance(value, dict) else "",
)
def test_only_what_is_named_varies(vary, fixed, fields, text, tmp_path, no_plots):
    first, *others = runs_of(sweep(text, out=tmp_path / "s", vary=vary, **SMALL | fixed))
    for other in others:
        configs, options = ([read(run) for run in (first, other)] for read in (config_of, options_of))
        assert {name for name in configs[0] if configs[0][name] != configs[1][name]} == fields
        assert {name for name in options[0] if options[0][name] != options[1][name]} <= {
            "out",
            "set",
            "schedule",
            *vary,
        }


def config_of(run):
    return json.loads((run / "config.json").read_text())


def options_of(run):
    return record(run)["options"]


def test_the_text_is_read_once_and_tokenized_once_for_each_tokenizer(text, tmp_path, monkeypatch, no_plots):
    calls = []

    def counted(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given: calls.append(name) or real(*given))

    counted(dataset, "read_source"), counted(dataset, "tokenize"), counted(new_model, "train_bpe")
    vary = {"tokenizer": ["char", "bpe", "word"], "lr": np.array([0.01, 0.02])}
    result = sweep(text, out=tmp_path / "s", vary=vary, **SMALL)
    assert sorted(calls) == ["read_source", "tokenize", "tokenize", "tokenize", "train_bpe"]
    assert list(result.table.status) == ["finished"] * 6
    assert len({len(tokenizer.load_tokenizer(str(run))) for run in runs_of(result)}) == 3


def test_a_run_that_diverges_or_is_refused_is_a_row_and_a_larger_grid_runs_only_what_is_new(text, tmp_path, no_plots):
    vary = {"initializer_range": [0.1, 1e30], "heads": [3, 2]}
    first = sweep(text, out=tmp_path / "s", vary=vary, **SMALL)
    assert list(first.table.status) == ["refused", "finished", "refused", "diverged"]
    assert first.table.bits_per_byte.notna().tolist() == [False, True, False, False]
    assert re.search(r"(?s)Refused: .*heads=3.*Diverged: .*NaN at step 1", str(first))

    counter = InThisProcess()
    larger = sweep(text, out=tmp_path / "s", vary=vary | {"heads": [1, 2]}, executor=counter, **SMALL | {"seeds": 2})
    assert counter.count == 8 - 2
    assert runs_of(first)[1] in runs_of(larger)
    assert len(pandas.read_csv(tmp_path / "s" / "results.csv")) == 8


class InThisProcess(Executor):
    count = 0

    def submit(self, function, *arguments):
        self.count, future = self.count + 1, Future()
        future.set_result(function(*arguments))
        return future


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"vary": {"lrr": [0.1]}}, "nearest is lr"),
        ({"vary": {"lr": [0.01, -1]}}, "--vary lr has -1; it must be a number"),
        ({"vary": {"lr": 0.01}}, "a list for each name"),
        ({"vary": {"lr": []}}, "a list for each name"),
        ({"vary": {"time": ["60s", "1m"]}, "steps": None}, "twice"),
        ({"vary": {"norm_placement": ["pre", "sideways"]}}, "norm_placement='sideways'"),
        ({"vary": {"eos_token_id": [1, 2]}}, "--vary eos_token_id would do nothing"),
        ({"vary": {"config": ["missing.json"]}}, "missing.json"),
        ({"vary": {"tokenizer": ["char", "./missing"]}}, "No run could take --vary tokenizer=./missing"),
        ({"vary": {"seed": [1, 2]}}, "--seeds"),
        ({"vary": {"width": [16, 32]}}, "both given and varied"),
        ({"vary": {"hidden_size": [16, 32]}}, "both given and varied"),
        ({"vary": {"layers": range(1, 41)}, "seeds": 26}, "1,040 runs, and the limit is 1,000"),
        ({"vary": {"heads": [3, 5]}}, "make no model"),
        ({"time": 5}, "both budgets"),
        ({"executor": 4}, "concurrent.futures"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grid_is_refused_and_leaves_nothing(keywords, message, text, tmp_path):
    with pytest.raises(InputError, match=message):
        sweep(text, out=tmp_path / "s", **SMALL | keywords)
    assert not (tmp_path / "s").exists()


def test_only_its_own_files_are_replaced(text, tmp_path, no_plots):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match=r"results\.csv that no sweep wrote"):
        sweep(text, out=tmp_path, **SMALL)
    [run] = runs_of(sweep(tmp_path / "text.txt", out=(out := tmp_path / "s"), **SMALL))
    with pytest.raises(InputError, match="--steps was 4, and is now 5"):
        sweep(text, out=out, **SMALL | {"steps": 5})
    with pytest.raises(InputError, match="--overwrite would delete it"):
        sweep(text, out=out, base=run, overwrite=True, **SMALL | {"width": None})
    (notes := out / "runs" / "notes.txt").write_text("mine")
    [again] = runs_of(sweep(text, out=out, overwrite=True, **SMALL | {"steps": 5}))
    assert (record(again)["metrics"]["steps"], notes.read_text()) == (5, "mine")
    (out / "_run" / "experiment.json").write_text(
        '{"format_version": 1, "job": "sweep", "runs": {"..": {"identity": 1}}}'
    )
    with pytest.raises(InputError, match="damaged"):
        sweep(text, out=out, overwrite=True, **SMALL)


class StopsAtSecondRun(InThisProcess):
    def submit(self, function, *arguments):
        if self.count:
            raise KeyboardInterrupt
        return super().submit(function, *arguments)


def test_an_interrupted_overwrite_goes_on_and_a_damaged_run_is_a_row(text, tmp_path, no_plots):
    settings = SMALL | {"out": tmp_path / "s", "steps": 1, "seeds": 2}
    with pytest.raises(KeyboardInterrupt):
        sweep(text, overwrite=True, executor=StopsAtSecondRun(), **settings)
    for expected in (1, 2):  # once it has ended, it starts anew
        first, second = runs_of(sweep(text, overwrite=True, executor=(counter := InThisProcess()), **settings))
        assert counter.count == expected
    (first / "_run" / "metrics.jsonl").unlink(), (second / "_run" / "run.json").unlink()
    table = sweep(text, **settings).table
    assert (list(table.status), "delete its folder" in table.error[1]) == (["finished", "refused"], True)


def test_a_size_may_change_its_name_and_config_files_their_order(text, tmp_path, no_plots):
    settings, files = SMALL | {"out": tmp_path / "s", "steps": 1}, [tmp_path / "a.json", tmp_path / "b.json"]
    files[0].write_text('{"hidden_size": 32}'), files[1].write_text('{"hidden_size": 16, "mlp_bias": true}')
    [run] = runs_of(sweep(text, init="random", **settings))
    settings |= {"width": None, "init": "random"}
    assert runs_of(sweep(text, vary={"hidden_size": [32]}, **settings)) == [run]
    forward, backward = (sweep(text, vary={"config": each}, **settings) for each in (files, files[::-1]))
    assert runs_of(forward) == runs_of(backward)[::-1]
    assert (runs_of(forward)[0], "width" in forward.shared) == (run, False)


def test_an_option_that_suits_only_some_values_is_left_out_of_the_others(text, tmp_path, no_plots):
    vary, counter = {"tokenizer": ["word", "bpe"], "vocab_size": [280, 300]}, InThisProcess()
    result = sweep(text, out=tmp_path / "s", vary=vary, executor=counter, **SMALL | {"steps": 1})
    assert (list(result.table.status), counter.count) == (["finished"] * 4, 3)
    [unfair] = result.unfair
    assert "flatter the word tokenizer" in unfair


def test_runs_that_read_or_were_scored_on_other_amounts_are_named(tmp_path, no_plots):
    records = [{"prompt": f"Say {at}.", "completion": "abcdefgh " * (1 + at % 2 * 9)} for at in range(100)]
    settings = SMALL | {"steps": 1, "context": None, "tokenizer": "char"}
    result = sweep(texts=records, out=tmp_path / "s", vary={"context": [64, 256]}, **settings)
    assert re.search("scored on different parts.*different numbers of tokens", " ".join(result.unfair))


def test_each_seed_adds_its_own_rows_to_a_base(text, tmp_path, tinygpt, no_plots):
    settings = SMALL | {"steps": 1}
    [base] = runs_of(sweep(text, out=tmp_path / "base", tokenizer="char", **settings))
    text.write_text(prose(8000).replace("k", "é"), encoding="utf-8")
    last = sweep(text, out=tmp_path / "s", base=base, **settings | {"width": None, "seeds": 2}).trials[-1]
    assert_repeats(last.command, last.folder, tinygpt)


def test_a_sweep_inside_its_data_folder_does_not_read_itself(text, tmp_path, no_plots):
    first, again = (sweep(tmp_path, out=tmp_path / "s", **SMALL) for _ in range(2))
    assert first.table.equals(again.table)


def test_a_base_and_equal_time(trained, text, tmp_path, no_plots):
    fixed = SMALL | {"width": None, "steps": None, "time": 0.6}
    result = sweep(text, out=tmp_path / "s", base=trained.out, vary={"lr": [1e-4, 1e-3]}, **fixed)
    assert list(result.table.status) == ["finished"] * 2
    assert [(each["given"]["time"], each["options"]["optimizer"]) for each in map(record, runs_of(result))] == [
        (0.6, "adamw")
    ] * 2


def test_a_task_is_compared_by_exact_match(tmp_path):
    result = sweep(
        texts=sums(6), out=tmp_path / "s", vary={"lr": [1e-6, 0.02]}, **SMALL | {"steps": 16, "context": None}
    )
    assert list(result.table.exact_match) == [record(run)["metrics"]["exact_match"] for run in runs_of(result)]
    assert "exact match" in str(result).splitlines()[0]
    assert "<h2>Exact match</h2>" in (tmp_path / "s" / "report.html").read_text(encoding="utf-8")


def test_a_users_text_stays_text(text, tmp_path, monkeypatch):
    names = ["=1+1 $a^$ " + ("" if os.name == "nt" else "<img src=x>") + ".json", "b.json"]
    for name in names:
        (tmp_path / name).write_text(json.dumps({"mlp_bias": name == "b.json"}))
    monkeypatch.chdir(tmp_path)
    sweep(text, out="s", vary={"config": names}, **SMALL)
    with open("s/results.csv", encoding="utf-8", newline="") as file:
        assert next(csv.DictReader(file))["config"].startswith("'=1+1")
    assert "<img src=x>" not in (tmp_path / "s" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("kind", ["threads", "dask"])
def test_any_executor_gives_the_same_weights(kind, text, tmp_path, no_plots, monkeypatch):
    settings = SMALL | {"vary": {"residual_dropout": [0.1, 0.2]}, "seeds": 2}
    if kind == "threads":
        with ThreadPoolExecutor(4) as executor:
            result = sweep(text, out=tmp_path / "s", executor=executor, **settings)
    else:
        distributed = pytest.importorskip("distributed")
        cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
        with cluster, distributed.Client(cluster) as client:
            monkeypatch.chdir(tmp_path)  # the workers stay where they were
            result = sweep(text.name, out="s", executor=client.get_executor(), **settings)
    assert list(result.table.status) == ["finished"] * 4
    for run, expected in zip(runs_of(result), runs_of(sweep(text, out=tmp_path / "here", **settings)), strict=True):
        assert_same_weights(load(run), load(expected))


SCRIPT = """import hf_tinygpt
hf_tinygpt.sweep("text.txt", out="s", **{})
"""


def test_a_killed_sweep_leaves_no_worker_and_the_same_call_resumes(text, tmp_path, no_plots):
    """The script has no `__main__` guard, and needs none."""
    settings = SMALL | {"vary": {"steps": [2, 200]}, "steps": None, "jobs": 2}
    (tmp_path / "script.py").write_text(SCRIPT.format(settings))
    with psutil.Popen([sys.executable, "script.py"], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while not any(tmp_path.glob("s/runs/*/_run/run.json")):
            assert process.poll() is None
            time.sleep(0.01)
        workers = process.children()
        process.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    done = {file: file.stat().st_mtime_ns for file in tmp_path.glob("s/runs/*/_run/run.json")}
    assert list(sweep(text, out=tmp_path / "s", **settings).table.status) == ["finished"] * 2
    assert {file: file.stat().st_mtime_ns for file in done} == done


def arm_of(name, scores):
    metrics = [{"bits_per_byte": score, "parameters": 1, "seconds": 1} for score in scores]
    return [Trial({"x": name}, seed, "finished", metrics=each) for seed, each in enumerate(metrics)]


@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(2, 6), st.floats(0, 4))
def test_noise_is_judged_by_welchs_test(seed, count, other_count, gap):
    random = np.random.default_rng(seed)
    first, second = random.normal(0, 1, count), random.normal(gap, 0.3, other_count)
    apart = told_apart(Arm.all_of(arm_of("a", first) + arm_of("b", second)), "bits_per_byte")
    assert apart[0, 1] == apart[1, 0] == (scipy.stats.ttest_ind(first, second, equal_var=False).pvalue < 0.05)


def test_the_table_says_which_differences_may_be_luck():
    lucky = [*arm_of("lucky", [1.0]), Trial({"x": "lucky"}, 1, "diverged", "NaN")]
    trials = lucky + arm_of("far", [3, 3.01, 3.02]) + arm_of("near", [2.01, 2.11, 2.21]) + arm_of("best", [2, 2.1, 2.2])
    comparison = Comparison(trials, ["x"], {})
    noise = [(row[1], row[-1]) for row in comparison.cells()[1:]]
    assert noise == [("best", "2"), ("near", "1"), ("far", "-"), ("lucky", "unknown")]
    said = dict(comparison.findings())["Noise"]
    assert re.search("from row 2 is within the seeds' noise.* one seed for row 4.* the rest is beyond", said)
    assert "with one seed" in str(Comparison(arm_of("a", [1]) + arm_of("b", [2]), ["x"], {}))
