"""Decoders in the styles of tutorials on recent models and on interpretability, sharing no code with ours."""

import torch
from torch import nn
from torch.nn import functional

from importing.authors import Attention, Style, angles

V, T, C = Style.vocabulary, Style.length, Style.width


def attend(q, k, v, **options):
    """From (rows, length, heads, size) to (rows, length, features)."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, **options)
    return mixed.transpose(1, 2).flatten(2)


class Gain(nn.Module):
    def __init__(self, size, eps):
        super().__init__()
        self.gamma, self.eps = nn.Parameter(torch.ones(size)), eps

    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + self.eps).sqrt() * self.gamma


class BookBlock(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head
        sizes = {"W_query": (C, 4 * head), "W_key": (C, 2 * head), "W_value": (C, 2 * head), "out_proj": (4 * head, C)}
        self.att = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        self.att.update({"q_norm": Gain(head, 1e-6), "k_norm": Gain(head, 1e-6)})
        sizes = {"fc1": (C, 56), "fc2": (C, 56), "fc3": (56, C)}
        self.ff = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
        self.norm1, self.norm2 = Gain(C, 1e-6), Gain(C, 1e-6)

    def forward(self, x, cos, sin):
        att, ff, y = self.att, self.ff, self.norm1(x)
        q, k, v = (layer(y).unflatten(-1, (-1, self.head)) for layer in (att.W_query, att.W_key, att.W_value))
        q, k = (
            t * cos + torch.cat((-t[..., self.head // 2 :], t[..., : self.head // 2]), -1) * sin
            for t in (att.q_norm(q), att.k_norm(k))
        )
        x = x + att.out_proj(attend(q, k, v))
        y = self.norm2(x)
        return x + ff.fc3(functional.silu(ff.fc1(y)) * ff.fc2(y))


class BookQwen(nn.Module):
    """QK norm, shared key/value heads, heads wider than the model, SwiGLU, and a rotary cache that is not saved."""

    def __init__(self, head=16):
        super().__init__()
        self.tok_emb = nn.Embedding(V, C)
        self.trf_blocks = nn.ModuleList(BookBlock(head) for _ in range(2))
        self.final_norm, self.out_head = Gain(C, 1e-6), nn.Linear(C, V, bias=False)
        turns = angles(T, head, 1e6).repeat(1, 2)
        self.register_buffer("cos", turns.cos(), persistent=False)
        self.register_buffer("sin", turns.sin(), persistent=False)

    def forward(self, ids):
        x = self.tok_emb(ids)
        for block in self.trf_blocks:
            x = block(x, self.cos[: ids.shape[1], None], self.sin[: ids.shape[1], None])
        return self.out_head(self.final_norm(x))


class ComplexLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wk, self.wv, self.wq, self.wo = (nn.Linear(C, size, bias=False) for size in (8, 8, C, C))
        self.key_norm, self.query_norm = Gain(8, 1e-3), Gain(8, 1e-3)  # not the other norms' epsilon
        self.w1, self.w2, self.w3 = nn.Linear(C, 64, False), nn.Linear(64, C, False), nn.Linear(C, 64, False)
        self.attention_norm, self.ffn_norm = Gain(C, 1e-5), Gain(C, 1e-5)

    def forward(self, x, turns):
        y = self.attention_norm(x)
        q, k, v = (layer(y).unflatten(-1, (-1, 8)) for layer in (self.wq, self.wk, self.wv))
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * turns).flatten(3)
            for t in (self.query_norm(q), self.key_norm(k))
        )
        x = x + self.wo(attend(q, k, v))
        y = self.ffn_norm(x)
        return x + self.w2(functional.silu(self.w1(y)) * self.w3(y))


class ComplexMind(nn.Module):
    """QK norm before a rotation by complex numbers, which pairs neighbours. One key/value head, and a tied head."""

    def __init__(self):
        super().__init__()
        self.tok_embeddings, self.norm, self.output = nn.Embedding(V, C), Gain(C, 1e-5), nn.Linear(C, V, bias=False)
        self.layers = nn.ModuleList(ComplexLayer() for _ in range(2))
        self.output.weight = self.tok_embeddings.weight

    def forward(self, ids):
        x = self.tok_embeddings(ids)
        for layer in self.layers:
            x = layer(x, torch.exp(1j * angles(ids.shape[1], 8, 1e6))[:, None])
        return self.output(self.norm(x))


def unit(x):
    return functional.rms_norm(x, x.shape[-1:])


class Speedrun(nn.Module):
    """No norm has parameters. Queries and keys are rotated backwards, and then normed."""

    def __init__(self):
        super().__init__()
        sizes = dict.fromkeys(("c_q", "c_k", "c_v", "c_proj"), (C, C)), {"c_fc": (C, 4 * C), "c_proj": (4 * C, C)}

        def block():
            attn, mlp = (nn.ModuleDict({name: nn.Linear(*s, bias=False) for name, s in x.items()}) for x in sizes)
            return nn.ModuleDict({"attn": attn, "mlp": mlp})

        self.wte, self.h = nn.Embedding(V, C), nn.ModuleList(block() for _ in range(2))
        self.lm_head = nn.Linear(C, V, bias=False)

    def forward(self, ids):
        x, turns = unit(self.wte(ids)), angles(ids.shape[1], 12, 1e4)[:, None]
        for block in self.h:
            q, k, v = (block.attn[name](unit(x)).unflatten(-1, (2, 12)) for name in ("c_q", "c_k", "c_v"))
            q, k = (
                unit(torch.cat((a * turns.cos() + b * turns.sin(), b * turns.cos() - a * turns.sin()), -1))
                for a, b in (q.chunk(2, -1), k.chunk(2, -1))
            )
            x = x + block.attn.c_proj(attend(q, k, v))
            x = x + block.mlp.c_proj(block.mlp.c_fc(unit(x)).relu().square())
        return self.lm_head(unit(x))


class CosineAttention(nn.Module):
    """Queries and keys of unit length, with gains held as bare parameters."""

    def __init__(self):
        super().__init__()
        self.norm, self.to_qkv, self.to_out = Gain(C, 1e-5), nn.Linear(C, 3 * C, False), nn.Linear(C, C, False)
        self.q_gamma, self.k_gamma = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

    def forward(self, x):
        q, k, v = self.to_qkv(self.norm(x)).unflatten(-1, (3, -1, 8)).unbind(2)
        q, k = functional.normalize(q, dim=-1) * self.q_gamma, functional.normalize(k, dim=-1) * self.k_gamma
        return x + self.to_out(attend(q, k, v, scale=8))


class Circuit(nn.Module):
    """An attention-only layer with no norm, as in work on induction heads."""

    def __init__(self):
        super().__init__()
        self.W_Q, self.W_K, self.W_V = (nn.Parameter(torch.zeros(3, C, 5)) for _ in range(3))
        self.W_O = nn.Parameter(torch.zeros(3, 5, C))

    def forward(self, x):
        q, k, v = (torch.einsum("btc,hcd->bthd", x, weight) for weight in (self.W_Q, self.W_K, self.W_V))
        return x + attend(q, k, v) @ self.W_O.flatten(0, 1)


class TorchAttentionOnly(nn.Module):
    """Post-norm attentions and their norms in two lists, with no positions."""

    def __init__(self, depth=2):
        super().__init__()
        self.emb, self.fc = nn.Embedding(V, C), nn.Linear(C, V)
        self.attns = nn.ModuleList(nn.MultiheadAttention(C, 3, batch_first=True) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(C) for _ in range(depth))

    def forward(self, ids):
        x, mask = self.emb(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        for attention, norm in zip(self.attns, self.norms, strict=True):
            x = norm(x + attention(x, x, x, attn_mask=mask)[0])
        return self.fc(x)


class OneAttention(nn.Module):
    """The smallest transformer: no block, no norm, no projection and no MLP."""

    def __init__(self):
        super().__init__()
        self.token, self.position, self.unembed = nn.Embedding(V, C), nn.Embedding(T, C), nn.Linear(C, V)
        self.key, self.query, self.value = (nn.Linear(C, C, bias=False) for _ in range(3))

    def forward(self, ids):
        x = self.token(ids) + self.position.weight[: ids.shape[1]]
        return self.unembed(x + attend(*(layer(x)[:, :, None] for layer in (self.query, self.key, self.value))))


class FlatAttentionOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.fc = nn.Embedding(V, C), nn.Linear(C, V)
        self.steps = nn.ModuleList(part for _ in range(2) for part in (nn.LayerNorm(C), Attention(Style())))

    def forward(self, ids):
        x = self.emb(ids)
        for norm, attention in zip(self.steps[::2], self.steps[1::2], strict=True):
            x = x + attention(norm(x))
        return self.fc(x)


class Cap(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, logits):
        return self.limit * torch.tanh(logits / self.limit)


def stacked(layer):
    return nn.Sequential(nn.Embedding(V, C), layer(), layer(), nn.Linear(C, V))
