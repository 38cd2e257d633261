"""A script finds things as it would under its own launcher."""

from pathlib import Path

import pytest

from nbdist.launching import LaunchOptions, resolve
from tests.support import cpu_only, write_script


def lines(cluster, rank=0):
    return cluster.state.ranks[rank].output.lines()


@cpu_only
def test_a_script_is_main_on_the_main_thread(start, tmp_path):
    write_script(tmp_path, "value = 7", "beside.py")
    cluster = start(
        """
        import threading, beside
        facts = __name__, sys.argv[1:], sys.path[0], os.getcwd(), __file__, beside.value
        on_main = threading.current_thread() is threading.main_thread()
        """,
        "--name",
        "a b",
    )
    cluster.resume()
    script = str(tmp_path / "train.py")
    expected = "__main__", ["--name", "a b"], str(tmp_path), str(Path.cwd()), script, 7
    assert cluster.eval("facts, on_main") == [(expected, True)] * 2


@cpu_only
def test_a_module_and_a_cell_run_too(shared_cluster, tmp_path, monkeypatch):
    folder = tmp_path / "données à part"
    (folder / "package").mkdir(parents=True)
    write_script(folder / "package", "import sys; print(__name__, sys.argv[1:]); 1 / 0", "job.py")
    monkeypatch.chdir(folder)
    options = LaunchOptions(nproc=1, device="cpu", warm=False)
    shared_cluster.restart(spec=resolve("-m package.job --x", options))
    shared_cluster.resume()
    assert lines(shared_cluster) == ["__main__ ['--x']"]
    assert shared_cluster.why().location.file == str(folder / "package" / "job.py")
    shared_cluster.restart(spec=resolve("", options, cell="print(__name__)\nraise KeyError"))
    shared_cluster.resume()
    assert (lines(shared_cluster), shared_cluster.why().location.line) == (["__main__"], 2)


def test_workers_and_forks_are_not_ranks(start):
    cluster = start("""
        import subprocess
        if os.fork() == 0:
            sys.exit(5)
        forked = os.waitstatus_to_exitcode(os.wait()[1])
        print()  # at the child's exit, a library may have left a line unfinished
        dist.init_process_group(backend)
        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 4
            def __getitem__(self, index):
                with nbdist.stage("in a worker"), torch.no_grad():
                    return nn.Linear(1, 1)(torch.ones(1))
        print(len(list(torch.utils.data.DataLoader(Rows(), num_workers=2))))
        subprocess.run([sys.executable, "-c", "print('child')"])
        print(forked)
    """)
    cluster.resume()
    assert (cluster.why().outcome, cluster.why().stages) == ("ok", ["init_process_group"])
    assert lines(cluster, 1)[-3:] == ["4", "child", "5"]


@cpu_only
def test_finishing_does_what_an_exit_would(start, tmp_path):
    cluster = start(
        """
        import atexit, threading
        never_closed = open(sys.argv[1], "w")
        threading.Timer(0.3, never_closed.write, ["thread "]).start()
        atexit.register(never_closed.write, "atexit")
        """,
        tmp_path / "result",
        nproc=1,
    )
    cluster.resume()
    assert (tmp_path / "result").read_text() == "thread atexit"


def test_a_group_can_be_destroyed_and_made_again(start):
    cluster = start("""
        for _ in range(3):
            dist.init_process_group(backend)
            dist.all_reduce(total := torch.ones((), device=device))
            dist.destroy_process_group()
    """)
    cluster.resume()
    assert (cluster.why().outcome, cluster.eval("total")) == ("ok", [2, 2])


@cpu_only
def test_output_is_whole_on_disk_and_bounded_in_the_kernel(start):
    cluster = start(
        r"""
        os.write(1, b"\xff\xfe bytes\n")
        print("x" * 100_000_000)
        for n in range(30_000):
            print(n)
        for percent in (10, 50, 100):
            print(f"\r{percent}%", end="")
        """,
        nproc=1,
    )
    cluster.resume()
    assert lines(cluster)[-2:] == ["29999", "100%"]
    assert sum(map(len, lines(cluster))) < 100_000
    log = Path(cluster.state.ranks[0].log).read_bytes()
    assert log.startswith(b"\xff\xfe bytes\nxxx")
    assert log.count(b"\n") == 30_002


@cpu_only
def test_input_fails_at_once_instead_of_hanging(start):
    cluster = start("input('Overwrite? ')", nproc=1)
    cluster.resume()
    assert cluster.state.ranks[0].failure.error.type == "EOFError"


@cpu_only
def test_a_script_may_install_its_own_signal_handlers(start):
    cluster = start(
        """
        import signal
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: print("mine"))
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(1000)
        """,
        nproc=1,
    )
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: state.ranks[0].output.lines())
    cluster.interrupt()
    assert (cluster.state.status, lines(cluster)) == ("paused", ["mine"])


@pytest.mark.exhaustive
def test_torch_compile_runs_through_the_hooks(start):
    cluster = start("""
        dist.init_process_group(backend)
        model = torch.compile(DDP(nn.Linear(4, 2).to(device)), backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters())
        @torch.compile(backend="aot_eager")
        def update(loss):
            loss.backward()
            dist.all_reduce(loss.detach())
            optimizer.step()
        for step in range(3):
            update(model(torch.randn(3, 4, device=device)).sum())
    """)
    cluster.step("first_forward")
    cluster.resume()
    assert (cluster.why().outcome, cluster.state.notices) == ("ok", [])
    assert cluster.why().stages[-3:] == ["first_forward", "first_backward", "optimizer_step"]
    assert [rank.step for rank in cluster.state.ranks] == [3, 3]
