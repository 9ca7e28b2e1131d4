"""Greedy `generate` beside stock GPT-2 of the same shape: tokens per second, the best of five runs taken in turn."""

import argparse
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from hf_tinygpt import TinyGPTConfig, TinyGPTForCausalLM

VOCABULARY, CONTEXT, REPEATS = 1024, 128, 5
SHAPES = {"1M": (4, 128, 4), "11M": (6, 384, 6)}  # layers, width, heads


def same_shape_models(shape: str, *presets: str) -> list[Any]:
    """Stock GPT-2, then ours with each preset."""
    layers, width, heads = SHAPES[shape]
    sizes: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": CONTEXT,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
    }
    stock = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    return [stock, *(TinyGPTForCausalLM(TinyGPTConfig.from_preset(preset, **sizes)) for preset in presets)]


def tokens_per_second(model: Any, prompt_length: int, new_tokens: int) -> float:
    prompt = torch.ones(1, prompt_length, dtype=torch.long)
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=new_tokens, do_sample=False)
    return new_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=CONTEXT - 1, help="new tokens in each run")
    tokens = parser.parse_args().tokens

    print("| Size | Stock GPT-2 | `gpt2` | `modern` | `modern`, past the window |\n|---|---|---|---|---|")
    for name in SHAPES:
        stock, gpt2, modern = (model.eval() for model in same_shape_models(name, "gpt2", "modern"))
        cases = [(stock, 1), (gpt2, 1), (modern, 1), (modern, CONTEXT)]
        rounds = [[tokens_per_second(model, prompt, tokens) for model, prompt in cases] for _ in range(REPEATS)]
        speeds = [max(column) for column in zip(*rounds, strict=True)]
        print(f"| {name} | " + " | ".join(f"{speed:,.0f} ({speed / speeds[0]:.2f}x)" for speed in speeds) + " |")


if __name__ == "__main__":
    main()
