"""Decoders as tutorial authors write them, sharing no code with ours."""

import dataclasses
import math
import random
import string

import torch
from torch import nn
from torch.nn import functional

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": functional.silu,
    "relu2": lambda x: functional.relu(x) ** 2,
}


@dataclasses.dataclass(frozen=True)
class Style:
    vocabulary: int = 41
    length: int = 12
    width: int = 24
    depth: int = 2
    query_heads: int = 4
    shared_by: int = 1  # query heads for each key/value head
    head_size: int = 6
    hidden: int = 40  # 0 for no MLP
    qkv: str = "fused"  # or separate, per-head, per-head-fused, interleaved, q+kv
    order: str = "qkv"
    cyclic: bool = False
    scale: str | float = "head"
    projection: bool = True
    conv1d: bool = False
    act: str = "gelu"
    gate: str | None = None  # first, second, fused-first or fused-second
    norm: str = "layer"  # or plain (no bias), gamma, unbiased, rms, free, free-rms, none
    qk_norm: str | None = None  # or separate, shared, rms, free, full-width
    eps: float = 1e-5
    post: bool = False
    first_norm: bool = False
    last_norm: bool = True
    positions: str = "learned"  # or parameter, saved, sinusoid, halves, rotary-halves, rotary-pairs, none
    base: float = 1e4
    turned: int | None = None  # of each head's features; all by default
    scaled: bool = False
    tied: bool = False
    biases: tuple[str, ...] = ("qkv", "projection", "up", "down", "head")
    masks: bool = False
    causal: bool = True
    disguise: int | None = None  # seeds meaningless names, defined in any order


def random_style(seed):
    draw = random.Random(seed)
    pick = lambda *options: draw.choice(options)  # noqa: E731
    qkv = pick("fused", "separate", "per-head", "per-head-fused", "interleaved", "q+kv")
    heads, width = pick(1, 2, 3, 4, 6), pick(24, 36)
    head_size = pick(4, *[width // heads] * 3)
    head_size += head_size % 2
    return Style(
        vocabulary=pick(41, 41, width),
        length=pick(12, 12, width),
        width=width,
        depth=pick(1, 2, 3),
        query_heads=heads,
        shared_by=1 if qkv.startswith("per-head") or heads % 2 else pick(1, 1, 2),
        head_size=head_size,
        hidden=pick(40, 4 * width, 2 * width, width),
        qkv=qkv,
        order=pick("qkv", "qvk") if qkv == "q+kv" else pick("qkv", "qkv", "kqv", "vkq"),
        cyclic=pick(False, False, True),
        scale=pick("head", "head", "width", 1.0),
        projection=heads * head_size != width or pick(True, True, False),
        conv1d=not qkv.startswith("per-head") and pick(False, False, False, True),
        act=pick(*ACTIVATIONS),
        gate=pick(None, None, None, None, "first", "second", "fused-first", "fused-second"),
        norm=pick("layer", "layer", "plain", "gamma", "unbiased", "rms", "free"),
        eps=pick(1e-5, 1e-5, 1e-6),
        post=pick(False, True),
        first_norm=pick(False, False, True),
        last_norm=pick(True, True, False),
        positions=pick("learned", "parameter", "saved", "sinusoid", "halves", "rotary-halves", "rotary-pairs", "none"),
        base=pick(1e4, 1e4, 1e3),
        scaled=pick(False, False, True),
        tied=pick(False, True),
        biases=tuple(name for name in Style.biases if pick(False, True)),
        masks=pick(False, True),
        disguise=pick(None, seed),
    )


class Named(nn.Module):
    """Holds parts by role, under names that a disguise makes meaningless."""

    def hold(self, style, **parts):
        roles = [role for role, part in parts.items() if part is not None]
        self.names = {role: role for role in roles}
        if style.disguise is not None:
            draw = random.Random(f"{style.disguise} {type(self).__name__}")
            draw.shuffle(roles)
            self.names = {role: "".join(draw.choices(string.ascii_lowercase, k=7)) for role in roles}
        for role in roles:
            setattr(self, self.names[role], parts[role])

    def part(self, role):
        return getattr(self, self.names[role]) if role in self.names else lambda x: x


class Conv1D(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.b = nn.Parameter(torch.zeros(outputs)) if bias else 0

    def forward(self, x):
        return x @ self.w + self.b


def linear(style, inputs, outputs, role):
    return (Conv1D if style.conv1d else nn.Linear)(inputs, outputs, role in style.biases)


class OwnNorm(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.kind, self.eps = style.norm, style.eps
        self.beta = 0 if style.norm == "rms" else nn.Parameter(torch.zeros(style.width))
        self.gamma = nn.Parameter(torch.ones(style.width))

    def forward(self, x):
        if self.kind == "rms":
            return self.gamma * x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()
        variance = x.var(-1, keepdim=True, unbiased=self.kind == "unbiased")
        return self.gamma * (x - x.mean(-1, keepdim=True)) / (variance + self.eps).sqrt() + self.beta


def norm(style):
    if style.norm == "none":
        return nn.Identity()
    if style.norm == "free-rms":
        return nn.RMSNorm(style.width, style.eps, elementwise_affine=False)
    if style.norm in ("gamma", "unbiased", "rms"):
        return OwnNorm(style)
    return nn.LayerNorm(style.width, style.eps, elementwise_affine=style.norm != "free", bias=style.norm == "layer")


def angles(length, size, base):
    return torch.arange(length)[:, None] * torch.exp(torch.arange(0, size, 2) * (-math.log(base) / size))


def sinusoids(length, width, base=1e4):
    table = torch.zeros(length, width)
    table[:, 0::2], table[:, 1::2] = angles(length, width, base).sin(), angles(length, width, base).cos()
    return table


class Projections(Named):
    def __init__(self, style, sizes, groups):
        super().__init__()
        self.sizes, self.groups = sizes, groups
        names = {"q": "query", "k": "key", "v": "value"}
        self.roles = [names.get(group, group) for group in groups]
        layers = [linear(style, style.width, sum(sizes[letter] for letter in group), "qkv") for group in groups]
        self.hold(style, **dict(zip(self.roles, layers, strict=True)))

    def forward(self, x, chunks=1):
        found = {}
        for role, group in zip(self.roles, self.groups, strict=True):
            output = self.part(role)(x).unflatten(-1, (chunks, -1))
            pieces = output.split([self.sizes[letter] // chunks for letter in group], dim=-1)
            found |= {letter: piece.flatten(-2) for letter, piece in zip(group, pieces, strict=True)}
        return [found[letter] for letter in "qkv"]


class Attention(Named):
    def __init__(self, style):
        super().__init__()
        self.style = style
        queries = style.query_heads * style.head_size
        order = style.order
        groups = {"separate": list(order), "per-head": list(order), "q+kv": ["q", order[1:]]}.get(style.qkv, [order])
        if style.qkv.startswith("per-head"):
            sizes = dict.fromkeys("qkv", style.head_size)
            inputs = nn.ModuleList(Projections(style, sizes, groups) for _ in range(style.query_heads))
        else:
            inputs = Projections(style, {"q": queries} | dict.fromkeys("kv", queries // style.shared_by), groups)
        out = linear(style, queries, style.width, "projection") if style.projection else None
        kind = (
            "free-rms"
            if style.qk_norm == "free"
            else "rms"
            if style.norm == "none" or style.qk_norm == "rms"
            else style.norm
        )
        size = queries if style.qk_norm == "full-width" else style.head_size
        q_norm, k_norm = (norm(dataclasses.replace(style, width=size, norm=kind)) for _ in range(2))
        qk_norms = {None: {}, "shared": {"qk_norm": q_norm}}.get(style.qk_norm, {"q_norm": q_norm, "k_norm": k_norm})
        self.hold(style, inputs=inputs, out=out, **qk_norms)
        self.register_buffer(
            "future", style.causal * torch.ones(style.length, style.length).triu(1), persistent=style.masks
        )
        if style.positions.startswith("rotary"):
            turns = angles(style.length, style.turned or style.head_size, style.base)
            self.register_buffer("cos", turns.cos(), persistent=style.masks)
            self.register_buffer("sin", turns.sin(), persistent=style.masks)

    def turn(self, x):
        if x.shape[-1] > (size := self.style.turned or x.shape[-1]):
            return torch.cat((self.turn(x[..., :size]), x[..., size:]), dim=-1)
        cos, sin = self.cos[: x.shape[2]], self.sin[: x.shape[2]]
        if self.style.positions == "rotary-pairs":
            a, b = x[..., 0::2], x[..., 1::2]
            return torch.stack((a * cos - b * sin, a * sin + b * cos), dim=-1).flatten(-2)
        a, b = x.chunk(2, dim=-1)
        return torch.cat((a * cos - b * sin, a * sin + b * cos), dim=-1)

    def forward(self, x):
        style, inputs, length = self.style, self.part("inputs"), x.shape[1]
        if isinstance(inputs, nn.ModuleList):
            projected = [torch.cat(kind, dim=-1) for kind in zip(*(head(x) for head in inputs), strict=True)]
        else:
            projected = inputs(x, style.query_heads // style.shared_by if style.qkv == "interleaved" else 1)
        q, k, v = projected
        groups = (1, -1) if style.qk_norm == "full-width" else (-1, style.head_size)
        q, k = (
            self.part("qk_norm")(self.part(role)(t.unflatten(-1, groups))).flatten(-2)
            for role, t in (("q_norm", q), ("k_norm", k))
        )
        q, k, v = (t.unflatten(-1, (-1, style.head_size)).transpose(1, 2) for t in (q, k, v))
        if style.positions.startswith("rotary"):
            q, k = self.turn(q), self.turn(k)
        k, v = (
            t.repeat(1, style.shared_by, 1, 1) if style.cyclic else t.repeat_interleave(style.shared_by, 1)
            for t in (k, v)
        )
        scale = {"head": style.head_size**-0.5, "width": style.width**-0.5}.get(style.scale, style.scale)
        scores = (q @ k.transpose(2, 3) * scale).masked_fill(self.future[:length, :length].bool(), -math.inf)
        return self.part("out")((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class FeedForward(Named):
    def __init__(self, style):
        super().__init__()
        self.style, gate = style, style.gate or ""
        self.hold(
            style,
            a=linear(style, style.width, style.hidden * (2 if "fused" in gate else 1), "up"),
            b=linear(style, style.width, style.hidden, "up") if gate in ("first", "second") else None,
            c=linear(style, style.hidden, style.width, "down"),
        )

    def forward(self, x):
        act, gate = ACTIVATIONS[self.style.act], self.style.gate
        if gate is None:
            return self.part("c")(act(self.part("a")(x)))
        a, b = self.part("a")(x).chunk(2, dim=-1) if "fused" in gate else (self.part("a")(x), self.part("b")(x))
        return self.part("c")(act(a) * b if gate.endswith("first") else a * act(b))


class Layer(Named):
    def __init__(self, style):
        super().__init__()
        self.post = style.post
        first = {"norm1": norm(style), "attn": Attention(style)}
        self.hold(style, **first | ({"norm2": norm(style), "ffn": FeedForward(style)} if style.hidden else {}))

    def forward(self, x):
        for roles in [("attn", "norm1"), ("ffn", "norm2")][: len(self.names) // 2]:
            sublayer, normalise = map(self.part, roles)
            x = normalise(x + sublayer(x)) if self.post else x + sublayer(normalise(x))
        return x


class Decoder(Named):
    def __init__(self, style):
        super().__init__()
        self.style, shape = style, (style.length, style.width)
        tables = {"learned": lambda: nn.Embedding(*shape), "parameter": lambda: nn.Parameter(torch.zeros(1, *shape))}
        self.hold(
            style,
            tok=nn.Embedding(style.vocabulary, style.width),
            pos=tables.get(style.positions, lambda: None)(),
            emb_norm=norm(style) if style.first_norm else None,
            layers=nn.Sequential(*(Layer(style) for _ in range(style.depth))),
            final_norm=norm(style) if style.last_norm else None,
            head=nn.Linear(style.width, style.vocabulary, "head" in style.biases),
        )
        if style.tied:
            self.part("head").weight = self.part("tok").weight
        if style.positions == "saved":
            self.register_buffer("waves", sinusoids(*shape, style.base)[:, None])

    def position_table(self):
        style = self.style
        turns = angles(style.length, style.width, style.base)
        return {
            "learned": lambda: self.part("pos").weight,
            "parameter": lambda: self.part("pos")[0],
            "saved": lambda: self.waves[:, 0],
            "sinusoid": lambda: sinusoids(style.length, style.width, style.base),
            "halves": lambda: torch.cat((turns.sin(), turns.cos()), dim=1),
        }.get(style.positions, lambda: torch.zeros(style.length, 1))()

    def forward(self, ids):
        x = self.part("tok")(ids) * (self.style.width**0.5 if self.style.scaled else 1)
        x = self.part("emb_norm")(x + self.position_table()[: ids.shape[1]])
        return self.part("head")(self.part("final_norm")(self.part("layers")(x)))


def shake(module, seed=0):
    """Weights under which every switch matters, and logits stay near 1."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(name.endswith(("weight", "gamma", "alpha")) + 0.2 * noise)
            else:
                parameter.copy_(noise / math.sqrt(max(parameter.shape)))
    return module.eval()


def decoder(**style):
    return shake(Decoder(Style(**style)))


def reference_of(model, vocabulary=Style.vocabulary, length=Style.length, rows=4, seed=5):
    ids = torch.randint(vocabulary, (rows, length), generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        return ids, model(ids)


def assert_same(result, model, **sizes):
    """On ids that the import never saw."""
    ids, logits = reference_of(model, **sizes, seed=99)
    torch.testing.assert_close(result.model(ids).logits, logits, atol=2e-5 * max(1, float(logits.abs().max())), rtol=0)
