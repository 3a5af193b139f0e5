"""How large a chunk of logits is, and how it is computed, on each kind of device."""

import torch
import torch.nn.functional as F

MIN_ROWS = 64
ROW_MULTIPLE = 32


class Kernels:
    """For a GPU, which is quickest with the fewest passes over its memory."""

    # Each chunk adds to the whole of the weight's gradient, which takes many rows to outweigh.
    max_logits = 2**28

    def rows(self, vocabulary: int) -> int:
        return max(MIN_ROWS, self.max_logits // vocabulary // ROW_MULTIPLE * ROW_MULTIPLE)

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        return F.linear(hidden, weight, bias)

    def softmax(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The probabilities and the summed loss, in fp32. It may overwrite `logits`."""
        logs = logits.log_softmax(-1, dtype=torch.float32)
        loss = -logs.gather(-1, labels).sum()
        return logs.exp_(), loss


class CpuKernels(Kernels):
    """Keeps to one block of memory, since touching a new one costs more than the softmax."""

    # glibc reuses a block of under 32 MiB. A larger one comes from the kernel anew, page by page.
    max_logits = 7 * 2**20

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        # MKL is half as fast again when the long side of the product comes first.
        if bias is None:
            return (weight @ hidden.T).T
        return torch.addmm(bias[:, None], weight, hidden.T).T

    def softmax(
        self, logits: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logits = logits.float()
        chosen = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, labels)
        totals = logits.exp_().sum(-1, keepdim=True)
        return logits.div_(totals), (totals.log() - chosen).sum()


def kernels_for(device: torch.device) -> Kernels:
    return CpuKernels() if device.type == "cpu" else Kernels()
