"""Jobs that start their ranks with no launcher."""

from tests.integration.jobs.test_launchers import run, start
from tests.ports import free_port
from tests.support import marked_line


def test_spawned_ranks_are_stepped_kept_when_they_fail_and_restarted(folder, device):
    with start("python spawn.py --fault crash", device) as cluster:
        cluster.step("first_backward")
        assert cluster.spec.device == device
        assert cluster.eval("rank, step") == [(0, 0), (1, 0)]
        replies = cluster.execute("print('from a cell')").replies
        assert replies[1].output.lines() == ["from a cell"]
        cluster.resume()
        verdict = cluster.why()
        assert (verdict.ranks, verdict.location.line) == ([1], marked_line("train.py"))
        assert cluster.eval("step", [1]) == [1]
        assert (folder / "parent.txt").read_text() == "started\n"

        script = folder / "train.py"
        script.write_text(script.read_text().replace('raise ValueError("bad row")', "pass"))
        cluster.restart()
        cluster.resume()
        assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
        printed = sorted(cluster.state.job.output.lines())
        assert printed == ["trained on rank 0", "trained on rank 1"]


def test_a_spawn_that_the_source_does_not_show_is_noticed_as_it_happens(folder):
    (folder / "hidden.py").write_text("import runpy\nrunpy.run_path('spawn.py', None, __name__)\n")
    verdict, printed = run("-n", 1, "hidden.py", "--fault", "early")
    assert "hidden.py spawns its own ranks" in printed
    assert verdict["summary"] == "Rank 1 raised KeyError: 'before the group'"


def test_a_shell_loop_is_freed_from_a_deadlock(folder):
    store = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()}"
    line = (
        f"export {store} WORLD_SIZE=2; for i in 0 1; do RANK=$i python train.py --fault skip & done"
    )
    with start(line) as cluster:
        cluster.resume()
        assert (cluster.why().outcome, cluster.why().cause) == ("hung", "collective-mismatch")
        cluster.interrupt()
        cluster.execute("total = torch.ones(1); dist.all_reduce(total)")
        assert cluster.eval("total.item()") == [2, 2]


def test_a_server_with_a_group_of_its_own_is_left_running_for_the_training(folder):
    server = (
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "open('ready', 'w').close()\n"
        "print('served', open('request').read(), flush=True)\n"
        "open('reply', 'w').close()\n"
    )
    (folder / "server.py").write_text(server)
    (folder / "client.py").write_text(
        "with open('request', 'w') as f: f.write('it')\nopen('reply')"
    )
    line = "mkfifo ready request reply; python server.py & cat ready; torchrun client.py; wait"
    verdict, printed = run(line)
    assert verdict["outcome"] == "ok"
    assert "served it" in printed
    assert "is no longer watched" in printed
