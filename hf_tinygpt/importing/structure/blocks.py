"""Find the repeated blocks among a model's parts, from how their names are numbered."""

import collections
import itertools
import re
from collections.abc import Iterator

import torch
from more_itertools import partition

from ...runtime.errors import InputError
from .parts import Part, is_named_bias, natural_order, parent, unsupported

Block = dict[str, Part]  # by slot: the part's name without its layer's number, and so the same in every block
NumberedList = dict[int, Block]
LISTS_TRIED = 3
_NUMBER = re.compile(r"\d{1,9}(?=[._]|$)")


def numbered_stacks(parts: list[Part]) -> Iterator[list[Block]]:
    """Ways to divide the parts into blocks by the numbers in their names, the commonest first."""
    lists: dict[str, NumberedList] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for part in parts:
        for number in _NUMBER.finditer(part.name):
            lists[part.name[: number.start()]][int(number[0])][part.name[number.end() :]] = part
    sizes = {
        prefix: sum(part.weight.numel() for item in items.values() for part in item.values())
        for prefix, items in lists.items()
    }
    for prefix in sorted(lists, key=lambda prefix: -sizes[prefix])[:LISTS_TRIED]:
        items = dict(sorted(lists[prefix].items()))
        flat = (_alternating_halves(items), _parallel_lists(items, lists), _alternating_norms(items))
        yield from filter(None, (_whole_blocks(prefix, items), *flat))


def _count_matrices(item: Block) -> int:
    return sum(part.is_matrix for part in item.values())


def _layers_and_norms(items: NumberedList) -> tuple[list[Block], list[Block]]:
    """The items that have a matrix, and those that have none."""
    norms, layers = partition(_count_matrices, items.values())
    return list(layers), list(norms)


def _whole_blocks(prefix: str, items: NumberedList) -> list[Block]:
    most = max(map(_count_matrices, items.values()))
    numbers = [number for number, item in items.items() if _count_matrices(item) >= min(most, 3)]
    # An attention alone can have one or two matrices. So can half of a block, but then the items are not all alike.
    shapes = {frozenset((slot, part.weight.shape) for slot, part in items[number].items()) for number in numbers}
    if most == 0 or (most < 3 and len(shapes) > 1):
        return []
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    for number, step in zip(numbers, steps, strict=False):
        if step != min(steps):
            raise InputError(f"The block {prefix}{number + min(steps)} is missing. Save the whole state dict again.")
    return [items[number] for number in numbers]


def _alternating_halves(items: NumberedList) -> list[Block]:
    """Blocks from one flat list of attention, MLP, attention, MLP, perhaps with the norms as separate items."""
    halves, norms = _layers_and_norms(items)
    if len(halves) % 2:
        return []
    columns = [halves[::2], halves[1::2]]
    if len(norms) >= len(halves):
        columns += [norms[: len(halves) : 2], norms[1 : len(halves) : 2]]
    return [_merge(dict(zip("abcd", row, strict=False))) for row in zip(*columns, strict=True)]


def _alternating_norms(items: NumberedList) -> list[Block]:
    """Blocks with no MLP, from one flat list of norms and attentions."""
    layers, norms = _layers_and_norms(items)
    if len(norms) < len(layers) or any(len(item) > _count_matrices(item) for item in layers):
        return []
    return [_merge({"a": layer, "b": norm}) for layer, norm in zip(layers, norms, strict=False)]


def _parallel_lists(items: NumberedList, lists: dict[str, NumberedList]) -> list[Block]:
    """Blocks from separate lists of attentions, MLPs and norms."""
    columns: dict[str, NumberedList] = {}
    taken: set[Part] = set()
    for prefix, other in sorted(lists.items(), key=lambda entry: not entry[0].endswith(".")):
        shapes = {tuple(part.weight.shape for part in item.values()) for item in other.values()}
        members = {part for item in other.values() for part in item.values()}
        if other.keys() == items.keys() and len(shapes) == 1 and not members & taken:
            columns[prefix] = other
            taken |= members
    if len(columns) < 2:
        return []
    return [_merge({prefix: column[number] for prefix, column in columns.items()}) for number in items]


def _merge(items: dict[str, Block]) -> Block:
    return {prefix + slot: part for prefix, item in items.items() for slot, part in item.items()}


def lone_blocks(parts: list[Part], width: int) -> Iterator[list[Block]]:
    """A single block with no number: every matrix except the tables, whose sizes no layer can have."""
    matrices = [part for part in parts if part.is_matrix]
    heights = collections.Counter(len(part.weight) for part in matrices)
    layer_heights = {factor * part.weight.shape[1] for part in matrices for factor in (1, 2, 3)}
    tables = [part for part in matrices if len(part.weight) not in layer_heights and heights[len(part.weight)] <= 2]
    others = [part for part in matrices if part not in tables and part.bias is None and part.weight.shape[1] == width]
    for positions in [[], *([part] for part in others[:2] + others[-1:])]:  # a context may equal the width
        yield [{part.name: part for part in matrices if part not in tables + positions}]


def check_alike(blocks: list[Block]) -> None:
    """Refuse blocks that differ in their tensors or shapes."""
    fullest = max(blocks, key=lambda block: sum(1 + (part.bias is not None) for part in block.values()))
    for index, block in enumerate(blocks):
        for slot, expected in fullest.items():
            part = block.get(slot)
            if part is None or (part.bias is None and expected.bias is not None):
                absent = expected.name if part is None else expected.bias_name
                raise InputError(
                    f"Block {index} (counting from 0) is missing its counterpart of {absent}. "
                    "Save the whole state dict again; blocks that differ cannot be imported."
                )
            if part.weight.shape != expected.weight.shape or (part.bias is None) != (expected.bias is None):
                raise unsupported(f"The blocks differ: {part} is not like {expected}.")
        for slot, part in block.items():
            if slot not in fullest:
                raise unsupported(f"The blocks differ: only some have a tensor like {part}.")
    for part in fullest.values():
        if is_named_bias(part):
            raise InputError(f"{part} is a bias whose weight is missing. Save the whole state dict again.")


def join_heads(block: Block, width: int) -> tuple[Block, int | None]:
    """Stack the matrices of a list of heads into one of each kind. Also returns the number of heads, if listed."""
    groups: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    for slot, part in block.items():
        if part.is_matrix and (match := re.fullmatch(r"(.*\.)(\d{1,9})(\..*|)", slot)):
            groups[match[1], match[3]][int(match[2])] = slot

    joined, count = dict(block), None
    for (prefix, _), slots in groups.items():
        kinds = [other for (other_prefix, _), other in groups.items() if other_prefix == prefix]
        shapes = {block[slot].weight.shape for kind in kinds for slot in kind.values()}
        rows, columns = min(shapes)
        are_heads = len(kinds) == 3 or (len(slots) > 1 and rows != columns)
        # Four square layers are the four projections. Three are Q, K and V, or three fused heads: the search tells.
        if len(shapes) > 1 or not (are_heads or (len(kinds) == 1 and slots.keys() == {0, 1, 2})):
            continue
        numbers = range(1 + max(max(kind) for kind in kinds))
        if (absent := next((number for number in numbers if number not in slots), None)) is not None:
            raise InputError(
                f"Head {absent} is missing its counterpart of {block[min(slots.values())].name}. "
                "Save the whole state dict again."
            )
        heads = [block[slots[number]] for number in numbers]
        biases = [head.bias for head in heads if head.bias is not None]
        if 0 < len(biases) < len(heads):
            raise InputError(f"Only some heads like {heads[0].name} have a bias. Save the whole state dict again.")
        weight = torch.cat([head.weight for head in heads], dim=0 if columns == width else 1)
        first = slots[0]
        joined[first] = Part(heads[0].name, weight, torch.cat(biases) if biases else None, heads[0].bias_name)
        joined = {slot: part for slot, part in joined.items() if slot == first or slot not in slots.values()}
        count = len(heads) if are_heads else None
    return joined, count


def unused_template(blocks: list[Block], outside: list[Part]) -> list[Part]:
    """Find unused parts: the layer that nn.TransformerEncoder copied its blocks from, or an alias of a block."""
    by_name = {part.name: part for part in outside}
    first_slot = min(blocks[0], key=natural_order)
    found: list[Part] = []
    for prefix in [name.removesuffix(first_slot) for name in by_name if name.endswith(first_slot)]:
        copy = {slot: by_name[prefix + slot] for slot in blocks[0] if prefix + slot in by_name}
        is_torch_layer = ".self_attn.in_proj_weight" in copy
        if len(copy) == len(blocks[0]) and (is_torch_layer or any(_same(copy, block) for block in blocks)):
            found += copy.values()
    return found


def _same(one: Block, other: Block) -> bool:
    return all(torch.equal(part.weight, other[slot].weight) for slot, part in one.items())


def comes_before(part: Part, block: Block) -> bool:
    """Whether the part is an earlier item of the list that holds the blocks."""
    first = next(iter(block.values())).name
    in_same_list = first.startswith(parent(parent(part.name))) and parent(part.name)[-1:].isdigit()
    return in_same_list and natural_order(part.name) < natural_order(first)
