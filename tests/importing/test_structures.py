"""Other authors' ways of writing a decoder come back as the same model."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn
from torch.nn import functional

from hf_tinygpt import InputError
from hf_tinygpt.importing.api import import_model
from importing.authors import (
    Attention,
    Decoder,
    Layer,
    Style,
    assert_same,
    decoder,
    random_style,
    reference_of,
    shake,
    sinusoids,
)
from support import SHARED

V, T, C = Style.vocabulary, Style.length, Style.width


@pytest.mark.parametrize("seed", range(3, 13))
def test_any_switches_under_any_names_come_back_exact(seed):
    style = random_style(seed)
    model, sizes = shake(Decoder(style), seed), {"vocabulary": style.vocabulary, "length": style.length}
    result = import_model(dict(sorted(model.state_dict().items())), reference=reference_of(model, **sizes))
    assert result.status == "verified"
    assert result.model.config.tie_word_embeddings == style.tied
    assert_same(result, model, **sizes)


def future(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


def feed_forward():
    return nn.Sequential(nn.Linear(C, 4 * C), nn.ReLU(), nn.Linear(4 * C, C), nn.Dropout(0.1))


class Shell(nn.Module):
    """The embeddings and the head, around a `body` that subclasses define."""

    def __init__(self):
        super().__init__()
        self.to_vocab, self.where, self.what = nn.Linear(C, V), nn.Embedding(T, C), nn.Embedding(V, C)

    def forward(self, ids):
        return self.to_vocab(self.body(self.what(ids) + self.where.weight[: ids.shape[1]]))


class TorchEncoder(nn.Module):
    """Keeps the layer that it copied, and a table of sinusoids that is not saved."""

    def __init__(self, depth=2, **layer):
        super().__init__()
        self.embed, self.table = nn.Embedding(V, C), sinusoids(50, C)
        self.layer = nn.TransformerEncoderLayer(C, 3, 40, batch_first=True, **layer)
        self.stack = nn.TransformerEncoder(self.layer, depth, enable_nested_tensor=False)
        self.fc = nn.Linear(C, V)

    def forward(self, ids):
        x = self.embed(ids) * math.sqrt(C) + self.table[: ids.shape[1]]
        return self.fc(self.stack(x, future(ids.shape[1])))


class ParallelLists(Shell):
    def __init__(self):
        super().__init__()
        self.after, self.before = (nn.ModuleList(nn.LayerNorm(C) for _ in range(2)) for _ in range(2))
        self.dense = nn.ModuleList(feed_forward() for _ in range(2))
        self.mix = nn.ModuleList(nn.MultiheadAttention(C, 2, batch_first=True) for _ in range(2))

    def body(self, x):
        for before, mix, after, dense in zip(self.before, self.mix, self.after, self.dense, strict=True):
            y = before(x)
            x = x + mix(y, y, y, attn_mask=future(x.shape[1]))[0]
            x = x + dense(after(x))
        return x


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.norm, self.fn = nn.LayerNorm(C), inner

    def forward(self, x):
        return x + self.fn(self.norm(x))


class Bodied(Shell):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)


def halves():
    return Residual(Attention(Style(qkv="separate"))), Residual(feed_forward())


class NumberedAttributes(Shell):
    def __init__(self):
        super().__init__()
        self.block1, self.block2, self.ln3 = Layer(Style()), Layer(Style()), nn.LayerNorm(C)

    def body(self, x):
        return self.ln3(self.block2(self.block1(x)))


class NoBlock(Shell):
    def __init__(self):
        super().__init__()
        self.sa, self.ff = Attention(Style(qkv="per-head")), feed_forward()
        self.ln_f, self.ln2, self.ln1 = (nn.LayerNorm(C) for _ in range(3))

    def body(self, x):
        x = x + self.sa(self.ln1(x))
        return self.ln_f(x + self.ff(self.ln2(x)))


class OneGainNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.alpha * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6) + self.bias


class Annotated(nn.Module):
    """Four projections in a list, and epsilon outside the root."""

    def __init__(self):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(C, C) for _ in range(4))
        self.w_1, self.w_2 = nn.Linear(C, 50), nn.Linear(50, C)
        self.sublayer = nn.ModuleList(OneGainNorm() for _ in range(2))

    def forward(self, x):
        y = self.sublayer[0](x)
        q, k, v = (layer(y).unflatten(-1, (2, -1)).transpose(1, 2) for layer in self.linears[:3])
        x = x + self.linears[3](
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.w_2(self.w_1(self.sublayer[1](x)).relu())


class Einsum(nn.Module):
    """Bare parameters, with the heads as a dimension."""

    def __init__(self):
        super().__init__()
        shapes = {"W_O": (3, 8, C), "b_O": (C,), "W_in": (C, 50), "b_in": (50,), "W_out": (50, C), "b_out": (C,)}
        for letter in "QKV":
            shapes |= {f"W_{letter}": (3, C, 8), f"b_{letter}": (3, 8)}
        self.p = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
        self.ln1, self.ln2 = nn.LayerNorm(C), nn.LayerNorm(C)
        self.register_buffer("IGNORE", torch.tensor(-math.inf))

    def forward(self, x):
        p, y = self.p, self.ln1(x)
        q, k, v = (torch.einsum("btc,hcd->bhtd", y, p[f"W_{n}"]) + p[f"b_{n}"][:, None] for n in "QKV")
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + torch.einsum("bhtd,hdc->btc", mixed, p["W_O"]) + p["b_O"]
        return x + functional.gelu(self.ln2(x) @ p["W_in"] + p["b_in"]) @ p["W_out"] + p["b_out"]


STRUCTURES = {
    "einsum": lambda: Bodied(Einsum(), Einsum()),
    "torch encoder": TorchEncoder,
    "one torch layer": lambda: TorchEncoder(1, norm_first=True, activation="gelu", bias=False),
    "parallel lists": ParallelLists,
    "flat list": lambda: Bodied(*halves(), *halves(), nn.LayerNorm(C)),
    "nested lists": lambda: Bodied(*(nn.Sequential(*halves()) for _ in range(2))),
    "all in one list": lambda: nn.Sequential(
        nn.Embedding(V, C),
        *(Layer(Style(positions="rotary-pairs")) for _ in range(2)),
        nn.LayerNorm(C),
        nn.Linear(C, V),
    ),
    "numbered attributes": NumberedAttributes,
    "no block": NoBlock,
    "annotated": lambda: Bodied(Annotated(), Annotated()),
    "one block used twice": lambda: Bodied(*[Layer(Style())] * 2),
    "twelve layers": lambda: decoder(depth=12, qkv="per-head", order="kqv", masks=True),
    "odd numbers": lambda: decoder(scale=0.12, positions="rotary-halves", base=1e3, eps=3e-4, norm="rms"),
    "odd theta": lambda: decoder(positions="rotary-pairs", base=2500.0, shared_by=2, gate="fused-second", act="silu"),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_structure_is_verified_from_a_file_that_lost_its_order(name, tmp_path):
    model = shake(STRUCTURES[name]())
    torch.save(dict(sorted(model.state_dict().items())), tmp_path / "model.pt")
    result = import_model(tmp_path / "model.pt", reference=reference_of(model))
    assert result.status == "verified"
    assert_same(result, model)


@pytest.mark.parametrize("name", ["torch encoder", "parallel lists", "no block"])
def test_a_structure_is_verified_live(name):
    model = shake(STRUCTURES[name]())
    assert_same(import_model(model), model)


def test_sinusoids_with_a_blank_first_row_are_no_rotary_cache():
    model = decoder(positions="saved")
    model.waves[0] = 0
    assert_same(import_model(model), model)


def test_a_tied_head_that_safetensors_stored_once(tmp_path):
    model = decoder(tied=True)
    save_model(model, tmp_path / "model.safetensors")
    assert "tok.weight" not in load_file(tmp_path / "model.safetensors")
    result = import_model(tmp_path / "model.safetensors", reference=reference_of(model))
    assert result.model.lm_head.weight is result.model.get_input_embeddings().weight
    assert result.model.num_parameters() == sum(parameter.numel() for parameter in model.parameters())


def test_parameters_that_the_source_lacks_are_frozen_and_reported():
    model = decoder(norm="free", projection=False, biases=("up",), positions="saved")
    result = import_model(model)
    assert result.model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())
    assert "no counterpart" in result.summary()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers.1.ffn.c.weight": None}, r"Block 1 .* missing .*layers\.0\.ffn\.c\.weight"),
        ({"layers.0.norm2.bias": None}, r"Block 0 .* missing .*layers\.1\.norm2\.bias"),
        ({"final_norm.weight": None}, r"final_norm\.bias"),
        ({"tok.weight": torch.full((V, C), math.nan)}, r"tok\.weight holds NaN"),
        ({"segments.weight": torch.ones(2, C)}, r"segments\.weight \[2, 24\]"),
        ({"temperature": torch.tensor(0.7)}, "temperature"),
        ({f"layers.{n}.attn.q_norm.weight": torch.ones(6) for n in (0, 1)}, r"q_norm\.weight \[6\]"),
        ({f"layers.{n}.attn.future": torch.ones(T, T).tril().triu(-3) for n in (0, 1)}, r"attn\.future"),
    ],
)
def test_a_missing_or_foreign_tensor_is_named(change, message, tmp_path):
    model = decoder()
    weights = {name: tensor for name, tensor in (model.state_dict() | change).items() if tensor is not None}
    with pytest.raises(InputError, match=message):
        import_model(weights, reference=reference_of(model), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_block_is_named():
    weights = {name: tensor for name, tensor in decoder(depth=4).state_dict().items() if "layers.2." not in name}
    with pytest.raises(InputError, match=r"layers\.2 is missing"):
        import_model(weights)


@pytest.mark.parametrize(
    "name", sorted(folder.name for folder in (SHARED / "checkpoints").glob("tutorials/*")) or ["none"]
)
def test_public_tutorials(checkpoints, name):
    folder = checkpoints / "tutorials" / name
    if name.startswith("unsupported"):
        with pytest.raises(InputError, match=r"has cross-attention .*multihead_attn"):
            import_model(folder, reference=folder / "reference.safetensors")
    else:
        assert import_model(folder, reference=folder / "reference.safetensors").max_error < 2e-5
