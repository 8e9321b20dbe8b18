"""Loaders of every kind over the row numbers 0 to 47, and a trainer that counts the rows."""

import itertools

import numpy as np
import optax
import pytest

import jaxdist

ROWS = 48
_numbers = itertools.count()


def counter():
    """Returns a trainer whose weight `i` counts how often row `i` was trained on."""
    return jaxdist.DataParallel(lambda w, batch, key: -w[batch["id"]].sum(), optax.sgd(1.0))


def no_visits():
    return np.zeros(ROWS, np.float32)


def batched(ids, size):
    ids = np.asarray(ids, np.int32)
    return [{"id": ids[start : start + size]} for start in range(0, len(ids), size)]


def order(seed):
    return np.random.default_rng(seed).permutation(ROWS)


class Records:
    """A dataset that notes which records are read."""

    def __init__(self):
        self.reads = []

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads.append(int(index))
        return {"id": np.int32(index)}

    def __repr__(self):
        return "Records()"


class Pooled:
    """Shuffles through a buffer. As in Hugging Face's streams, its state leaves the buffer out."""

    def __init__(self, size, rank=0, processes=1):
        self.size, self.own = size, slice(rank, None, processes)
        self.epoch = self.start = self.read = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.start = self.read = state["read"]

    def rows(self):
        random, pool = np.random.default_rng(self.epoch), []
        self.read, self.start = self.start, 0
        while self.read < ROWS or pool:
            while self.read < ROWS and len(pool) < 6:
                pool.append(self.read)
                self.read += 1
            yield pool.pop(random.integers(len(pool)))

    def __iter__(self):
        batch = []
        for row in itertools.islice(self.rows(), self.own.start, None, self.own.step):
            batch.append(row)
            if len(batch) == self.size:
                yield from batched(batch, self.size)
                batch = []
        yield from batched(batch, self.size)


def a_list(size, records=None):
    return batched(order(0), size)


def seeded_function(size, records=None):
    return lambda epoch: batched(order(epoch), size)


def one_generator_for_all_epochs(size, records=None):
    random = np.random.default_rng(0)
    return lambda epoch: (batch for batch in batched(random.permutation(ROWS), size))


def pooled(size, records=None):
    return Pooled(size)


def grain_dataset(size, records=None, seed=0):
    import grain

    return grain.MapDataset.source(records or Records()).shuffle(seed=seed).batch(size)


def grain_pipeline(size, records=None, seed=0):
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain_dataset(size, records, seed).to_iter_dataset(options)


def grain_iterator(size, records=None):
    return lambda epoch: iter(grain_pipeline(size, records, epoch))


def grain_loader(size, records=None):
    """It refuses the state of a loader whose source has another `repr`."""
    import grain

    source = type("Source", (Records,), {"__repr__": lambda self: f"Source({next(_numbers)})"})()
    sampler = grain.samplers.IndexSampler(ROWS, shuffle=True, num_epochs=1, seed=0)
    return grain.DataLoader(
        data_source=source,
        sampler=sampler,
        operations=[grain.transforms.Batch(size)],
        read_options=grain.ReadOptions(num_threads=0, prefetch_buffer_size=0),
    )


def _stacked(rows):
    return {"id": np.array([row["id"] for row in rows], np.int32)}


def torch_loader(size, records=None):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(1)
    return torch.utils.data.DataLoader(
        records or Records(), size, shuffle=True, generator=generator, collate_fn=_stacked
    )


def torch_batch_sampler(size, records=None):
    data = pytest.importorskip("torch").utils.data
    sampler = data.BatchSampler(data.DistributedSampler(range(ROWS), 1, 0), size, False)
    return data.DataLoader(records or Records(), batch_sampler=sampler, collate_fn=_stacked)


def torchdata_loader(size, records=None, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    pytest.importorskip("torch").manual_seed(0)
    options = options if "sampler" in options else {"shuffle": True, **options}
    return module.StatefulDataLoader(records or Records(), size, collate_fn=_stacked, **options)


def torchdata_own_generator(size, records=None):
    generator = pytest.importorskip("torch").Generator().manual_seed(1)
    return torchdata_loader(size, records, generator=generator)


def torchdata_torchs_sampler(size, records=None):
    sampler = pytest.importorskip("torch").utils.data.RandomSampler(range(ROWS))
    return torchdata_loader(size, records, sampler=sampler)


def _stream():
    datasets = pytest.importorskip("datasets")
    table = datasets.table.InMemoryTable.from_pydict({"id": list(range(ROWS))})
    return datasets.Dataset(table, fingerprint="ids").to_iterable_dataset(num_shards=2)


def hugging_face_stream(size, records=None):
    return _stream().batch(size).with_format("numpy")


def hugging_face_shuffled(size, records=None):
    return _stream().shuffle(seed=0, buffer_size=10).batch(size).with_format("numpy")


KINDS = {
    make.__name__: make
    for make in (
        *(a_list, seeded_function, one_generator_for_all_epochs, pooled),
        *(grain_dataset, grain_pipeline, grain_iterator, grain_loader),
        *(torch_loader, torch_batch_sampler),
        *(torchdata_loader, torchdata_own_generator, torchdata_torchs_sampler),
        *(hugging_face_stream, hugging_face_shuffled),
    )
}
