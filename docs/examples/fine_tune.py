"""Fine-tunes a language model on the lines of a text file, with Hugging Face's Trainer.

pskv-launch -n 2 python fine_tune.py --text lines.txt --output_dir out --local_steps 50 --lora

It takes all of the Trainer's options, such as --resume_from_checkpoint. Without --local_steps,
DistributedDataParallel averages every step. It needs transformers, accelerate and peft.
"""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import pskv
from pskv.torch.transformers import Trainer


def main() -> None:
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)  # type: ignore[arg-type,unused-ignore]
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--local_steps", type=int)
    parser.add_argument("--lora", action="store_true")
    arguments, own = parser.parse_args_into_dataclasses()

    transformers.set_seed(arguments.seed)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(own.model)
    tokenizer.pad_token = tokenizer.eos_token
    lines = filter(None, own.text.read_text(encoding="utf-8-sig").splitlines())
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(own.model)
    if own.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    with pskv.create("dist_sync") as kv:
        trainer = Trainer(
            model,
            arguments,
            train_dataset=[tokenizer(line, truncation=True) for line in lines],
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            kv=kv,
            local_sgd={"local_steps": own.local_steps} if own.local_steps else None,
        )
        trainer.train(arguments.resume_from_checkpoint)
        trainer.save_model()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
