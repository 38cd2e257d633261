"""The timeline's numbers are the script's own, and its times name the slow rank."""

import pytest

import nbdist
from nbdist.api.cluster import handle_for
from nbdist.views.timeline.summary import summary_text
from tests.integration.silent.scripts import script, verdict_on
from tests.support import cpu_only, marked_line, relaunch, write_script

KEYS = {"step", "rank", "loss", "grad_norm", "lr", "seconds", "data_seconds", "wait_seconds"}
ROWS = """
    features, targets = torch.randn(240, 12).split(8, 1)
    targets[171] = 100
    data = TensorDataset(features, targets)
    batches = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
"""


def rows_of(cluster, rank):
    return [row for row in handle_for(cluster).timeline().rows if row["rank"] == rank]


@pytest.mark.parametrize("clipped", [False, True])
def test_the_rows_are_the_scripts_numbers_without_the_scalers_factor(cluster, tmp_path, clipped):
    source = script(
        steps=12,
        before="""
            scaler = torch.amp.GradScaler(device.type)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
            seen, total = [], 0
        """,
        prepare="",
        backward="scaler.scale(loss).backward(); total += loss.item(); loss.data.zero_()",
        update=f"""
            if step % 2:
                scaler.unscale_(optimizer)
                norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm().item()
                if {clipped}: nn.utils.clip_grad_norm_(net.parameters(), 0.01)
                seen.append((total, norm, scheduler.get_last_lr()[0]))
                scaler.step(optimizer); scaler.update(); scheduler.step(); optimizer.zero_grad()
                total = 0
        """,
    )
    verdict_on(cluster, tmp_path, source)
    for rank, seen in enumerate(cluster.eval("seen")):
        rows = rows_of(cluster, rank)
        assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
        for row, numbers in zip(rows, seen, strict=True):
            assert (row["loss"], row["grad_norm"], row["lr"]) == pytest.approx(numbers, rel=1e-4)
            assert None not in [row[key] for key in (*KEYS, "peak_bytes")]
            parts = [value for key, value in row.items() if key.endswith("_seconds")]
            assert sum(parts) == pytest.approx(row["seconds"])


@cpu_only
def test_a_closures_backward_belongs_to_its_step(cluster, tmp_path):
    closure = """
        def closure():
            F.mse_loss(model(x), y).backward()
            norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.01).item())
    """
    parts = {"forward": closure, "backward": "", "update": "optimizer.step(closure)"}
    verdict_on(cluster, tmp_path, script(before="norms = []", **parts))
    assert [row["grad_norm"] for row in rows_of(cluster, 0)] == cluster.eval("norms")[0]


def test_a_spike_names_its_step_rank_and_rows_and_the_report_shows_it(cluster, tmp_path):
    after = f"""
        if step == 9:
            net.eval()
            with torch.no_grad(): net(x)
            net.train()
            torch.save(net.state_dict(), f"{tmp_path}/{{rank}}.pt")
    """
    _, verdict = verdict_on(cluster, tmp_path, script(data=ROWS, after=after))
    spike = handle_for(cluster).timeline().spikes[0]
    assert (spike["step"], spike["rank"], spike["samples"]) == (22, 1, [169, 171, 173, 175])
    assert list(cluster.state.steps.marks) == [(10, "eval"), (10, "save")]
    assert verdict.outcome == "ok"
    page = nbdist.report(tmp_path / "run.html", handle_for(cluster)).read_text()
    assert "rows 169, 171, 173, 175" in page
    assert 'alt="Gradient norm by step"' in page


def test_a_slow_rank_is_named_with_its_phase_and_line(cluster, tmp_path):
    prepare = "optimizer.zero_grad()\nif rank == 1:\n    time.sleep(0.15)  # <- here"
    source = script(steps=18, before="import time", prepare=prepare)
    path, verdict = verdict_on(cluster, tmp_path, source)
    (slow,) = verdict.also
    assert (verdict.outcome, slow.cause, slow.ranks) == ("ok", "straggler", [1])
    assert slow.location.line == marked_line(path)
    assert "before the forward" in slow.summary
    assert all(row["data_seconds"] > 0.1 for row in rows_of(cluster, 1)[3:])


@cpu_only
def test_a_pause_is_no_part_of_a_step_and_a_resumed_trainer_keeps_its_numbers(cluster, tmp_path):
    source = script(
        before="""
            import time, types
            began = 0
            class Trainer:
                state = types.SimpleNamespace(global_step=500)
                def step(self): optimizer.step()
        """,
        update="began = time.perf_counter() if step == 1 else began; Trainer().step()",
    )
    relaunch(cluster, write_script(tmp_path, source))
    cluster.resume(until_step=2)
    cluster.execute("time.sleep(0.3)")
    cluster.resume()
    until_now = cluster.eval("time.perf_counter() - began", [0])[0]
    third = rows_of(cluster, 0)[2]
    assert (third["step"], third["trainer_step"]) == (3, 503)
    assert "its step 501" in summary_text(cluster.state)
    assert third["seconds"] < until_now - 0.3
