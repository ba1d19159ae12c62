"""Fine-tunes a pretrained language model with Transformers' Trainer. It knows nothing of rankwarden.

Needs: pip install torch transformers accelerate. docs/guide.md goes through it.
"""

import argparse
import hashlib
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

BLOCK = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from; default: Python's language reference")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="finetuned")
options = parser.parse_args()

text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
blocks = [{"input_ids": each, "labels": each} for each in tokens.split(BLOCK) if len(each) == BLOCK]
if not blocks:
    parser.error(f"the text has fewer than {BLOCK} tokens")

arguments = TrainingArguments(
    options.output,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
    ddp_find_unused_parameters=False,
)
model = AutoModelForCausalLM.from_pretrained(options.model)
trainer = Trainer(model, arguments, train_dataset=blocks)
trainer.train()
trainer.save_model()

if trainer.is_world_process_zero():
    tokenizer.save_pretrained(options.output)
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().float().cpu().numpy())
    print(f"weights after {trainer.state.global_step} steps: {digest.hexdigest()[:16]}")
