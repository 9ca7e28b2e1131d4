"""What the tensors alone say about a model. Each one is given a role or explained, or the model is refused."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from ...runtime.errors import InputError
from ..read.contents import Contents
from .blocks import Block, check_alike, join_heads, lone_blocks, numbered_stacks, unused_template
from .constants import Constants, find_constants
from .foreign import name_foreign_part
from .parts import Part, find_parts, find_width, is_named_bias, listed, unsupported
from .roles import SHAPES, Switch, find_qk_norms, rank_norms, rank_tables, rank_wirings


@dataclass(frozen=True)
class Anatomy:
    width: int
    blocks: list[Block]
    outer_norms: dict[str, Part]
    qk_norms: list[str]  # none, one that serves both, or the queries' and then the keys' as far as names tell
    listed_heads: int | None
    wirings: Switch
    norms: Switch
    tables: Switch
    constants: Constants
    unused: list[Part]

    @property
    def vocabulary(self) -> int:
        return len(self.tables.options[0].embedding.weight)

    @property
    def block_parameters(self) -> int:
        return sum(part.weight.numel() for block in self.blocks for part in block.values())

    @property
    def has_full_width_qk_norm(self) -> bool:
        """Whether a QK norm spans all query features. Ours is on each head, so it holds that only with one head."""
        return all(wiring.head_size == wiring.query_size for wiring in self.wirings.options)

    def vocabularies(self) -> list[int]:
        """The possible vocabulary sizes: several if only names tell the embedding from the position table."""
        return list(dict.fromkeys(len(tables.embedding.weight) for tables in self.tables.options))

    def with_vocabulary(self, rows: int, length: int = 1) -> Self:
        """Keep only the tables with this vocabulary size, and with positions for rows of this length."""
        options = [t for t in self.tables.options if len(t.embedding.weight) == rows and t.hold(length)]
        return dataclasses.replace(self, tables=Switch(options, SHAPES if len(options) == 1 else self.tables.reason))

    def norm(self, name: str, layer: int = 0) -> Part | None:
        return self.blocks[layer].get(name) or self.outer_norms.get(name)


def find_anatomy(contents: Contents) -> Anatomy:
    width = find_width(contents.tensors)
    constants = find_constants(contents, width)
    learned = {name: tensor for name, tensor in contents.tensors.items() if name not in constants.names}
    try:
        return _best_reading(find_parts(learned, width), width, constants)
    except InputError as refusal:
        if (foreign := name_foreign_part(learned)) is None:
            raise
        raise InputError(f"This model has {foreign}, which ours lacks. {refusal}") from refusal


def _best_reading(parts: list[Part], width: int, constants: Constants) -> Anatomy:
    """Try the likeliest ways to divide the parts into blocks, and take the one with the most weights in them."""
    refusals = []
    for stacks in (numbered_stacks(parts), lone_blocks(parts, width)):
        readings: list[Anatomy] = []
        for stack in stacks:
            try:
                readings.append(_read_stack(stack, parts, width, constants))
            except InputError as refusal:
                refusals.append(refusal)
            if readings and readings[0].wirings.options[0].down:
                break
        if readings:  # a list of attentions passes for whole blocks, though their norms may be in another list
            return max(readings, key=lambda anatomy: anatomy.block_parameters)
    raise refusals[0]  # the error of the likeliest division is the most useful


def _read_stack(stack: list[Block], parts: list[Part], width: int, constants: Constants) -> Anatomy:
    """Give every part a role, taking `stack` as the blocks, or refuse."""
    check_alike(stack)
    blocks, head_counts = zip(*(join_heads(block, width) for block in stack), strict=True)
    inside = {part for block in stack for part in block.values()}
    outside = [part for part in parts if part not in inside]
    unused = unused_template(stack, outside)
    outside = [part for part in outside if part not in unused]
    matrices = [part for part in outside if part.is_matrix]
    vectors = [part for part in outside if not part.is_matrix]
    table_sizes = {matrix.weight.numel() // width for matrix in matrices}
    if len(stack) == 1 and all(part.is_matrix for part in stack[0].values()):  # a lone block's norms are outside it
        loose = {part.name: part for part in vectors if not is_named_bias(part)}
        loose = {name: part for name, part in loose.items() if len(part.weight) not in table_sizes - {width}}
        blocks[0].update({name: loose[name] for name in find_qk_norms(loose, width)})
        vectors = [part for part in vectors if part not in blocks[0].values()]
    qk_norms = find_qk_norms(blocks[0], width)
    block = {slot: part for slot, part in blocks[0].items() if slot not in qk_norms}
    wirings = rank_wirings(block, width, [blocks[0][slot] for slot in qk_norms])
    biases = [part for part in vectors if len(part.weight) != width or is_named_bias(part)]
    norms = [part for part in vectors if part not in biases]
    for part in biases:
        if len(part.weight) not in table_sizes:
            raise InputError(f"{part} belongs to no weight, so one is missing. Save the whole state dict again.")
    sinusoids = [Part(name, table) for name, table in constants.sinusoids.items()]
    if any(not table.weight.equal(sinusoids[0].weight) for table in sinusoids):
        raise unsupported(f"There are several different position tables: {listed(sinusoids)}.")
    return Anatomy(
        width=width,
        blocks=list(blocks),
        outer_norms={part.name: part for part in norms},
        qk_norms=qk_norms,
        listed_heads=head_counts[0],
        wirings=wirings,
        norms=rank_norms(block, norms, has_mlp=wirings.options[0].down is not None),
        tables=rank_tables(matrices, biases, sinusoids[0] if sinusoids else None, width),
        constants=constants,
        unused=unused,
    )
