"""A torch function is replaced before Transformers' model code, which imports it by name, is loaded."""

import os

import torch
import torch.utils.checkpoint

calls = []
original = torch.utils.checkpoint.checkpoint


def my_checkpoint(function, *arguments, **keywords):
    calls.append(function)
    return original(function, *arguments, **keywords)


torch.utils.checkpoint.checkpoint = my_checkpoint

from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=16, use_cache=False)).train()
model.gradient_checkpointing_enable()
tokens = torch.arange(8)[None]
model(tokens, labels=tokens).loss.backward()
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(f"SEEN attempt {attempt}: calls of the script's checkpoint function:", len(calls), flush=True)
