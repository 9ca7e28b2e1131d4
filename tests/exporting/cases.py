"""Switches, tokenizers and models that the exporters' tests share."""

from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hf_tinygpt import TinyGPTConfig
from hf_tinygpt.data.tokenizer import END_OF_TEXT, train_bpe, train_characters
from support import PRESETS, ROOT, TINY, prose, tiny_model

LLAMA = {"norm_type": "rms", "gated_mlp": True, "hidden_act": "silu", "num_key_value_heads": 2, "embedding_scale": 1.0}
TEXT = prose(3000) + "It's 2024, café \\n ▁x  \n\n床前明月光，疑是地上霜。Привет, мир!\n" * 5
AWKWARD = [
    "a  b ,\n\n\tc 's",
    " The KING'S 12345 don't I'LL x''s",
    "Zoë 2024 🙂 e\u0301 naïve ١٢٣ हिन्दी",
    "床前明月光，疑是地上霜。庄 Привет Ёж",
    "back\\slash \\x41 <0x41> ▁ ▁x\r\n\r\n \n  trailing  ",
    f"one{END_OF_TEXT} two\u00a0\u2003\x01\x7f",
]


def _made_possible(switches):
    if switches["position_embedding_type"] == "rotary":
        size = switches["head_dim"] // 2 * 2
        switches = switches | {
            "head_dim": size,
            "partial_rotary_factor": 2 / size if switches["partial_rotary_factor"] < 1 else 1.0,
        }
    return switches | {"norm_bias": switches["norm_bias"] and switches["norm_type"] == "layer"}


_FLAGS = ["attention_bias", "attention_out_bias", "mlp_bias", "norm_bias", "lm_head_bias", "tie_word_embeddings"]
_FOLDED = {name: st.booleans() for name in _FLAGS} | {
    "norm_type": st.sampled_from(["layer", "rms", "none"]),
    "position_embedding_type": st.sampled_from(["learned", "sinusoidal", "rotary", "none"]),
    "num_key_value_heads": st.sampled_from([1, 2, 4]),
    "hidden_size": st.sampled_from([24, 22]),
    "head_dim": st.sampled_from([6, 4, 10, 5]),
    "embedding_scale": st.sampled_from([1.0, 4.0, 24**0.5]),
    "attention_scale": st.sampled_from([None, 0.2]),
    "rms_norm_eps": st.sampled_from([1e-5, 1e-2]),
    "rope_theta": st.sampled_from([10000.0, 500.0]),
    "partial_rotary_factor": st.sampled_from([1.0, 0.5]),
    "intermediate_size": st.sampled_from([None, 40, 0]),
}
_GRAPH = {
    "hidden_act": st.sampled_from(["relu2", "relu", "gelu", "gelu_new", "silu", "prelu"]),
    "gated_mlp": st.booleans(),
    "qk_norm": st.booleans(),
    "norm_placement": st.sampled_from(["pre", "post"]),
    "embedding_norm": st.booleans(),
    "final_norm": st.booleans(),
    "final_norm_eps": st.sampled_from([None, 1e-3]),
}
any_switches = st.fixed_dictionaries(_FOLDED, optional=_GRAPH).map(_made_possible)


def switches_for(architecture):
    """Any value of each switch that it claims to hold, since few of `any_switches` would reach it."""
    allowed = {name: st.sampled_from(values) for name, values in architecture.allows.items()}
    if not architecture.rotates_part:
        allowed["partial_rotary_factor"] = st.just(1.0)
    drawn = st.fixed_dictionaries(_FOLDED | {"hidden_act": st.sampled_from(["relu", "silu"])} | allowed)
    return drawn.map(_made_possible).filter(lambda each: not architecture.obstacles(config_of(each)))


def config_of(switches):
    return TinyGPTConfig.from_preset("modern", **TINY | switches)


def bpe():
    return train_bpe([TEXT], 400)


def characters(text=TEXT):
    return train_characters([text])


def gpt2_style(**special_tokens):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


def bare_characters(text):
    """As an import makes: no bytes to fall back on, no special token, and a character that stands in for padding."""
    table = sorted(set(text))
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(table)}, [], unk_token="unknown"))
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_tokens([AddedToken(table[-1], special=False, normalized=False)])
    tokenizer.pad_token = table[-1]
    return tokenizer


def model_for(tokenizer, preset="modern", **overrides):
    """Wide enough to fill the blocks of Q8_0."""
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "eos_token_id": tokenizer.eos_token_id}
    return tiny_model(preset, **sizes | overrides)


def documented_cells(column):
    """Each preset's cell in that column of the manual's table."""
    lines = (ROOT / "docs" / "exporting.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| ")]
    index = next(row for row in rows if row[0] == "Preset").index(column)
    cells = {row[0]: row[index] for row in rows if row[0] in PRESETS}
    assert list(cells) == PRESETS
    return cells
