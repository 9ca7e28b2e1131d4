"""Publish a model with `push_to_hub`. Log in first, with `hf auth login`."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_tinygpt  # noqa: F401  # registers the model, so that no remote code is needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder")
    parser.add_argument("repo", help="OWNER/NAME")
    parser.add_argument("--public", action="store_true", help="a new repo is private without this")
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    model.push_to_hub(arguments.repo, private=not arguments.public)
    print(AutoTokenizer.from_pretrained(arguments.model).push_to_hub(arguments.repo))


if __name__ == "__main__":
    main()
