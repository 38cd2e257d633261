import numpy
import pytest

import nbdist
from nbdist.operations.pdb_prompt import converse_with_pdb
from nbdist.views.cells import cell_bundles
from nbdist.views.stacks import stacks_text
from tests.integration.stepping.conftest import TRAINING
from tests.support import cpu_only


@pytest.mark.exhaustive
def test_an_assignment_to_a_functions_variable_sticks(start):
    cluster = start(TRAINING, 1)
    cluster.step("first_forward")
    cluster.execute("scale = 2.0 + rank; fresh = [scale * n for n in (1, 2)]")
    assert cluster.eval("fresh") == [[2.0, 4.0], [3.0, 6.0]]
    cluster.resume()
    assert [rank.output.lines() for rank in cluster.state.ranks] == [["scale 2.0"], ["scale 3.0"]]


def test_a_cells_collective_and_forward_do_not_disturb_the_script(start):
    cluster = start(TRAINING, 2)
    cluster.step("distribute")
    cluster.execute("bare(torch.ones(4, device=device))")
    code = "t = torch.tensor(rank + 1, device=device); dist.all_reduce(t); t"
    assert cluster.eval(code) == [3, 3]
    cluster.step()
    assert cluster.state.ranks[0].stages[-1].facts["inputs"] == "[3, 4] float32"
    assert cluster.eval("_stage.output.shape, _stage.name") == [((3, 2), "first_forward")] * 2
    cluster.resume()
    assert cluster.why().outcome == "ok"


def test_values_cross_in_both_directions(start):
    cluster = start("")
    value = {"a": (1, [2.5, None]), 3: {b"x"}, "big": 10**30}
    cluster.push(value=value)
    cluster.push([1], value="only here")
    assert cluster.eval("value") == [value, "only here"]
    cluster.resume()
    (array,) = cluster.eval("torch.arange(4, device=device).bfloat16().view(2, 2)", [1])
    numpy.testing.assert_array_equal(array, [[0, 1], [2, 3]])
    with pytest.raises(nbdist.RankError, match="a Linear cannot be brought into the notebook"):
        cluster.eval("nn.Linear(1, 1)")


@cpu_only
def test_identical_output_folds_and_rich_values_are_shown(start):
    cluster = start("", nproc=3)
    cluster.resume()
    request = cluster.execute("print('same'); os.system('echo native'); rank == 2")
    assert list(cell_bundles(request)) == [
        {"text/plain": "[ranks 0-1]\nsame\nnative\nFalse\n[rank 2]\nsame\nnative\nTrue"}
    ]
    rich = "class Rich:\n  __repr__ = _repr_html_ = lambda self: '<b>'\ndisplay(Rich())"
    assert list(cell_bundles(cluster.execute(rich)))[1] == {"text/plain": "<b>", "text/html": "<b>"}


def test_a_failed_rank_stays_in_its_frame_and_its_peer_stays_alive(start):
    cluster = start("""
        dist.init_process_group(backend)
        def divide(by):
            return 1 / by
        divide(1 - rank)
        dist.barrier()
    """)
    cluster.resume()
    assert cluster.state.ranks[1].where.code == "return 1 / by"
    assert cluster.eval("by", [1]) == [0]
    typo = cluster.execute("try:\n    bye\nexcept NameError:\n    {}[0]", [1]).errors[1]
    assert (typo.type, typo.cause.type, typo.cause.cause) == ("KeyError", "NameError", None)
    assert cluster.eval("rank", [0]) == [0]


def test_a_breakpoint_pauses_one_rank_and_pdb_walks_it_on(start, monkeypatch, capsys):
    cluster = start("""
        dist.init_process_group(backend)
        def work(x):
            if rank == 1:
                breakpoint()
            x += 1
            x *= 10
            return x
        result = work(4)
        dist.barrier()
    """)
    cluster.resume()
    assert cluster.state.ranks[1].pause.reason == "breakpoint"
    typed = iter(["p x * 111", "next", "next", "p x * 111", "up", "where", "q"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    converse_with_pdb(cluster, 1)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("444", "555", "-> x *= 10", "-> result = work(4)"))
    assert "nbdist/rank" not in shown
    cluster.resume()
    assert cluster.eval("result") == [50, 50]


@cpu_only
def test_pdb_after_a_failure_inspects_but_does_not_move(start, monkeypatch, capsys):
    cluster = start("def f(n):\n    raise ValueError\nf(6)", nproc=1)
    cluster.resume()
    typed = iter(["p n * 7", "next", "c"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    converse_with_pdb(cluster, 0)
    shown = capsys.readouterr().out
    assert "42" in shown
    assert "cannot continue from here" in shown


@pytest.mark.exhaustive
def test_stacks_merge_even_while_native_code_holds_the_gil(start):
    cluster = start("""
        import ctypes
        dist.init_process_group(backend)
        def main():
            if rank == 1:
                print("holding")
                while True: ctypes.PyDLL(None).sleep(1000)
            dist.barrier()
        main()
    """)
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: any(wait.call.op == "barrier" for wait in state.waits))
    cluster.wait_for(lambda state: state.ranks[1].output.lines())
    tree = stacks_text(cluster.stacks())
    assert tree.count("in <module>:  main()") == 1
    assert tree.index("─ rank 0") < tree.index("dist.barrier()") < tree.index("─ rank 1")
    assert "PyDLL" in tree.partition("─ rank 1")[2]


@cpu_only
def test_awkward_values_do_not_take_a_rank_down(start):
    cluster = start("sys.stdout.close()", nproc=1)
    cluster.resume()
    (huge,) = cluster.execute("'x' * 10**7").replies[0].displays
    assert len(huge["text/plain"]) < 10**5
    broken = "class Broken:\n  def __repr__(self): raise KeyError('no')\nBroken()"
    assert cluster.execute(broken).errors[0].type == "KeyError"
    assert cluster.execute("sys.exit(3)").errors[0].type == "SystemExit"
    assert cluster.execute("1 +").errors[0].type == "SyntaxError"
    assert cluster.execute("print('still here')").replies[0].output.lines() == ["still here"]


@cpu_only
def test_a_repr_that_never_returns_ends_with_an_interrupt(start):
    cluster = start("kept = 7")
    cluster.resume()

    def interrupt_once_inside(request):
        if all(reply.output.lines() for reply in request.replies.values()):
            raise KeyboardInterrupt

    endless = "class Endless:\n  def __repr__(self):\n    print('in')\n    while True: pass\n"
    with pytest.raises(KeyboardInterrupt):
        cluster.execute(endless + "Endless()", progress=interrupt_once_inside)
    assert cluster.eval("kept") == [7, 7]
