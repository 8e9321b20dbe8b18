"""The PyTorch contenders of `benchmarks.accelerator`, on one device."""

import types

import torch
from torch import distributed
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads import LEARNING_RATE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _attend(qkv):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


OPS = types.SimpleNamespace(
    attend=_attend,
    convolve=lambda x, kernel, stride: torch.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2),
    pool=lambda x: functional.max_pool2d(x, 3, 2, 1),
    embed=lambda table, ids: functional.embedding(ids, table),
    images=lambda x, dtype: x.permute(0, 3, 1, 2).to(dtype) / 255,  # Channels stay last in memory.
    layer_norm=lambda x, scale: functional.layer_norm(x, scale.shape, scale),
    batch_norm=lambda x, scale, bias: functional.batch_norm(x, None, None, scale, bias, True),
    average=lambda x: x.mean((2, 3)),
    entropy=lambda x, y: functional.cross_entropy(x.flatten(0, -2), y.flatten().long()),
    gelu=lambda x: functional.gelu(x, approximate="tanh"),
    relu=torch.relu,
    tanh=torch.tanh,
)


class _Model(torch.nn.Module):
    def __init__(self, workload, weights):
        super().__init__()
        self.losses, self.narrow = workload.losses, workload.dtype == "bfloat16"
        for name, weight in weights.items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(weight)))

    def forward(self, batch):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.narrow):
            return self.losses(OPS, self._parameters, batch).mean()


def devices():
    return 1


def peak_bytes():
    return torch.cuda.max_memory_allocated() if DEVICE == "cuda" else None


def start(kind, workload, weights, batch):
    """Returns a function that takes so many steps, and returns the last loss."""
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # As JAX does by default.
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    model = _Model(workload, weights).to(DEVICE, memory_format=torch.channels_last)
    model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    model = torch.compile(model) if kind == "ddp_compiled" else model
    host = {name: torch.from_numpy(x) for name, x in batch.items()}
    host = {name: x.pin_memory() for name, x in host.items()} if DEVICE == "cuda" else host

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model({name: x.to(DEVICE, non_blocking=True) for name, x in host.items()})
            loss.backward()
            optimizer.step()
        return loss.item()

    return run
