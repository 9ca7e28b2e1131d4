"""List the roles that each part's shape allows, ranked by its name and its place in the checkpoint.

A name that suggests another role costs 1. The saved order only breaks ties, since modules can be defined in any.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..options import QKV_ORDERS
from .blocks import Block, comes_before
from .parts import QUERY_OR_KEY, Part, listed, parent, unsupported, words

MAX_OPTIONS = 400  # six square matrices have 360 wirings
MAX_MATRICES = 7
OUT_OF_ORDER = 0.01
PARAMETER_FREE = "(no parameters)"

_WORDS = {
    "attention": "att attn attention sa mha msa heads",
    "mlp": "mlp ff ffn ffwd feed feedforward forward fc linear1 linear2",
    "q": "q query queries wq",
    "k": "k key keys wk",
    "v": "v value values wv",
    "fused": "qkv kqv kv qk in",
    "out": "o out output wo projection unify unifyheads",
    "up": "up gate 1",
    "down": "down 2",
    "gate": "gate 1",
    "first norm": "att attn attention sa mha 1 input",
    "second norm": "mlp ff ffn ffwd feed 2 post",
    "embedding": "emb embed embedding embeddings wte wemb tok token tokens word input",
    "positions": "pos position positions positional wpe wpos pe",
    "head": "head lm out output logits unembed decoder linear fc proj projection classifier",
}
NAMES, SHAPES = "tensor names", "tensor shapes"


@dataclass(frozen=True)
class Switch:
    """The values that a switch could have, likeliest first."""

    options: list[Any]
    reason: str | None = None  # why the first is preferred; None if it is only the commonest

    def preferring(self, value: Any, reason: str | None) -> "Switch":
        return Switch([value, *(option for option in self.options if option != value)], reason)


@dataclass(frozen=True)
class Wiring:
    """The slots of a block's matrices."""

    qkv: tuple[str, ...]
    qkv_rows: tuple[int, ...]  # the outputs of each of those matrices
    out: str | None
    up: tuple[str, ...]  # with the gate, if there is one
    down: str | None  # None if the block has no MLP
    transposed: bool  # stored as (inputs, outputs), like GPT-2's Conv1D
    query_size: int
    key_size: int
    mlp_size: int
    gated: bool
    head_size: int | None = None  # if a QK norm shows it

    def size_of(self, letter: str) -> int:
        """The number of features in the queries ("q"), keys ("k") or values ("v")."""
        return self.query_size if letter == "q" else self.key_size

    def letters(self, order: str) -> list[str]:
        """Which of q, k and v each matrix holds, if they are stored in this order. Empty if the sizes forbid it."""
        ends = list(itertools.accumulate(map(self.size_of, order)))
        cuts = [ends.index(end) + 1 for end in itertools.accumulate(self.qkv_rows) if end in ends]
        return [order[start:end] for start, end in itertools.pairwise([0, *cuts]) if len(cuts) == len(self.qkv)]

    @property
    def attention_slots(self) -> list[str]:
        return [*self.qkv, self.out] if self.out else list(self.qkv)

    @property
    def mlp_slots(self) -> list[str]:
        return [*self.up, self.down] if self.down else []

    def __str__(self) -> str:
        attention, mlp = (", ".join(map(_short, slots)) for slots in (self.attention_slots, self.mlp_slots))
        return f"attention {attention}; {f'MLP {mlp}' if mlp else 'no MLP'}{' (transposed)' * self.transposed}"


@dataclass(frozen=True)
class Norms:
    """Slots of the block, names of parts outside it, or PARAMETER_FREE."""

    attention: str
    mlp: str | None
    embedding: str | None
    final: str | None

    def __str__(self) -> str:
        return ", ".join(f"{role} {_short(name)}" for role, name in vars(self).items() if name)


@dataclass(frozen=True, eq=False)
class Tables:
    embedding: Part
    positions: Part | None
    head: Part | None  # None if tied
    head_bias: torch.Tensor | None

    def hold(self, length: int) -> bool:
        return self.positions is None or length <= len(self.positions.weight)

    def __str__(self) -> str:
        parts = {"embedding": self.embedding, "positions": self.positions}
        head = f"head {_short(self.head.name)}" if self.head else "tied head"
        return ", ".join([*(f"{role} {_short(part.name)}" for role, part in parts.items() if part), head])


def _short(name: str) -> str:
    return name.removesuffix(".weight").lstrip("._")


def suggests(name: str, *roles: str) -> bool:
    return any(words(name) & set(_WORDS[role].split()) for role in roles)


def _leaf(name: str) -> str:
    return _short(name).rpartition(".")[2]


def _disorder(names: Sequence[object], saved_order: Sequence[object]) -> float:
    """A small cost for each pair of names that was saved in the other order."""
    places = [saved_order.index(name) for name in names if name in saved_order]
    return OUT_OF_ORDER * sum(before > after for before, after in itertools.combinations(places, 2))


def _ranked(costs: dict[Any, float]) -> Switch:
    options = sorted(costs, key=costs.__getitem__)[:MAX_OPTIONS]
    return Switch(
        options, SHAPES if len(options) == 1 else NAMES if costs[options[1]] - costs[options[0]] > 0.5 else None
    )


def find_qk_norms(block: Block, width: int) -> list[str]:
    """The slots of the norms on queries and keys: those of another size than the stream's, or named for them."""
    vectors = {slot: part for slot, part in block.items() if not part.is_matrix}
    slots = [slot for slot, part in vectors.items() if len(part.weight) != width or words(slot) & QUERY_OR_KEY]
    norms = [block[slot] for slot in slots]
    if len(norms) > 2 or len({len(norm.weight) for norm in norms}) > 1:
        if not all(words(slot) & QUERY_OR_KEY for slot in slots):
            raise unsupported(f"These are neither biases nor norms over the model's width of {width}: {listed(norms)}.")
        kind = "a QK norm with separate gains for each head" if len(norms) > 2 else "a full-width QK norm"
        raise unsupported(f"This model has {kind}, where ours has one that each head shares: {listed(norms)}.")
    if len(slots) == 1 and not _is_named_for_both(slots[0]):  # a lone vector could be anything, such as ALiBi's slopes
        raise unsupported(f"{norms[0]} is not a norm over the model's width of {width}, or on both queries and keys.")
    return sorted(slots, key=lambda slot: suggests(slot, "k") - suggests(slot, "q"))


def _is_named_for_both(slot: str) -> bool:
    is_norm = bool(words(slot) & {"qk", "qknorm", "norm", "ln"})
    return is_norm and suggests(slot, "q") == suggests(slot, "k") and not suggests(slot, "mlp")


def rank_wirings(block: Block, width: int, qk_norms: list[Part]) -> Switch:
    """The ways to read a block's matrices as one attention and at most one MLP."""
    slots = [slot for slot, part in block.items() if part.is_matrix]
    wirings = (wiring for transposed in (False, True) for wiring in _wirings(block, slots, width, transposed))
    costs = {wiring: _wiring_cost(wiring, slots) for wiring in wirings} if len(slots) <= MAX_MATRICES else {}
    if not costs:
        matrices = listed(block[slot] for slot in slots)
        raise unsupported(f"These matrices do not make one attention and one MLP of width {width}: {matrices}.")
    if len(block) - len(slots) > 1 and any(wiring.down for wiring in costs):  # the second norm is the MLP's
        costs = {wiring: cost for wiring, cost in costs.items() if wiring.down}
    if qk_norms:
        size = len(qk_norms[0].weight)
        costs = {replace(wiring, head_size=size): cost for wiring, cost in costs.items() if wiring.key_size % size == 0}
        if not costs:
            raise unsupported(f"{qk_norms[0]} is not a norm over the model's width of {width}, or over one head.")
    has_mlp = min(costs, key=costs.__getitem__).down is not None  # not left to the search: the norms' roles need it
    return _ranked({wiring: cost for wiring, cost in costs.items() if (wiring.down is not None) == has_mlp})


def _wirings(block: Block, slots: list[str], width: int, transposed: bool) -> Iterator[Wiring]:
    shapes = {slot: tuple(block[slot].weight.shape)[:: -1 if transposed else 1] for slot in slots}  # (outputs, inputs)
    if any((bias := block[slot].bias) is not None and len(bias) != shapes[slot][0] for slot in slots):
        return
    writers = [slot for slot in slots if shapes[slot][0] == width]
    for down, out in itertools.product([*writers, None], repeat=2):
        readers = [slot for slot in slots if slot not in (down, out)]
        if (down and down == out) or any(shapes[slot][1] != width for slot in readers):
            continue
        mlp_size, query_size = shapes[down][1] if down else 0, shapes[out][1] if out else width
        for up in [*itertools.combinations(readers, 1), *itertools.combinations(readers, 2)] if down else [()]:
            qkv = tuple(slot for slot in readers if slot not in up)
            up_rows, rows = [shapes[slot][0] for slot in up], tuple(shapes[slot][0] for slot in qkv)
            key_size, odd = divmod(sum(rows) - query_size, 2)
            if up_rows not in ([], [mlp_size], [2 * mlp_size], [mlp_size] * 2) or odd or key_size <= 0:
                continue
            gated = sum(up_rows) > mlp_size
            wiring = Wiring(qkv, rows, out, up, down, transposed, query_size, key_size, mlp_size, gated)
            if query_size % key_size == 0 and any(map(wiring.letters, QKV_ORDERS)):
                yield wiring


def _wiring_cost(wiring: Wiring, slots: list[str]) -> float:
    attention, mlp = wiring.attention_slots, wiring.mlp_slots
    cost = _disorder(attention + mlp, slots) + 0.6 * wiring.transposed + 0.2 * (wiring.query_size != wiring.key_size)
    cost += sum(suggests(slot, "mlp") and not suggests(slot, "attention") for slot in attention)
    cost += sum(suggests(slot, "attention") or suggests(_leaf(slot), "q", "k") for slot in mlp)
    cost += sum(suggests(_leaf(slot), "out") for slot in wiring.qkv)
    cost += suggests(_leaf(wiring.out or ""), "q", "k", "v", "fused") + suggests(_leaf(wiring.down or ""), "up")
    # Attention and the MLP are usually modules of their own.
    modules = [{parent(_short(slot)) for slot in group} - {""} for group in (attention, mlp)]
    return cost + len(modules[0] & modules[1])


def named_order(wiring: Wiring) -> str | None:
    """The order of queries, keys and values, where each has a matrix that is named for it."""
    letters = ["".join(letter for letter in "qkv" if suggests(_leaf(slot), letter)) for slot in wiring.qkv]
    return "".join(letters) if sorted(letters) == ["k", "q", "v"] else None


def rank_norms(block: Block, outside: list[Part], has_mlp: bool) -> Switch:
    """The ways to give each norm a place: at the attention, at the MLP, after the embedding, or last."""
    inner = [slot for slot, part in block.items() if not part.is_matrix]
    outer = {part.name: part for part in outside}
    count = 1 + has_mlp
    if len(inner) > count:
        cause = "sandwich norms, on both sides of a sub-layer, or a full-width QK norm" if has_mlp else "a missing MLP"
        norms = listed(block[slot] for slot in inner)
        raise unsupported(f"A block has {len(inner)} norms, which suggests {cause}: {norms}.")
    # One norm may serve twice; a lone block's norms are among the outer ones.
    groups = list(itertools.permutations((inner * count)[:count] or [PARAMETER_FREE] * count))
    if not inner and len(outer) <= count + 2:
        groups += itertools.permutations(outer, count)

    costs = {}
    for attention, *others in groups:
        mlp = others[0] if others else None
        rest = [name for name in outer if name not in (attention, mlp)]
        fillers = [None, PARAMETER_FREE] if attention == PARAMETER_FREE else [None]
        for embedding, final in itertools.product([*rest, *fillers], repeat=2):
            if sorted(name for name in (embedding, final) if name in outer) != sorted(rest):
                continue
            early = [name for name in rest if suggests(name, "embedding") or comes_before(outer[name], block)]
            costs[Norms(attention, mlp, embedding, final)] = (
                _disorder([embedding, attention, mlp, final], inner or list(outer))
                + _misnamed_norms(attention, mlp)
                + (embedding in rest and embedding not in early)
                + (final in early)
                + 0.1 * (embedding == PARAMETER_FREE or final is None)
                + (attention == PARAMETER_FREE and len(outer) >= count)
            )
    if not costs:
        raise unsupported(f"There are more norms outside the blocks than a first and a final one: {listed(outside)}.")
    return _ranked(costs)


def _misnamed_norms(attention: str, mlp: str | None) -> int:
    is_mlp_misnamed = mlp is not None and suggests(mlp, "first norm") and not suggests(mlp, "second norm")
    return suggests(attention, "second norm") + is_mlp_misnamed


def rank_tables(matrices: list[Part], biases: list[Part], sinusoids: Part | None, width: int) -> Switch:
    """The embedding, the position table and the head. `biases` are vectors that can only be a head's."""
    if not matrices:
        raise unsupported("The token embedding is missing: there is no matrix outside the blocks.")
    upright = [
        part if part.weight.shape[1] == width else Part(part.name, part.weight.T, part.bias) for part in matrices
    ]
    fits = len(upright) <= 3 and all(part.weight.shape[1] == width for part in upright)
    costs, tied_pairs = {}, []
    for embedding, positions, head in dict.fromkeys(itertools.permutations([*upright, None, None], 3)) if fits else ():
        if embedding is None or {embedding, positions, head} - {None} != set(upright):
            continue
        if tables := _tables(embedding, positions, head, biases, sinusoids):
            costs[tables] = _disorder([embedding, positions, head], upright) + _misnamed_tables(
                embedding, positions, head
            )
            if head is not None and tables.head is None:
                tied_pairs.append(tables)
    if not costs:
        raise unsupported(
            "Outside the blocks there can be an embedding, a position table and a head, "
            f"but these do not fit those roles: {listed(matrices + biases)}."
        )
    if tied_pairs:  # two equal matrices can be nothing else
        return Switch([min(tied_pairs, key=costs.__getitem__)], SHAPES)
    return _ranked(costs)


def _tables(
    embedding: Part, positions: Part | None, head: Part | None, biases: list[Part], sinusoids: Part | None
) -> Tables | None:
    """The parts in these roles, or None if their sizes or biases do not allow that."""
    output = head or embedding  # a safetensors file may keep a tied weight under the head's name alone
    head_biases = [part.weight for part in biases] + ([] if output.bias is None else [output.bias])
    rows = {len(tensor) for tensor in (embedding.weight, output.weight, *head_biases)}
    stray_bias = any(part and part is not output and part.bias is not None for part in (embedding, positions))
    if len(rows) > 1 or len(head_biases) > 1 or stray_bias or (positions and sinusoids):
        return None
    is_tied = torch.equal(embedding.weight, output.weight)
    return Tables(embedding, positions or sinusoids, None if is_tied else head, next(iter(head_biases), None))


def _misnamed_tables(embedding: Part, positions: Part | None, head: Part | None) -> int:
    cost = suggests(embedding.name, "positions") + (positions is not None and not suggests(positions.name, "positions"))
    if head is not None:
        cost += suggests(embedding.name, "head") and not suggests(embedding.name, "embedding")
        cost += suggests(head.name, "positions", "embedding") and not suggests(head.name, "head")
    return cost
