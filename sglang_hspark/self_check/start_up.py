"""When each part of the self-check runs."""

from typing import TYPE_CHECKING

import torch

from sglang_hspark.options import options_of
from sglang_hspark.self_check.kernels import check_kernels
from sglang_hspark.worker.verify import verifying_backend

if TYPE_CHECKING:
    from sglang_hspark.worker.worker import HybridSparkWorker


class SelfCheck:
    def __init__(self, worker: "HybridSparkWorker", logits_dtype: torch.dtype) -> None:
        device = torch.device(worker.device)
        if options_of(worker.server_args).self_check and device.type == "cuda":
            backends = [*map(verifying_backend, worker.runners)]
            check_kernels(worker.policy.shape, logits_dtype, device, backends)
