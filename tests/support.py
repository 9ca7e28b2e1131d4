"""Models, text and processes that many tests share."""

import importlib.util
import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM
from hf_tinygpt.data.split.text import split_text
from hf_tinygpt.data.store import Text

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PRESETS = ["modern", "gpt2", "lecture", "lecture-tied", "femto"]
NO_DROPOUT = {"attention_dropout": 0, "residual_dropout": 0, "embedding_dropout": 0, "classifier_dropout": 0}
TINY = {
    "vocab_size": 61,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32,
}
_WORDS = ["".join(random.Random(n).choices("etaoinshrdlucmwy", k=2 + n % 7)) for n in range(3000)]


def shared_folder(name):
    """Skips the test where there is none."""
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the {name} in ../shared")
    return SHARED / name


def need_tools(*modules):
    """Skips the test, or the file, without these interpretability tools. One that fails to import is a failure."""
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}: run make test-interpretability", allow_module_level=True)


def randomize(model, seed=0):
    """Weights large enough that every token in the window changes the output, with no bias left at zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.copy_(1 + 0.2 * noise if is_gain else (0.1 if "embed_tokens" in name else 0.3) * noise)
    return model.eval()


def tiny_model(preset="modern", seed=0, model_class=TinyGPTForCausalLM, **overrides):
    return randomize(model_class(TinyGPTConfig.from_preset(preset, **TINY | overrides)), seed)


def random_ids(*shape, seed=1):
    return torch.randint(3, TINY["vocab_size"], shape, generator=torch.Generator().manual_seed(seed))


def padded(rows, side="left"):
    """Rows of unequal length as ids and a mask."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    return ids, (ids != 0).long()


def prose(characters, seed=0):
    """Sentences from a small grammar, so that a model has something to learn and no passage repeats."""
    draw = random.Random(seed).choice
    people = ["The miller", "A sailor", "Old Anna", "The king", "Her brother", "Nobody", "The young cook"]
    verbs = ["carried", "found", "painted", "sold", "remembered", "lost", "wanted", "mended"]
    things = ["a lantern", "the red boat", "three apples", "his winter coat", "the map", "an iron key"]
    places = ["by the river", "at the market", "before dawn", "under the bridge", "in the rain", "on Sunday"]
    lines, length = [], 0
    while length < characters:
        lines.append(f"{draw(people)} {draw(verbs)} {draw(things)} {draw(places)}{draw('..,!?')}\n")
        length += len(lines[-1])
    return "".join(lines)[:characters]


def invented(words, seed=0):
    """Words at random from a fixed list, so that no passage recurs by chance."""
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def split_documents(documents, validation=None):
    """The training and the validation documents."""
    split = split_text(Text.of(documents), validation and Text.of(validation))
    sides = {"training": split.training.documents(), "validation": split.validation.documents()}
    return SimpleNamespace(**sides, repeated=split.repeated)


def questions(count, seed=0):
    """Instruction records whose answer is a word of the request."""
    lines = prose(60 * count, seed).splitlines()[:count]
    return [
        {"instruction": " ".join(line.split()[:5]), "input": "", "output": " ".join(line.split()[:2]) + "."}
        for line in lines
    ]


def sums(below):
    return [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(below) for b in range(below)]


def language_rows(count, length=12, seed=1):
    """Rows of unequal length for a Trainer."""
    return [
        {"input_ids": row[: 3 + index % (length - 2)].tolist()}
        for index, row in enumerate(random_ids(count, length, seed=seed))
    ]


def word_tokenizer():
    """One for `tiny_model`: the words w3 to w60 are those ids."""
    words = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(3, TINY["vocab_size"]))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def assert_same_weights(first, second, atol=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=atol, rtol=0)


def split_command(command):
    """The words that this system's shell makes of a printed command. On Windows, cmd itself is asked."""
    if os.name != "nt":
        return shlex.split(command)
    echo = f'"{sys.executable}" -c "import json, sys; print(json.dumps(sys.argv[1:]))" {command.strip()}'
    return json.loads(subprocess.run(echo, shell=True, input=b"", capture_output=True, check=True).stdout)


def run_python(*arguments, cwd, python=sys.executable, **environment):
    """Standard output of a new Python process, which must succeed. It is offline, but for the `hub` fixture's Hub."""
    offline = str(int(not os.environ.get("HF_ENDPOINT", "").startswith("http://127.0.0.1:")))
    environment = os.environ | {"HF_HUB_OFFLINE": offline, "HF_MODULES_CACHE": str(cwd / "modules")} | environment
    done = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
