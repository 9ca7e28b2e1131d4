"""`--tokenizer word`: a token for each symbol between spaces, and one for a line break."""

import re
from collections.abc import Collection

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from ..runtime.errors import InputError
from ..runtime.terminal import first_few
from .store import LONGEST_WORD, Text
from .tokenizer import END_OF_TEXT, PADDING, wrap

UNKNOWN = "<|unknown|>"  # for other programs; ours refuse a symbol that would need it
MARKERS = (END_OF_TEXT, PADDING, UNKNOWN)
MOST_SYMBOLS = 200_000
_SYMBOL = re.compile(r"[^ \t\r\n]+|\n")


def train_words(*texts: Text) -> PreTrainedTokenizerBase:
    tokenizer = Tokenizer(_model_of([*MARKERS], {"\n", *(symbol for text in texts for symbol in symbols_of(text))}))
    spaces, line_breaks = pre_tokenizers.Split(Regex(r"[ \t\r]+"), "removed"), pre_tokenizers.Split("\n", "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, line_breaks])
    with_spaces = decoders.WordPiece(prefix=" ", cleanup=False)  # no symbol has that prefix, so each gets a space
    tokenizer.decoder = decoders.Sequence([with_spaces, decoders.Fuse(), decoders.Replace(Regex(r" ?\n ?"), "\n")])
    return wrap(tokenizer, unk_token=UNKNOWN)


def is_word_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.is_fast and tokenizer.unk_token == UNKNOWN


def add_symbols(tokenizer: PreTrainedTokenizerBase, *texts: Text) -> None:
    """Give each new symbol the next id. An added token would also match inside longer symbols."""
    known = tokenizer.get_vocab()
    new = {symbol for text in texts for symbol in unknown_symbols(tokenizer, text)}
    tokenizer.backend_tokenizer.model = _model_of(sorted(known, key=known.__getitem__), new)


def unknown_symbols(tokenizer: PreTrainedTokenizerBase, text: Text) -> list[str]:
    return sorted(
        each for each in symbols_of(text) if each in MARKERS or tokenizer.backend_tokenizer.token_to_id(each) is None
    )


def symbols_of(text: Text) -> set[str]:
    found, unfinished = set[str](), ""
    for piece, ends_document in text.pieces():
        piece = unfinished + piece
        end = len(piece) if ends_document else max(map(piece.rfind, " \t\r\n")) + 1
        found.update(_SYMBOL.findall(piece, 0, end))
        unfinished = piece[end:][: LONGEST_WORD + 1]  # a longer one is refused anyway
        if len(found) > MOST_SYMBOLS:
            raise InputError(f"The text has over {MOST_SYMBOLS:,} symbols, which is the limit. Use --tokenizer bpe.")
    return found


def _model_of(first: list[str], symbols: Collection[str]) -> models.Model:
    if long := [symbol[:40] for symbol in symbols if len(symbol.encode()) > LONGEST_WORD]:
        raise InputError(
            f"The symbol that starts {min(long)!r} is over {LONGEST_WORD} bytes long. Put spaces between the symbols, "
            "or use --tokenizer bpe."
        )
    if reserved := sorted(symbol for symbol in symbols if any(marker in symbol for marker in MARKERS)):
        raise InputError(
            f"The word tokenizer keeps {first_few(reserved)} for itself. If it ends documents, name it with "
            "--separator. Otherwise change it, or use --tokenizer bpe."
        )
    tokens = [*first, *sorted(symbols, key=lambda symbol: (len(symbol), symbol))]  # so numbers are in order
    return models.WordLevel({token: index for index, token in enumerate(tokens)}, UNKNOWN)
