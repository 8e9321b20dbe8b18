"""PyTorch's DDP and FSDP2 for `benchmarks.speed`. Arguments: socket, workload, kind."""

import os
import sys

# Before torch sizes its thread pools.
CORES = sorted(os.sched_getaffinity(0))
EACH = len(CORES) // int(os.environ["WORLD_SIZE"])
os.sched_setaffinity(0, CORES[int(os.environ["RANK"]) * EACH :][:EACH])
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # As `jaxdist.initialize` does.

import torch  # noqa: E402
from torch import distributed  # noqa: E402
from torch.distributed import device_mesh, fsdp  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

from benchmarks import contender  # noqa: E402
from benchmarks.workloads import HEADS, LEARNING_RATE, WORKLOADS  # noqa: E402


def residual_loss(p, h):
    for i in range(len(p) // 2):
        h = h + torch.tanh(torch.addmm(p[f"b{i:03}"], h, p[f"w{i:03}"]))
    return h.square().mean()


def transformer_loss(p, tokens):
    def dense(name, x):
        return torch.addmm(p[f"{name}_b"], x, p[f"{name}_w"])

    def norm(name, x):
        return functional.layer_norm(x, x.shape[-1:], p[f"{name}_w"], p[f"{name}_b"])

    rows, length = tokens[:, 1:].shape
    h = (functional.embedding(tokens[:, :-1], p["embed"]) + p["position"]).flatten(0, 1)
    for i in range(len(p) // 12):
        qkv = dense(f"qkv{i}", norm(f"first{i}", h)).view(rows, length, 3, HEADS, -1)
        mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        h = h + dense(f"out{i}", mixed.transpose(1, 2).reshape(h.shape))
        h = h + dense(f"down{i}", dense(f"up{i}", norm(f"second{i}", h)).relu())
    return functional.cross_entropy(h @ p["head"], tokens[:, 1:].flatten().long())


class Model(torch.nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.loss = globals()[f"{workload.loss}_loss"]
        for name, weight in workload.weights().items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(weight)))

    def forward(self, batch):
        return self.loss(self._parameters, batch)


def main(address, name, kind):
    torch.set_num_threads(EACH)
    distributed.init_process_group("gloo")
    workload, size = WORKLOADS[name], distributed.get_world_size()
    batch = torch.from_numpy(workload.batch(workload.rows * size)).chunk(size)
    if kind == "fsdp":
        mesh = device_mesh.init_device_mesh("cpu", (size,))
        model = fsdp.fully_shard(Model(workload), mesh=mesh)
    else:
        model = DistributedDataParallel(Model(workload), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    if kind == "compiled":
        model = torch.compile(model)

    def run(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(batch[distributed.get_rank()])
            loss.backward()
            optimizer.step()
        distributed.all_reduce(loss := loss.detach())
        return float(loss) / size

    contender.serve(address, run)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
