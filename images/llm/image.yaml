description: nlp with the libraries for fine-tuning and aligning large language models
parent: nlp
steps:
  - pip: [trl, peft, sentencepiece, tiktoken, zstandard, tensorboard, wandb]
  # These two are GPU kernels, and their releases need a newer torch than that of 24.02.
  - pip: [bitsandbytes, liger-kernel]
    except: [cpu, "24.02"]
