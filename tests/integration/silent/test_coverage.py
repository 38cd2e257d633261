"""Data that is missed, repeated or never reshuffled, and sampling that only looks so."""

from typing import NamedTuple

import pytest

from nbdist.protocol.loaders import Epoch
from tests.integration.silent.scripts import BARE, lines, script, verdict_on
from tests.support import cases_on_devices, cpu_only, marked_line

DATA = """
    from torch.utils import data as td
    table = torch.randn(96, 12, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(*table.split(8, 1))
    def epochs(loader, count=2, tell=True):
        for epoch in range(count):
            if tell and hasattr(loader.sampler, "set_epoch"):
                loader.sampler.set_epoch(epoch)
            yield from loader  # <- loop
    class Stream(td.IterableDataset):
        def __init__(self, rows, by_worker=True):
            self.rows, self.by_worker = rows, by_worker
        def __iter__(self):
            worker, rows = td.get_worker_info(), self.rows
            if worker and self.by_worker:
                rows = rows[worker.id :: worker.num_workers]
            return (row.split(8) for row in rows)
"""
SPLIT_LAYERS = """
    class Split(nn.Module):
        def __init__(self):
            super().__init__()
            self.columns, self.rows = nn.Linear(8, 8), nn.Linear(8, 4, bias=False)
        def forward(self, x):
            part = self.rows(self.columns(x).tanh())
            whole = part.detach().clone()
            dist.all_reduce(whole)
            return whole + part - part.detach()
    torch.manual_seed(rank)
    net = Split()
"""
PIPELINE = {
    "model": "net = nn.Linear(8, 4) if rank else nn.Linear(8, 8)",
    "wrap": """
        model = net
        stage = dist.pipelining.PipelineStage(net, rank, 2, device)
        schedule = dist.pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
    """,
    "forward": "schedule.step(target=y) if rank else schedule.step(x)",
    "backward": "",
}
FROM_SAMPLER = "batches = epochs(DataLoader(data, 8, sampler=sampler))"


class Fault(NamedTuple):
    """`{}` in the source is the broken text, and then the text with the first fix applied."""

    source: str
    broken: str
    fixed: str
    advice: str
    parts: dict[str, str] | None = None
    marker: str = "# <- here"


FAULTS = {
    "a seed for each rank": Fault(
        "sampler = DistributedSampler(data, seed={})  # <- here\n" + FROM_SAMPLER,
        *("rank", "0", "the same seed on every rank"),
    ),
    "too many replicas": Fault(
        "sampler = DistributedSampler(data, {})  # <- here\n" + FROM_SAMPLER,
        *("4, rank", "", "`num_replicas`"),
    ),
    "a slice for each rank, and a sampler": Fault(
        "table = table{}  # <- here\ndata = TensorDataset(*table.split(8, 1))\n"
        "sampler = DistributedSampler(data)\n" + FROM_SAMPLER,
        *("[rank::world]", "", "only once"),
    ),
    "a split that differs by rank": Fault(
        "data, _ = td.random_split(data, [80, 16], {})  # <- here\n"
        "sampler = DistributedSampler(data)\n" + FROM_SAMPLER,
        *("generator", "torch.Generator().manual_seed(0)", "`random_split`"),
    ),
    "a dataset whose order differs by rank": Fault(
        "data = TensorDataset(*table[torch.randperm(96, generator={})].split(8, 1))\n"
        "sampler = DistributedSampler(data)  # <- here\n" + FROM_SAMPLER,
        *("generator", "torch.Generator().manual_seed(0)", "the same order on every rank"),
    ),
    "every rank shuffles the whole dataset": Fault(
        "batches = epochs(DataLoader(data, 8, {}))  # <- here",
        *("True, generator=generator", "sampler=DistributedSampler(data)", "DistributedSampler"),
    ),
    "a sampler's own shuffle differs by rank": Fault(
        "order = torch.randperm(96, generator={}).tolist()\n"
        "batches = DataLoader(data, 8, sampler=order[rank::world])  # <- here",
        *("generator", "torch.Generator().manual_seed(0)", "the same seed on every rank"),
    ),
    "no set_epoch": Fault(
        "batches = epochs(DataLoader(data, 8, sampler=DistributedSampler(data)), tell={})",
        *("False", "True", "sampler.set_epoch(epoch)"),
        marker="# <- loop",
    ),
    "itertools.cycle": Fault(
        "from itertools import cycle, islice\n"
        "loader = DataLoader(data, 8, sampler=DistributedSampler(data))\n"
        "batches = islice({}(loader), 12)  # <- here",
        *("cycle", "epochs", "In place of itertools.cycle"),
    ),
    "a new iterator for each step": Fault(
        "loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))\n"
        "once = iter(loader)\n"
        "batches = (next({}) for _ in range(8))  # <- here",
        *("iter(loader)", "once", "Make the iterator once"),
    ),
    "each worker repeats a stream": Fault(
        "batches = DataLoader(Stream(table[rank::world], {}), 8, num_workers=2)  # <- here",
        *("False", "True", "get_worker_info()"),
    ),
    "each rank shuffles the whole stream": Fault(
        "rows = table{}\n"
        "rows = rows[torch.randperm(len(rows), generator=generator)]\n"
        "batches = DataLoader(Stream(rows), 8)  # <- here",
        *("", "[rank::world]", "by rank"),
    ),
    "tensor parallelism by hand": Fault(
        "sampler = DistributedSampler(data, {})\n" + FROM_SAMPLER + "  # <- here",
        *("", "1, 0", "data-parallel rank"),
        {"model": SPLIT_LAYERS, "wrap": BARE},
    ),
    "a pipeline's ends shuffle differently": Fault(
        "sampler = DistributedSampler(data, 1, 0, seed={})\n" + FROM_SAMPLER + "  # <- here",
        *("rank", "0", "the same seed on every rank"),
        PIPELINE,
    ),
}


@pytest.mark.parametrize(
    ("device", "name"), cases_on_devices(FAULTS, core=["a seed for each rank"])
)
def test_a_fault_is_named_and_its_fix_works(cluster, tmp_path, name):
    fault = FAULTS[name]

    def source(text):
        return script(data=lines(DATA, fault.source.format(text)), **fault.parts or {})

    path, verdict = verdict_on(cluster, tmp_path, source(fault.broken))
    found = (verdict.outcome, verdict.cause, verdict.ranks, verdict.also)
    assert found == ("suspect", "data-coverage", [0, 1], []), verdict
    assert verdict.location.line == marked_line(path, fault.marker), verdict
    assert fault.advice in verdict.fixes[0]
    _, verdict = verdict_on(cluster, tmp_path, source(fault.fixed))
    assert verdict.outcome == "ok", verdict


# Each script trains on several loaders in turn, and gives the number of its epochs.
HEALTHY = {
    "padding, drop_last, no shuffle, an evaluation": (
        6,
        """
        odd = td.Subset(data, range(41))
        def run():
            yield from epochs(DataLoader(odd, 8, sampler=DistributedSampler(odd)))
            yield from epochs(DataLoader(odd, 16, sampler=DistributedSampler(odd), drop_last=True))
            yield from epochs(DataLoader(odd, 8, sampler=DistributedSampler(odd, shuffle=False)))
            evaluation = DataLoader(data, 8, sampler=DistributedSampler(data, 4, rank))
            list(epochs(evaluation, tell=False))
        """,
    ),
    "weights, replacement, repeated augmentation": (
        4,
        """
        def run():
            for replacement in (True, False):
                weighted = td.WeightedRandomSampler([1.0] * 96, 48, replacement, generator)
                yield from DataLoader(data, 8, sampler=weighted)
            yield from DataLoader(data, 8, sampler=torch.randint(96, (48,), generator=generator))
            copies = torch.randperm(96).repeat_interleave(2)[1:97].tolist()
            yield from DataLoader(data, 8, sampler=copies[rank::world])
        """,
    ),
    "a dataset for each rank": (
        5,
        """
        made = TensorDataset(*torch.randn(48, 12, generator=generator).split(8, 1))
        def run():
            yield from DataLoader(made, 8, sampler=DistributedSampler(made))
            part = TensorDataset(*table[rank::world].split(8, 1))
            yield from epochs(DataLoader(part, 8, True))
            yield from DataLoader(td.Subset(data, range(rank, 96, world)), 8, True)
            yield from DataLoader(Stream(table[rank::world].sign()[:, :1].expand(-1, 12)), 8)
        """,
    ),
    "a trial step, a resumed epoch, epochs cut short": (
        4,
        """
        from itertools import islice
        loader = DataLoader(data, 12, sampler=DistributedSampler(data))
        def run():
            for epoch, stop in [(0, 1), (0, None), (1, 2), (2, 2)]:
                loader.sampler.set_epoch(epoch)
                yield from islice(loader, stop)
        """,
    ),
}


@cpu_only
@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_not_accused(cluster, tmp_path, name):
    count, source = HEALTHY[name]
    _, verdict = verdict_on(cluster, tmp_path, script(data=lines(DATA, source, "batches = run()")))
    assert verdict.outcome == "ok", verdict
    assert len(cluster.state.ranks[0].noted(Epoch)) == count
    assert "coverage of the data in the DataLoader" in " ".join(verdict.checked)


@cpu_only
def test_ten_million_rows_cost_a_few_kilobytes(cluster, tmp_path):
    source = """
        class Huge(td.Dataset):
            def __init__(self):
                self.keys = range(10**7)
            def __len__(self):
                return 10**7
            def __getitems__(self, rows):
                return [data[(row + rank) % 96] for row in rows[:4]]
        parts = [range(start, start + 250_000) for start in range(0, 5 * 10**6, 250_000)]
        batches = DataLoader(Huge(), batch_sampler=parts[:: 1 - 2 * rank])
    """
    _, verdict = verdict_on(cluster, tmp_path, script(data=lines(DATA, source)))
    assert "10,000,000 rows, of which only about 5,000,000 are distinct" in verdict.summary
    assert sum(len(note.sampled) for note in cluster.state.ranks[0].noted(Epoch)) < 5000


@cpu_only
def test_features_are_told_the_rows_of_each_batch_in_spite_of_prefetching(cluster, tmp_path):
    source = """
        Runtime = os.sys.modules["nbdist.rank.core.runtime"].Runtime
        told = []
        class Listener:
            batch_drawn = told.append
        Runtime.current.listeners["batch_drawn"].append(Listener())
        loader = DataLoader(range(22), 4, True, num_workers=1, persistent_workers=True)
        for count in (2, 6):
            for _, batch in zip(range(count), loader):
                assert batch.tolist() == told[-1]
        batches = []
    """
    _, verdict = verdict_on(cluster, tmp_path, script(data=source), nproc=1)
    assert (verdict.outcome, cluster.eval("len(told)")) == ("ok", [8]), verdict
