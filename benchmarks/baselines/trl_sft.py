"""Fine-tunes with TRL's SFTTrainer, on its defaults but for what makes the runs alike."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import trl


class Counting(trl.SFTTrainer):  # type: ignore[misc]
    def training_step(self, model: Any, inputs: Any, targets: Any = None) -> Any:
        loss = super().training_step(model, inputs, targets)
        with Path(self.args.output_dir, "metrics.jsonl").open("a") as file:
            print(json.dumps({"loss": float(loss), "targets": int(targets)}), file=file)
        return loss


def main(model: str, data: str, rows: str, length: str, steps: str, out: str) -> None:
    arguments = trl.SFTConfig(
        output_dir=out,
        per_device_train_batch_size=int(rows),
        max_length=int(length),
        max_steps=int(steps),
        packing=True,
        use_cpu=True,
        # Both are on by default, and both are slower on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    chats = datasets.Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines())))
    Counting(model, arguments, train_dataset=chats).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
