"""Checks for llm, and for every image that has it as an ancestor."""


def test_trainers_import(host):
    """trl loads its trainers on first use, so a plain `import trl` proves little."""
    result = host.run("python3 -c 'from trl import DPOTrainer, SFTTrainer; import peft.tuners'")
    assert result.succeeded, result.stderr
