"""What experiments need from `train`: any switch, a chosen start, kept models and a chosen pace of validation."""

import json
import math
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tinygpt import InputError, train
from hf_tinygpt.runtime.options import read_value, write_value
from hf_tinygpt.storage.layout import snapshots_in
from support import assert_same_weights, prose, split_command

SMALL = {"texts": [prose(6000)], "steps": 4, "width": 32, "context": 16, "device": "cpu", "quiet": True}
load = AutoModelForCausalLM.from_pretrained


def kept(out):
    return snapshots_in(out / "_run" / "snapshots")


def test_set_is_printed_and_repeated(tinygpt, book, tmp_path):
    fields = {"norm_type": "none", "qk_norm": True, "intermediate_size": 0, "residual_dropout": 0.1, "hidden_size": 32}
    words = ["norm_type=none", "qk-norm=True", "intermediate_size=0", "residual_dropout=.1", "hidden_size=32"]
    sets = [each for word in words for each in ("--set", word)]
    code, _, plan = tinygpt(
        "train", book, "--out", tmp_path / "a", "--steps", 3, "--lr", 0.01, "--device", "cpu", *sets
    )
    record = json.loads((tmp_path / "a" / "_run" / "run.json").read_text())
    assert code == 0
    assert f"learning rate 0.01, weight decay {record['options']['weight_decay']:g}" in plan
    assert "norm_type=none" in plan
    assert fields.items() <= vars(load(tmp_path / "a").config).items()
    assert tinygpt(*split_command(record["command"])[1:])[0] == 0
    assert_same_weights(load(tmp_path / "a"), load(tmp_path / "a-again"))
    assert_same_weights(load(tmp_path / "a"), train(book, config=fields, steps=3, lr=0.01, device="cpu").model)


def test_set_wins_over_the_file_and_a_saved_config_can_be_a_dict(tmp_path):
    (file := tmp_path / "config.json").write_text('{"hidden_act": "gelu", "mlp_bias": true}')
    first = train(config=file, set={"hidden_act": "silu"}, **SMALL).model
    assert (first.config.hidden_act, first.config.mlp_bias) == ("silu", True)
    assert_same_weights(first, train(config=json.loads(first.config.to_json_string()), **SMALL).model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": ["norm_placement"]}, "FIELD=VALUE"),
        ({"set": ["qk_norm=true", "qk_norm=false"]}, "once for each field"),
        ({"set": ["norm_place=post"]}, "nearest one is 'norm_placement'"),
        ({"config": {"qk_norm": "yes"}}, "qk_norm"),
        ({"config": {"hidden_size": 64}}, "same size, and differ"),
        ({"config": {"eos_token_id": 3}}, "would do nothing"),
        ({"config": {"norm_placement": "post"}, "init": "copying"}, "Use --init embeddings"),
        ({"keep": 3}, "--out"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        train(**SMALL | options)


@given(
    st.text() | st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none() | st.sampled_from(["1", "True"])
)
def test_a_written_value_reads_back(value):
    assert repr(read_value(write_value(value))) == repr(value)


def test_each_way_of_starting_gives_other_weights():
    models = [train(init=init, **SMALL).model for init in ("random", "embeddings", "residuals", "copying")]
    assert len({model.lm_head.weight.sum().item() for model in models}) == 4
    assert_same_weights(models[-1], train(**SMALL).model)


@pytest.mark.parametrize("every", [1, 7])
def test_eval_every(every, tmp_path):
    train(out=tmp_path, eval_every=every, **SMALL | {"steps": 18})
    rows = [json.loads(line) for line in (tmp_path / "_run" / "metrics.jsonl").read_text().splitlines()]
    losses = {row["step"]: row["validation_loss"] for row in rows if "validation_loss" in row}
    assert list(losses) == sorted({*range(every, 18, every), 18})
    assert len(set(losses.values())) == len(losses)


def test_kept_models_are_the_runs_own_from_step_0_and_change_nothing(tmp_path):
    settings, weights = SMALL | {"steps": 40, "config": {"residual_dropout": 0.1}}, {}

    def note(optimizer, *_):
        weights[len(weights) + 1] = optimizer.param_groups[0]["params"][0].clone()

    with register_optimizer_step_post_hook(note):
        result = train(out=tmp_path, keep=5, **settings)
    assert list(kept(tmp_path)) == [0, 2, 6, 16, 40]
    for step, folder in list(kept(tmp_path).items())[1:]:
        assert torch.equal(load(folder).model.layers[0].self_attn.qkv_proj.weight, weights[step])
    ids = AutoTokenizer.from_pretrained(kept(tmp_path)[0])(prose(40), return_tensors="pt").input_ids[:, :16]
    assert load(kept(tmp_path)[0])(ids, labels=ids).loss.item() == pytest.approx(math.log(len(result.tokenizer)), abs=1)
    assert_same_weights(result.model, train(**settings).model)


def test_kept_models_follow_their_run_when_it_resumes_goes_on_or_is_replaced(tmp_path):
    def interrupt_at_6(optimizer, *_):
        if optimizer.param_groups[0]["steps"] == 6:
            signal.raise_signal(signal.SIGINT)

    train(out=tmp_path, keep=2, **SMALL)
    settings = SMALL | {"out": tmp_path, "keep": 4, "steps": 15}
    with register_optimizer_step_post_hook(interrupt_at_6), pytest.raises(KeyboardInterrupt):
        train(overwrite=True, **settings)
    assert list(kept(tmp_path)) == [0, 4]
    train(overwrite=True, **settings)
    assert list(kept(tmp_path)) == [0, 2, 6, 15]
    train(**settings | {"steps": 60})
    assert list(kept(tmp_path)) == [0, 2, 15, 60]
    with pytest.raises(InputError, match="is an input"):
        train(out=tmp_path, base=kept(tmp_path)[2], overwrite=True, **SMALL | {"width": None})
    train(out=tmp_path, overwrite=True, **SMALL)
    assert not kept(tmp_path)


def test_a_timed_run_keeps_its_first_and_last(tmp_path):
    result = train(out=tmp_path, keep=4, **SMALL | {"steps": None, "time": 1.5})
    steps = list(kept(tmp_path))
    assert (steps[0], steps[-1], len(steps) <= 4) == (0, result.metrics["steps"], True)


def test_kept_models_have_their_adapters_merged(trained, tmp_path):
    pytest.importorskip("peft")
    result = train(out=tmp_path, base=trained.out, lora=True, keep=2, **SMALL | {"width": None})
    assert_same_weights(load(kept(tmp_path)[0]), trained.model)
    assert_same_weights(load(kept(tmp_path)[4]), result.model)
