description: nlp with the libraries for fine-tuning and aligning large language models
parent: nlp
steps:
  # wandb needs a newer protobuf than the tensorboard of these bases can use.
  - pip: tensorboard>=2.18
    only: ["24.02", "25.06"]
  - pip: [trl, peft, sentencepiece, tiktoken, zstandard, tensorboard, wandb]
    except: ["24.02"]
  # trl 0.29 imports what torch 2.3 lacks. wandb 0.27 needs click 8.2, which breaks spaCy's typer.
  - pip: ["trl<0.29", peft, sentencepiece, tiktoken, zstandard, "wandb<0.27", "click<8.2"]
    only: ["24.02"]
  # These two are GPU kernels, and their releases need a newer torch than that of 24.02.
  - pip: [bitsandbytes, liger-kernel]
    except: [cpu, "24.02"]
