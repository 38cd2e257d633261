"""Races on files, on the day that they bite and on the day that they do not."""

import pytest

from tests.integration.files.cases import Fault, check_fault_and_fix, run
from tests.support import cases_on_devices, cpu_only

BARRIER = ("# a barrier belongs here", "dist.barrier()")


def write_then_read(order, write, read, **more):
    """The ranks take their turns in this order, until the cure takes that choice away."""
    writers_turn, readers_turn = order.index("w"), order.index("r")
    unordered = f"if rank == 1: take_turn({readers_turn})"
    body = f"""
        if rank == 0:
            take_turn({writers_turn})
            {write}
            end_turn()
        {unordered}
        try:
            {read}  # <- here
        finally:
            end_turn()
    """
    cure = (unordered, "end_turn(); dist.barrier()")
    return Fault(body, "barrier", cure, (1,), **more)


SAVE, LOAD = "torch.save(build().state_dict(), path)", "torch.load(path)"
MERGE = """
    take_turn(rank)
    (out / f"part-{{rank}}.json").write_text("[1]")
    # a barrier belongs here
    if rank == 0:
        parts = {}  # <- here
        merged = [json.loads((out / part).read_text()) for part in parts]
    end_turn()
"""
MERGE_CURE = (
    "# a barrier belongs here",
    "end_turn(); dist.barrier()",
)

RACES = {
    "a load that comes in time": write_then_read("wr", SAVE, LOAD),
    "a load that comes too early": write_then_read("rw", SAVE, LOAD, outcome="failed"),
    "safetensors": write_then_read(
        "rw",
        "safetensors.torch.save_file(build().state_dict(), path)",
        "safetensors.torch.load_file(path)",
        outcome="failed",
    ),
    "an atomic write": write_then_read(
        "wr", "torch.save(1, out / 'new'); os.replace(out / 'new', path)", LOAD
    ),
    "a load that is skipped": write_then_read("rw", SAVE, f"path.exists() and {LOAD}"),
    "an assertion": write_then_read("rw", SAVE, "assert path.exists()", outcome="failed"),
    "a folder from rank 0": write_then_read(
        "wr", "os.makedirs(out / 'run', exist_ok=True)", "torch.save(1, out / f'run/{rank}.pt')"
    ),
    "a merge by glob": Fault(
        MERGE.format("out.glob('part-*')"), "barrier between", MERGE_CURE, (0,)
    ),
    "a merge by listdir": Fault(
        MERGE.format("[name for name in os.listdir(out) if 'part' in name]"),
        "barrier between",
        MERGE_CURE,
        (0,),
    ),
    "a broadcast from the reader orders nothing": Fault(
        """
        (out / f"part-{rank}").write_text("1"); end_turn()
        dist.broadcast(torch.ones(1, device=device), 0)
        if rank == 0:
            take_turn(2)
            (out / "part-1").read_text()  # <- here
        """,
        "barrier between",
        ("dist.broadcast(torch.ones(1, device=device), 0)", "dist.barrier()"),
        (0,),
    ),
    "a barrier of other ranks": Fault(
        """
        pair = dist.new_group([0, 1])
        if rank == 0:
            torch.save(1, path); end_turn()
        if rank < 2: dist.barrier(pair)
        take_turn(1)
        torch.load(path)  # <- here
        """,
        "barrier between",
        ("if rank < 2: dist.barrier(pair)", "dist.barrier()"),
        (2,),
        nproc=3,
    ),
    "each of three ranks saves one file": Fault(
        """
        take_turn(rank)
        torch.save(1, path)  # <- here
        end_turn()
        """,
        "on rank 0 only",
        ("torch.save(1, path)", "if rank == 0: torch.save(1, path)"),
        (0, 1, 2),
        nproc=3,
    ),
    "a file that is still open": Fault(
        """
        if rank == 0:
            file = open(out / "plan.json", "w")
            json.dump([1], file)
        dist.barrier()
        if rank == 1:
            try:
                json.load(open(out / "plan.json"))  # <- here
            finally:
                end_turn()
        take_turn(1)  # the end of the script closes the file
        """,
        "Close the file",
        ("dump([1], file)", "dump([1], file); file.close()"),
        (1,),
        "failed",
    ),
    "a late rank skips the barrier": Fault(
        """
        take_turn(rank)
        missing = not path.exists()  # <- here
        if missing:
            if rank == 0:
                torch.save(1, path); end_turn()
            dist.barrier()
        dist.all_reduce(torch.ones(1, device=device))
        """,
        "barrier between",
        (
            "take_turn(rank)\n        missing = not path.exists()",
            "missing = not path.exists(); dist.barrier()",
        ),
        (1,),
        "hung",
    ),
    "every rank saves": Fault(
        "torch.save(build().state_dict(), path)  # <- here",
        "on rank 0 only",
        ("torch.save", "if rank == 0: torch.save"),
    ),
    "every rank makes a folder that is missing": Fault(
        """
        take_turn(rank)
        if not os.path.exists(out / "run"):  # <- here
            os.makedirs(out / "run")
        end_turn()
        """,
        "exist_ok=True",
        ('makedirs(out / "run")', 'makedirs(out / "run", exist_ok=True)'),
    ),
    "every rank renames": Fault(
        """
        os.makedirs(out / "tmp", exist_ok=True)
        dist.barrier()
        take_turn(rank)
        os.rename(out / "tmp", out / "done")  # <- here
        end_turn()
        """,
        "on rank 0 only",
        ("os.rename", "if rank == 0: os.rename"),
        (1,),
        "failed",
    ),
    "a folder is deleted under a reader": Fault(
        """
        os.makedirs(out / "run", exist_ok=True)
        if rank == 0:
            torch.save(1, out / "run/model.pt")
        dist.barrier()
        torch.load(out / "run/model.pt"); end_turn()  # <- here
        # a barrier belongs here
        if rank == 0:
            take_turn(2)
            shutil.rmtree(out / "run")
        """,
        "barrier between",
        BARRIER,
        (1,),
    ),
}

ORDERED = """
    one = torch.ones(1, device=device)
    def hand_over(name, writer, reader, order):
        if rank == writer:
            torch.save(1, out / name)
        order()
        if rank == reader:
            torch.load(out / name)
    def pass_along():
        if rank > 0:
            dist.recv(one, rank - 1)
        if rank < 2:
            dist.send(one, rank + 1)
    def through_rank_1():
        for group, members in zip(pairs, [(0, 1), (1, 2)]):
            if rank in members:
                dist.all_reduce(one, group=group)
    pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
    hand_over("a", 1, 2, lambda: dist.all_reduce(one))
    hand_over("b", 1, 0, lambda: dist.broadcast(one, 1))
    hand_over("c", 2, 0, lambda: dist.reduce(one, 0))
    hand_over("d", 0, 2, pass_along)
    hand_over("e", 0, 2, through_rank_1)
    hand_over("f", 2, 1, lambda: train(DDP(build().to(device))))
"""
CAREFUL = """
    os.makedirs(out / "run" / str(rank))
    (out / "logs").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.mkdir(out / "plots")
    if not os.path.exists(out / "more"):
        os.makedirs(out / "more", exist_ok=True)
    shutil.rmtree(out / "stale", ignore_errors=True)
    (out / "stale.txt").unlink(missing_ok=True)
    logging.FileHandler(out / "logs/all.log").close()
    with open(out / "logs/all.txt", "a") as log:
        print(rank, file=log)
    torch.save(rank, out / f"shard-{rank}.pt")
    [torch.load(own) for own in glob.glob(f"{out}/shard-{rank}*")]
    [torch.load(out / name) for name in os.listdir(out) if name == f"shard-{rank}.pt"]
    if not (out / "cache").exists():
        torch.save(1, out / f"cache.{rank}")
        os.replace(out / f"cache.{rank}", out / "cache")
    torch.load(out / "cache")
    dist.barrier()

    with filelock.FileLock(out / "data.lock"):
        if not (out / "data").exists():
            (out / "data").write_text("1")
    (out / "data").read_text()
    dist.barrier()

    with open(out / "count.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (out / "count").write_text(str(rank))
    dist.barrier()

    if rank == 0:
        torch.save(1, path)
        (out / "done").touch()
    while not (out / "done").exists():
        time.sleep(0.001)
    torch.load(path)
    dist.barrier()

    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        torch.save(2, path)
        store.set("saved", "1")
    store.wait(["saved"])
    torch.load(path)
"""


@pytest.mark.parametrize(("device", "name"), cases_on_devices(RACES, ["a merge by glob"]))
def test_a_race_is_named_and_its_fix_cures(cluster, tmp_path, name):
    check_fault_and_fix(cluster, tmp_path, RACES[name], "file-race")


@cpu_only
@pytest.mark.parametrize(
    ("body", "nproc"), [(ORDERED, 3), (CAREFUL, 2)], ids=["ordered", "careful"]
)
def test_ranks_that_share_files_safely_are_ok(cluster, tmp_path, body, nproc):
    _, verdict = run(cluster, tmp_path, body, nproc)
    assert verdict.outcome == "ok", verdict
    assert any("checked for races" in sentence for sentence in verdict.checked)


@cpu_only
def test_a_file_that_no_rank_writes_is_the_scripts_mistake(cluster, tmp_path):
    _, verdict = run(cluster, tmp_path, "if rank == 1: torch.load(path)")
    assert (verdict.cause, verdict.ranks) == ("user-error", [1])


@cpu_only
def test_a_race_is_not_blamed_for_an_error_beside_it(cluster, tmp_path):
    _, verdict = run(cluster, tmp_path, "torch.save(1, path)\nint('one')")
    assert [verdict.cause, *(other.cause for other in verdict.also)] == ["user-error", "file-race"]


@cpu_only
def test_wrapped_calls_behave_as_the_native_ones(cluster, tmp_path):
    body = """
        class Holder:
            opener = open
        Holder().opener(__file__).close()
        assert pickle.loads(pickle.dumps([open, os.remove])) == [io.open, os.remove]
        assert os.stat in os.supports_follow_symlinks and os.open in os.supports_dir_fd
        assert open(os.open(__file__, os.O_RDONLY)).read() == open(os.fsencode(__file__)).read()
    """
    _, verdict = run(cluster, tmp_path, body)
    assert verdict.outcome == "ok", verdict


@cpu_only
def test_a_line_that_reads_without_end_reports_little(cluster, tmp_path):
    body = """
        for number in range(2000):
            with contextlib.suppress(OSError):
                open(out / f"sample-{number}")
        torch.save(1, path)
    """
    _, verdict = run(cluster, tmp_path, body)
    assert verdict.cause == "file-race"
    assert cluster.state.version < 2000
