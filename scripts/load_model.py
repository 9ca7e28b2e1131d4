"""Load a model with the Auto classes, and continue a prompt."""

import argparse
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_tinygpt  # noqa: F401  # registers the model, so that no remote code is needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = model.generate(**tokenizer(arguments.prompt, return_tensors="pt"), max_new_tokens=100, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
