"""What `verified` means: only the same model passes, and only on a reference that can show it."""

import pytest
import torch
from safetensors.torch import save_file

from hf_tinygpt import InputError
from hf_tinygpt.importing.api import import_model
from hf_tinygpt.importing.search import matching
from importing.authors import assert_same, decoder, reference_of


@pytest.fixture(scope="module")
def model():
    return decoder()


@pytest.fixture
def short_search(monkeypatch):
    """A refusal comes only when the trials are spent."""
    monkeypatch.setattr(matching, "TRIALS", (100, 100))


@pytest.mark.parametrize("scale", ["head", "width"])
def test_each_attention_scale_imports_as_its_own_source(scale):
    model = decoder(qkv="per-head", scale=scale)
    result = import_model(model.state_dict(), reference=reference_of(model))
    assert result.model.config.attention_scale == {"head": 6, "width": 24}[scale] ** -0.5


@pytest.mark.parametrize(("act", "eps"), [("gelu", 1e-6), ("gelu_pytorch_tanh", 1e-5)])
def test_slight_switches_are_told_apart(act, eps):
    config = import_model(decoder(act=act, eps=eps)).model.config
    assert (config.hidden_act, config.rms_norm_eps, config.final_norm_eps) == (act, eps, eps)


def test_an_error_in_a_row_that_the_search_did_not_use_is_refused(model):
    ids, logits = reference_of(model)
    logits[3, 7, 2] += 2e-4
    with pytest.raises(InputError, match="row 3, from position 7"):
        import_model(model.state_dict(), reference=(ids, logits))


def test_a_part_that_ours_lacks_is_refused(short_search):
    windowed = decoder()
    for layer in windowed.layers:
        layer.attn.future = torch.ones(12, 12).triu(1) + torch.ones(12, 12).tril(-9)
    with pytest.raises(InputError, match="sliding window of 9 tokens"):
        import_model(windowed.state_dict(), reference=reference_of(windowed))
    with pytest.raises(InputError, match="differ at the first token"):
        import_model(decoder(), forward=lambda ids: decoder()(ids).sin())


def test_a_reference_that_fits_two_models_is_refused():
    model = decoder(positions="rotary-pairs")
    ids = torch.arange(4)[:, None].expand(4, 12)  # attention over equal values shows nothing
    with pytest.raises(InputError, match=r"fits both .* random ids"):
        import_model(model.state_dict(), reference=(ids, model(ids)))


def test_a_wrong_flag_is_refused_and_blamed(model, short_search):
    with pytest.raises(InputError, match="Try without --heads"):
        import_model(model, heads=2)


def test_a_wrong_saved_setting_is_overruled(model):
    result = import_model({"model": model.state_dict(), "n_head": 2}, reference=reference_of(model))
    assert result.model.config.num_attention_heads == 4


@pytest.mark.parametrize(
    "form",
    [
        lambda ids, logits: (ids, logits.log_softmax(-1)),
        lambda ids, logits: (ids, logits.softmax(-1)),
        lambda ids, logits: (ids.int().numpy(), logits.flatten(0, 1).double().numpy()),
        lambda ids, logits: (ids[0], logits[0]),
    ],
    ids=["log-probabilities", "probabilities", "flat arrays", "one row"],
)
def test_forms_of_reference(model, form):
    assert_same(import_model(model.state_dict(), reference=form(*reference_of(model))), model)


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_reference_files(model, save, tmp_path):
    save(dict(zip(("input_ids", "logits"), reference_of(model), strict=True)), tmp_path / "reference")
    result = import_model(model.state_dict(), reference=tmp_path / "reference")
    assert f"largest error of {result.max_error:.1e}" in result.summary()


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda ids, logits: (ids, logits[:, -1:]), "only the last position"),
        (lambda ids, logits: (ids, (logits, None)), "keep only the logits"),
        (lambda ids, logits: (ids, logits.bfloat16()), "too coarse"),
        (lambda ids, logits: (logits, ids), "must be integers"),
        (lambda ids, logits: (ids[:, :1], logits[:, :1]), "one token"),
        (lambda ids, logits: (ids + 41, logits), "from 0 to 40"),
        (lambda ids, logits: (ids, logits[..., :30]), "30 logits .* 41 rows"),
        (lambda ids, logits: (ids, logits / 0), "NaN or infinity"),
        (lambda ids, logits: (ids.repeat(1, 2), logits.repeat(1, 2, 1)), "24 tokens"),
        (lambda ids, logits: logits, "input_ids and logits"),
    ],
)
def test_bad_references(model, form, message):
    with pytest.raises(InputError, match=message):
        import_model(model.state_dict(), reference=form(*reference_of(model)))


def test_rows_longer_than_the_vocabulary():
    model, sizes = decoder(positions="rotary-halves", vocabulary=11, length=30), {"vocabulary": 11, "length": 30}
    assert_same(import_model(model.state_dict(), reference=reference_of(model, **sizes)), model, **sizes)


def test_the_context_defaults_to_the_references_and_can_be_set(model):
    rotary = decoder(positions="rotary-halves")
    reference = reference_of(rotary, length=9)
    result = import_model(rotary.state_dict(), reference=reference)
    assert result.model.config.max_position_embeddings == 9
    assert "the length of the reference; --context sets it" in result.summary()
    assert_same(import_model(rotary.state_dict(), reference=reference, context=100), rotary)
    assert_same(import_model(model, context=5), model, length=5)
    with pytest.raises(InputError, match=r"--context is 13, .* only 12 rows"):
        import_model(model, context=13)
