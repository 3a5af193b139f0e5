"""The user's model and tokenizer, from the hub, a folder or a config file."""

import copy
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from ...errors import BadInput
from ...files import publish_folder
from ...models.huggingface import HuggingFace
from ...models.output_layer import CannotChunk, find_output_layer
from ...ranks.world import World
from ...training import storage
from .config import Config

HEADS = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "classification": "AutoModelForSequenceClassification",
}
DEFAULT_LENGTH = 512


class ModelSource:
    def __init__(self, config: Config) -> None:
        transformers.logging.disable_progress_bar()
        self.config, path = config, Path(config.model)
        self.from_scratch = config.from_scratch or path.is_file()
        self.options = {"revision": config.revision, "trust_remote_code": False}
        with _explained(f"--model {config.model}", "Check the name or the path."):
            self.architecture = transformers.AutoConfig.from_pretrained(
                config.model, **self.options
            )
        self.revision = None if path.exists() else self._commit()
        self.tokenizer = self._load_tokenizer(str(path.parent) if path.is_file() else config.model)
        self._check_fit()

    def sequence_length(self) -> int:
        positions = getattr(self.architecture, "max_position_embeddings", None) or 2**20
        if "roberta" in self.architecture.model_type:
            positions -= 2  # Its positions are counted from the padding token's number.
        wanted = self.config.sequence_length or min(DEFAULT_LENGTH, positions)
        if wanted > positions:
            raise BadInput(f"--sequence-length is {wanted}. This model takes {positions} at most.")
        return wanted

    def trained_labels(self) -> list[str]:
        return [str(name) for _, name in sorted(self.architecture.id2label.items())]

    def build(self, classes: Sequence[str]) -> HuggingFace:
        architecture = copy.deepcopy(self.architecture)
        if classes:
            architecture.id2label = dict(enumerate(classes))
            architecture.label2id = {name: number for number, name in enumerate(classes)}
            architecture.pad_token_id = self.tokenizer.pad_token_id
        head = getattr(transformers, HEADS[self.config.task])
        torch.manual_seed(self.config.seed)  # Every rank must draw the same new weights.
        with _explained(f"--model {self.config.model}", "Check --task, or use --from-scratch."):
            if self.from_scratch:
                return HuggingFace(head.from_config(architecture, trust_remote_code=False).float())
            network = head.from_pretrained(
                self.config.model,
                config=architecture,
                ignore_mismatched_sizes=bool(classes),
                **self.options,
            )
        return HuggingFace(network.float())

    def for_training(
        self, classes: Sequence[str], say: Callable[[str], None] = print
    ) -> HuggingFace:
        model = self.build(classes)
        model.network.config.use_cache = False
        if self.config.task != "classification" and not self.config.whole_logits:
            try:
                model.output_layer = find_output_layer(model.network, self.sequence_length())
            except CannotChunk as reason:
                say(f"this model's logits are computed whole, which takes more memory: {reason}")
        if self.config.activation_checkpointing:
            newer = getattr(model.network, "activation_checkpointing_enable", None)
            with _explained("--activation-checkpointing", "Leave it out for this model."):
                (newer or model.network.gradient_checkpointing_enable)({"use_reentrant": False})
        return model

    def export(self, classes: Sequence[str], checkpoint: Path, folder: Path) -> None:
        """Loads the checkpoint into a new model, so that the training strategy does not matter."""
        transformers.logging.set_verbosity_error()  # The first build already logged its warnings.
        model, temporary = self.build(classes), folder.with_name(f".{folder.name}.draft")
        storage.load({"model": model.state_dict()}, checkpoint, World(torch.device("cpu")))
        shutil.rmtree(temporary, ignore_errors=True)
        model.network.save_pretrained(temporary)
        self.tokenizer.save_pretrained(temporary)
        publish_folder(temporary, folder)

    def _commit(self) -> str:
        """The hub's cache keeps each revision in a folder that is named after its commit."""
        file = transformers.utils.cached_file(
            self.config.model, "config.json", revision=self.config.revision
        )
        return Path(file).parent.name

    def _load_tokenizer(self, beside_model: str) -> Any:
        name = self.config.tokenizer or beside_model
        options = self.options | ({"revision": None} if self.config.tokenizer else {})
        fix = "Name one with --tokenizer."
        with _explained(f"the tokenizer of {name}", fix):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
        # Given a folder with no tokenizer, newer transformers makes up an empty one.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise BadInput(f"{name} has no tokenizer. {fix}")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if tokenizer.pad_token is None:
            raise BadInput(f"the tokenizer of {name} has no token to pad with. {fix}")
        return tokenizer

    def _check_fit(self) -> None:
        task, architecture = self.config.task, self.architecture
        if len(self.tokenizer) > getattr(architecture, "vocab_size", len(self.tokenizer)):
            raise BadInput(
                f"the tokenizer has {len(self.tokenizer)} tokens, and the model's vocab_size is "
                f"{architecture.vocab_size}. Raise that, or name another --tokenizer."
            )
        if task == "masked-lm" and self.tokenizer.mask_token_id is None:
            raise BadInput("the tokenizer has no mask token. Use --task causal-lm, or a BERT.")
        encoder = type(architecture) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if task == "causal-lm" and encoder and not getattr(architecture, "is_decoder", False):
            raise BadInput(
                f"{architecture.model_type} sees the tokens that it should predict. "
                "Use --task masked-lm or --task classification."
            )


@contextmanager
def _explained(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the hub raise many kinds for bad input.
        cause = str(error).strip().partition("\n")[0][:300].rstrip(". ")
        raise BadInput(f"cannot use {what}: {cause}. {fix}") from None
