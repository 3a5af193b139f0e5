"""Tokenises with `datasets.map`, as transformers' own examples do. It leaves the rows unjoined."""

import os
import sys

import datasets
import transformers


def main(model: str, data: str, cache: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    datasets.load_dataset("json", data_files=data, split="train", cache_dir=cache).map(
        lambda rows: tokenizer(rows["text"], return_attention_mask=False, verbose=False),
        batched=True,
        remove_columns=["text"],
        num_proc=len(os.sched_getaffinity(0)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
