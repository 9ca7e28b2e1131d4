import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, pipeline

from hf_tinygpt import TinyGPTForSequenceClassification, TinyGPTForTokenClassification
from support import PRESETS, assert_same_weights, padded, random_ids, tiny_model, word_tokenizer

ROWS = [random_ids(length, seed=length) for length in (1, 7, 20)]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_equals_that_row_alone(preset, side):
    ids, mask = padded(ROWS, side)
    rows = tiny_model(preset, model_class=TinyGPTForSequenceClassification)  # with no padding token
    alone = torch.cat([rows(row[None]).logits for row in ROWS])
    torch.testing.assert_close(rows(ids, mask).logits, alone)
    torch.testing.assert_close(rows(inputs_embeds=rows.model.embed_tokens(ids), attention_mask=mask).logits, alone)
    tokens = tiny_model(preset, model_class=TinyGPTForTokenClassification)
    torch.testing.assert_close(
        tokens(ids, mask).logits[mask.bool()], torch.cat([tokens(r[None]).logits[0] for r in ROWS])
    )


def test_without_a_mask_the_padding_token_marks_the_end():
    model, (ids, mask) = tiny_model(model_class=TinyGPTForSequenceClassification, pad_token_id=0), padded(ROWS, "right")
    torch.testing.assert_close(model(ids).logits, model(ids, mask).logits)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("auto", "task"),
    [(AutoModelForSequenceClassification, "text-classification"), (AutoModelForTokenClassification, "ner")],
)
def test_a_language_model_takes_a_head_and_runs_in_a_pipeline(preset, auto, task, tmp_path):
    base = tiny_model(preset)
    base.save_pretrained(tmp_path)
    model, report = auto.from_pretrained(tmp_path, id2label={0: "a", 1: "b", 2: "c"}, output_loading_info=True)
    assert_same_weights(model.model, base.model)
    assert ({key.split(".")[0] for key in report["missing_keys"]}, len(report["unexpected_keys"])) == ({"score"}, 0)
    assert 0 < model.score.weight.std() < 0.5
    answer = pipeline(task, model=model, tokenizer=word_tokenizer(), device="cpu")("w5 w9")[-1]
    expected = model(torch.tensor([[5, 9]])).logits.flatten(0, -2)[-1].softmax(-1).max().item()
    assert answer["score"] == pytest.approx(expected, rel=1e-5)


@given(
    st.sampled_from(PRESETS),
    st.sampled_from(["sdpa", "eager"]),
    st.lists(st.integers(-4, 9).filter(bool), min_size=1, max_size=6),
)
def test_packed_documents_do_not_see_each_other_under_any_padding(preset, attention, lengths):
    """A negative length is a run of padding."""
    model = tiny_model(preset, attn_implementation=attention)
    parts = [random_ids(abs(length), seed=index) for index, length in enumerate(lengths)]
    mask = torch.cat([torch.full((abs(length),), int(length > 0)) for length in lengths])[None]
    positions = torch.cat([torch.arange(length) if length > 0 else torch.ones(-length).long() for length in lengths])
    logits = model(torch.cat(parts)[None], mask, positions[None]).logits[0].split([len(part) for part in parts])
    for length, part, packed in zip(lengths, parts, logits, strict=True):
        if length > 0:
            torch.testing.assert_close(packed, model(part[None]).logits[0], atol=1e-4, rtol=0)


def test_padding_inside_one_document_does_not_split_it():
    model, ids, mask = tiny_model(), random_ids(1, 8), torch.tensor([[0, 1, 1, 0, 0, 1, 1, 1]])
    positions = (mask.cumsum(1) - 1).masked_fill(mask == 0, 0)
    torch.testing.assert_close(model(ids, mask, positions).logits[mask.bool()], model(ids[mask.bool()][None]).logits[0])
