import shutil

import pandas
import pytest

from hf_tinygpt import InputError, compare, evaluate, train
from support import ROOT, invented, prose

SMALL = {"steps": 4, "width": 16, "context": 16, "device": "cpu", "quiet": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("runs"), invented(3000)
    (folder / "text.txt").write_text(text)
    (folder / "new.txt").write_text(invented(300, seed=1))
    made = {
        "plain": {},
        "seed": {"seed": 1},
        "post": {"config": {"norm_placement": "post"}, "init": "embeddings"},
        "pre": {"config": {"norm_placement": "pre"}, "init": "embeddings"},
        "lr": {"lr": 0.002},
        "longer": {"steps": 8, "layers": 1},
    }
    for name, options in made.items():
        train(folder / "text.txt", out=folder / name, **SMALL | options)
    train(texts=[prose(5000) + text], out=folder / "other", **SMALL)
    return folder


def test_a_fair_comparison_has_no_complaint(runs, tinygpt, tmp_path):
    code, out, _ = tinygpt("compare", runs / "pre", runs / "post", "--out", tmp_path / "c")
    assert (code, "Unfair" in out) == (0, False)
    assert list(pandas.read_csv(tmp_path / "c" / "results.csv").norm_placement) == ["pre", "post"]
    assert "Against norm_placement" in (tmp_path / "c" / "report.html").read_text(encoding="utf-8")
    assert tinygpt("compare", runs / "pre", runs / "plain", "--out", tmp_path / "c")[0] == 0


def test_seeds_are_one_setting_and_a_choice_that_followed_is_named(runs):
    result = compare([runs / "plain", runs / "seed", runs / "lr"])
    assert sorted((arm.setting["lr"], len(arm.trials)) for arm in result.arms) == [(0.002, 1), (0.02, 2)]
    [unfair] = result.unfair
    assert "weight_decay (" in unfair


def test_spelling_out_a_default_changes_no_setting(runs, tmp_path):
    spelt = {"layers": 2, "lr": 0.02, "config": {"norm_placement": "pre"}, "seed": 1}
    again = train(runs / "text.txt", out=tmp_path / "again", **SMALL | spelt).out
    result = compare([runs / "plain", again])
    assert (result.varied, result.unfair, len(result.arms)) == ([], [], 1)


def test_seeds_stay_together_beside_a_repeated_run_and_a_model_with_no_record(runs, tmp_path):
    shutil.copytree(runs / "plain", tmp_path / "again")
    shutil.copytree(runs / "plain", tmp_path / "bare", ignore=shutil.ignore_patterns("_run"))
    result = compare([runs / "plain", runs / "seed", tmp_path / "again", tmp_path / "bare"])
    assert sorted(len(arm.trials) for arm in result.arms) == [1, 1, 2]
    assert len(result.unfair) == 1


def test_unequal_budgets_and_several_changes_at_once_are_named(runs):
    unfair = " ".join(compare([runs / "plain", runs / "longer"]).unfair)
    assert "from 4 to 8" in unfair
    assert "at once, so their effects cannot be told apart: steps, layers" in unfair


def test_runs_on_other_texts_are_scored_on_one_and_a_leak_is_named(runs):
    leaked = compare([runs / "plain", runs / "other"])
    assert any(each.startswith(f"{runs / 'other'} was trained on about") for each in leaked.unfair)
    assert "They were trained on different texts." in leaked.unfair
    folders = [runs / "plain", runs / "other"]
    fresh = compare(folders, text=runs / "new.txt")
    assert list(fresh.table.bits_per_byte) == [evaluate(each, runs / "new.txt").bits_per_byte for each in folders]
    assert not any("was trained on about" in each for each in fresh.unfair)


def test_models_without_a_record_and_of_an_earlier_release(runs, tmp_path):
    shutil.copytree(runs / "plain", tmp_path / "bare", ignore=shutil.ignore_patterns("_run"))
    shutil.copytree(ROOT / "tests" / "training" / "finished-1", tmp_path / "old")
    result = compare([runs / "plain", tmp_path / "bare", tmp_path / "old"], out=tmp_path / "c")
    assert result.table.bits_per_byte[0] == result.table.bits_per_byte[1] != result.table.bits_per_byte[2]
    assert any("no record" in each for each in result.unfair)


def test_bad_input_is_refused(runs, tmp_path):
    for folders, out, message in [
        ([runs / "plain", runs / "plain"], tmp_path, "from 2 to 1,000 different runs"),
        ([runs / "plain", None], tmp_path, "paths of model folders, not NoneType"),
        ([runs / "plain", tmp_path], tmp_path, "holds no model"),
        ([runs / "plain", runs / "seed"], runs / "lr", "already holds a run"),
    ]:
        with pytest.raises(InputError, match=message):
            compare(folders, out=out)
    assert not list(tmp_path.iterdir())
