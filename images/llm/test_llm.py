"""Checks for llm, and for every image that has it as an ancestor."""

# peft imports Transformer Engine wherever it is installed, and image checks have no GPU's driver.
DPO_STEP = """
import sys

try:
    import transformer_engine
except Exception as error:
    if "libcuda.so" in str(error):
        sys.modules["transformer_engine"] = None

import datasets, tokenizers, transformers, trl

words = {word: number for number, word in enumerate(["<eos>", "<pad>", "ask", "yes", "no"])}
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=splitter, eos_token="<eos>", pad_token="<pad>"
)
config = transformers.LlamaConfig(
    vocab_size=len(words), hidden_size=16, intermediate_size=32, num_hidden_layers=1,
    num_attention_heads=2, bos_token_id=0, eos_token_id=0, pad_token_id=1,
)
model, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
before = model.lm_head.weight.detach().clone()
trl.DPOTrainer(
    model=model,
    ref_model=reference,
    args=trl.DPOConfig(
        "/tmp/dpo", max_steps=1, learning_rate=0.1, use_cpu=True, bf16=False, report_to="none"
    ),
    train_dataset=datasets.Dataset.from_list(
        [{"prompt": "ask", "chosen": " yes", "rejected": " no"}] * 2
    ),
    processing_class=tokenizer,
).train()
after = model.lm_head.weight
assert after.isfinite().all() and not after.equal(before), "the step taught the model nothing"
"""


def test_dpo_takes_a_step(host):
    """The built-in check `libraries-train` takes one with trl's SFTTrainer."""
    result = host.run("HF_HUB_OFFLINE=1 python3 -c %s", DPO_STEP)
    assert result.succeeded, result.stderr[-2000:]
