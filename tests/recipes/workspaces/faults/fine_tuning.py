"""Faults in transformers and peft that the recipes for chats must notice."""

import transformers
from kiln_recipes import recipe
from kiln_recipes.builtin import chat
from torch.nn.parallel import DistributedDataParallel

from ._patching import wrap


@recipe()
def sft_leaking(trial):
    def only_in_the_probe(original, positions):
        return original(positions) if positions.shape[1] < 8 else None

    wrap(transformers.masking_utils, "find_packed_sequence_indices", only_in_the_probe)
    chat.sft(trial)


@recipe()
def sft_scoring_questions(trial):
    def with_wrong_offsets(original, *args, **kwargs):
        encoded = original(*args, **kwargs)
        for offsets in encoded.get("offset_mapping", ()):
            offsets[:] = [(0, 10**6)] * len(offsets)
        return encoded

    wrap(transformers.PreTrainedTokenizerFast, "__call__", with_wrong_offsets)
    chat.sft(trial)


@recipe()
def lora_unscaled(trial):
    from peft.tuners.lora import Linear

    def forward(original, self, *args, **kwargs):
        self.scaling["default"] = 1
        return original(self, *args, **kwargs)

    wrap(Linear, "forward", forward)
    chat.lora(trial)


@recipe()
def lora_unsynchronised(trial):
    DistributedDataParallel.forward = lambda self, batch: self.module(batch)
    chat.lora(trial)
