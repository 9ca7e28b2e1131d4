"""nnterp, and nnsight under it, find the model's parts and read the values that its own forward gives."""

import pytest
from torch.testing import assert_close

from support import PRESETS, need_tools, random_ids, tiny_model, word_tokenizer

need_tools("nnterp")

from nnterp import StandardizedTransformer  # noqa: E402
from nnterp.rename_utils import RenameConfig  # noqa: E402

CASES = [(preset, {}, {}) for preset in PRESETS if preset != "femto"]
CASES += [
    ("femto", {}, {"rename": {"embedding_norm": "embed_norm"}}),
    ("modern", {"intermediate_size": 0}, {"rename_config": RenameConfig(ignore_mlp=True)}),
]


@pytest.mark.parametrize(("preset", "switches", "keywords"), CASES)
def test_a_folder_gives_its_own_values(preset, switches, keywords, tmp_path):
    model, ids = tiny_model(preset, **switches), random_ids(2, 7)
    model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    model.set_attn_implementation("eager")
    expected = model(ids, output_hidden_states=True, output_attentions=True)

    standard = StandardizedTransformer(str(tmp_path), enable_attention_probs=True, device_map="cpu", **keywords)
    with standard.trace(ids):
        stream = standard.layers_output[0].save()
        pattern = standard.attention_probabilities[1].save()
        lens = standard.project_on_vocab(standard.layers_output[1]).save()
    assert_close((stream, pattern, lens), (expected.hidden_states[1], expected.attentions[1], expected.logits))


def test_nnsight_scans_the_model_without_running_it():
    """nnterp does this on loading, and prints a long error if it fails."""
    standard = StandardizedTransformer(tiny_model(), tokenizer=word_tokenizer(), check_renaming=False)
    with standard.scan(random_ids(2, 7)):
        stream = standard.layers_output[0].save()
    assert stream.shape == (2, 7, 24)
