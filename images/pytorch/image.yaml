description: NGC PyTorch with the training recipes
variants:
  "24.02": {base: "nvcr.io/nvidia/pytorch:24.02-py3"}
  "25.06": {base: "nvcr.io/nvidia/pytorch:25.06-py3"}
  "26.10": {base: "nvcr.io/nvidia/pytorch:26.10-py3"}
  cuda: {base: cuda}
  cpu: {base: cpu, certify: cpu}
certify: gpu
