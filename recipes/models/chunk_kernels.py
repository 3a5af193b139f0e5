"""How large a chunk of logits is, and how it is computed, on each kind of device."""

import torch
import torch.nn.functional as F

MIN_ROWS = 64
ROW_MULTIPLE = 32


class Kernels:
    """The GPU version, which makes as few passes over memory as possible."""

    # Each chunk updates the whole weight gradient. Large chunks amortise that cost.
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
    """Works in place: on CPU, allocating new memory costs more than the softmax itself."""

    # glibc reuses freed blocks under 32 MiB. Larger ones are page-faulted in again each time.
    max_logits = 7 * 2**20

    def linear(
        self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        # MKL is 1.5 times as fast when the larger dimension comes first.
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
