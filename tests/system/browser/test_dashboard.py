import re
import shutil
from pathlib import Path

import ipykernel
import pytest

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.browser

TUTORIALS = Path(__file__).parents[3] / "notebooks"
in_both_front_ends = pytest.mark.parametrize(
    "lab", ["JupyterLab", "Notebook 7 in another environment"], indirect=True
)

SCRIPT = """
import os, sys, time
from pathlib import Path
import nbdist

rank = int(os.environ["RANK"])
with nbdist.stage("first"):
    print(f"<b>hello</b> from rank {rank}")
    os.write(2, b"written by C\\n")
    print("10%", "50%", "100%", sep="\\r", file=sys.stderr)
with nbdist.stage("gated"):
    while not Path("gate").exists():
        time.sleep(0.05)
with nbdist.stage("flood"):
    for number in range(200_000 * rank):
        print("line", number)
with nbdist.stage("fatal"):
    if rank == 1:
        raise ValueError("<i>bad</i> batch")
"""


def write_gated_script(lab):
    (lab.folder / "script.py").write_text(SCRIPT)
    (lab.folder / "gate").unlink(missing_ok=True)  # the tests share the folder


def stage_cells(view, stage):
    return view.locator(f'td[data-stage="{stage}"]')


def plotted(lab):
    return lab.dashboard.locator(".js-plotly-plot").evaluate("plot => plot.data.map(d => d.y)")


def test_clicking_step_in_the_tutorial_moves_the_grid_and_the_plot(lab):
    shutil.copytree(TUTORIALS, lab.folder, dirs_exist_ok=True)
    lab.open("01_step_through.ipynb")
    lab.run("%load_ext", "%dist_launch")
    expect(lab.dashboard).to_contain_text("PAUSED before the first line")
    expect(stage_cells(lab.dashboard, "init_process_group")).to_have_text(["·", "·"])

    lab.click("Step")
    expect(stage_cells(lab.dashboard, "init_process_group")).to_contain_text(["✓", "✓"])
    expect(lab.dashboard.locator(".annotation")).to_have_text(["init"])
    expect(stage_cells(lab.dashboard, "model_load")).to_have_text(["·", "·"])
    before = plotted(lab)

    lab.click("Step")
    expect(stage_cells(lab.dashboard, "model_load")).to_contain_text(["✓", "✓"])
    expect(lab.dashboard).to_contain_text("GPT2LMHeadModel")
    expect(lab.dashboard.locator(".annotation")).to_have_text(["init", "load"])
    lab.page.wait_for_function(
        "before => JSON.stringify(document.querySelector('.js-plotly-plot').data.map(d => d.y))"
        " != JSON.stringify(before)",
        arg=before,
    )
    assert len(before) == 2

    lab.click("Stop")
    expect(lab.dashboard.locator("button:enabled:visible")).to_have_text(["Restart"])
    lab.click("Restart")
    expect(lab.dashboard).to_contain_text("PAUSED before the first line")

    lab.restart_kernel()
    expect(lab.page.get_by_text("Not live").locator("visible=true")).to_have_count(1)
    expect(lab.page.locator(".nbdist button:visible")).to_have_count(0)


@in_both_front_ends
def test_a_run_from_its_first_click_to_its_saved_notebook(lab):
    write_gated_script(lab)
    launch = "%load_ext nbdist\n%dist_launch -n 2 --device cpu script.py"
    lab.create("run.ipynb", launch, "%dist_step gated", "%dist_step fatal", "%%dist -r 1\nrnak")
    lab.run("%dist_launch")
    board, step = lab.dashboard, lab.dashboard.get_by_role("button", name="Step")

    step.dblclick(delay=100)
    expect(board).to_contain_text("PAUSED after first")
    expect(lab.saved_copy).to_be_hidden()
    check_the_output(board)
    assert "PAUSED after first" in board.inner_text(), "the double click stepped twice"

    lab.start("%dist_step gated")
    expect(board).to_contain_text("use the kernel's interrupt")
    expect(board.locator("button:enabled")).to_have_count(0)
    expect(board.locator("td.now")).to_contain_text(["script.py:13"] * 2)
    # The page's first change: it would hold back a later one until the kernel had taken that.
    board.get_by_label("Filter the lines").fill("hello")
    lab.save()
    lab.page.reload()  # and the cell still keeps the kernel busy
    if ipykernel.version_info >= (7,):
        expect(board.locator(".status")).to_contain_text("RUNNING in gated")
        expect(board.locator(".annotation")).to_have_text(["first"])
        expect(lab.saved_copy).to_be_hidden()
    else:
        expect(lab.saved_copy.get_by_text("Not live: a snapshot from")).to_be_visible()
    (lab.folder / "gate").touch()
    expect(board).to_contain_text("PAUSED after gated")

    board.get_by_text("Stacks", exact=True).click()
    expect(board.locator('[data-slot="stacks"]')).to_contain_text("script.py")

    board.get_by_text("Output", exact=True).click()
    expect(board.get_by_label("Filter the lines")).to_have_value("hello")
    check_the_filters(board)

    lab.click("Step")
    expect(board).to_contain_text("PAUSED after flood")
    board.get_by_label("Filter the lines").fill("line 198500")  # only the kernel has that one
    expect(board.locator(".excerpt pre")).to_have_text("line 198500")
    board.get_by_label("Filter the lines").clear()
    expect(board.locator(".excerpt").last).to_contain_text("line 199999")

    lab.run("%dist_step fatal", "rnak")
    expect(board).to_contain_text("ValueError: <i>bad</i> batch")
    crash, typo = (lab.page.locator(".jp-CodeCell .jp-OutputArea").nth(cell) for cell in (2, 3))
    expect(crash.locator(".verdict, .situation").first).to_have_class("verdict")
    expect(board.locator(".verdict, details.situation").first).to_have_class("verdict")
    expect(typo).to_contain_text("NameError")
    expect(typo).not_to_contain_text("ValueError")

    lab.click("Stop")
    expect(board.locator(".status")).to_contain_text("STOPPED after it failed in fatal")
    lab.save()
    lab.end_kernels()
    lab.open("run.ipynb")
    oldest_copy = lab.page.locator("[data-nbdist-copy]").first  # the reload kept it from updates
    expect(oldest_copy.get_by_text("Not live: a snapshot from")).to_be_visible()
    expect(stage_cells(lab.saved_copy, "fatal").last).to_have_text("✗")
    expect(lab.saved_copy.get_by_role("img")).to_be_visible()
    dead_widget = lab.page.get_by_text("model not found")
    expect(dead_widget).to_have_count(1)
    expect(dead_widget).to_be_hidden()


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="needs ipykernel 7")
def test_a_reloaded_page_that_gives_up_on_its_first_request_still_gets_the_dashboard(lab):
    write_gated_script(lab)
    slow_link = "import ipywidgets; ipywidgets.Widget._handle_control_comm_msg = lambda _: None"
    launch = "%load_ext nbdist\n%dist_launch -n 2 --device cpu script.py"
    lab.create("slow.ipynb", slow_link, launch, "%dist_step gated")
    lab.run("ipywidgets", "%dist_launch")
    lab.start("%dist_step gated")
    expect(lab.dashboard).to_contain_text("RUNNING in gated")
    lab.save()
    lab.page.reload()
    expect(lab.dashboard).to_contain_text("RUNNING in gated")
    (lab.folder / "gate").touch()
    expect(lab.dashboard).to_contain_text("PAUSED after gated")


def check_the_output(board):
    board.get_by_text("Output", exact=True).click()
    texts = board.locator(".excerpt pre")
    expect(texts).to_contain_text(["<b>hello</b> from rank 0", "<b>hello</b> from rank 1"])
    expect(texts.first).to_contain_text("written by C")
    expect(texts.first).to_contain_text("100%")
    expect(texts.first).not_to_contain_text("50%")


def check_the_filters(board):
    texts = board.locator(".excerpt pre")
    board.get_by_label("Show only this rank").fill("1")
    board.get_by_label("Filter the lines").fill("HELLO")
    expect(texts).to_have_text("<b>hello</b> from rank 1")
    board.get_by_label("Show only this rank").clear()
    board.get_by_label("Filter the lines").clear()


STEPPED = """\
import os
import torch

rank = int(os.environ["RANK"])
api_key = "hunter2-9f8e7d6c5b4a"

def scale(batch):
    label = "<img src=x>"
    batch = batch * (rank + 1)
    return batch

for step in range(3):
    scaled = scale(torch.arange(4.0))

def log(value):
    torch.distributed.all_reduce(value)

torch.distributed.init_process_group("gloo")
if rank == 0:
    log(scaled)
torch.distributed.barrier()
"""


@in_both_front_ends
def test_a_breakpoint_a_variable_that_differs_and_a_hang_that_is_freed(lab):
    (lab.folder / "stepped.py").write_text(STEPPED)
    launch = "%dist_launch -n 2 --device cpu stepped.py"
    lab.create("source.ipynb", "%load_ext nbdist", launch, "%dist_why\n%dist_report hang.md")
    lab.run("%load_ext", "%dist_launch")
    pane = lab.dashboard.locator(".source")
    pane.locator("summary").click()

    def line(number):
        return pane.locator(f'[data-line="{number}"]')

    def variable(name):
        return pane.locator(f'[data-variable="{name}"] td')

    line(6).locator(".gutter").click()
    expect(pane).to_contain_text("stepped.py:6 has no code to stop at; try stepped.py:7")
    line(9).locator(".gutter").click()
    expect(line(9)).to_have_attribute("data-breakpoint", "Breakpoint 1 at stepped.py:9")
    lab.click("Continue")
    expect(line(9)).to_have_attribute("data-ranks", "ranks 0-1")
    expect(variable("batch")).to_have_text(["[4] float32, 0 to 3 on cpu"])
    expect(variable("label")).to_have_text(["'<img src=x>'"])

    lab.click("Next")
    expect(line(10)).to_have_attribute("data-ranks", "ranks 0-1")
    expect(variable("batch")).to_have_text(
        ["rank 0", "[4] float32, 0 to 3 on cpu", "rank 1", "[4] float32, 0 to 6 on cpu"]
    )
    expect(pane.locator("tr").first).to_have_attribute("data-variable", "batch")

    pane.locator("[data-frame]", has_text="<module>").click()
    expect(line(13)).to_have_attribute("data-ranks", "ranks 0-1")
    expect(variable("api_key")).to_have_count(1)
    assert "hunter2" not in lab.page.content()
    expect(pane.locator("img")).to_have_count(0)

    line(9).locator(".gutter").click()
    expect(pane.locator("[data-breakpoint]")).to_have_count(0)
    lab.click("Continue")
    check_the_hang(lab)


WATCH_THE_WAITS = """slot => {
    window.waits = [];
    const keep = () => window.waits.push(slot.textContent);
    keep();
    new MutationObserver(keep).observe(slot, { childList: true });
}"""


def check_the_hang(lab):
    board, status = lab.dashboard, lab.dashboard.locator(".status")
    waits = board.locator('[data-slot="waits"]')
    expect(status).to_contain_text("HUNG")
    expect(board.locator(".verdict")).to_contain_text("its if on the rank at stepped.py:19")
    expect(waits).to_contain_text(
        re.compile(r"Rank 0 has waited .* all_reduce #1 at stepped.py:16")
    )
    expect(waits).to_contain_text(re.compile(r"Rank 1 has waited .* barrier #1 at stepped.py:21"))

    waits.evaluate(WATCH_THE_WAITS)
    board.get_by_text("Stacks", exact=True).click()
    expect(board.locator('[data-slot="stacks"]')).to_contain_text("stepped.py:16")
    shown = [re.findall(r"has waited ([\d.]+) s", w) for w in lab.page.evaluate("window.waits")]
    for rank in (0, 1):
        seconds = [float(both[rank]) for both in shown]
        assert seconds == sorted(seconds)

    lab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
    size = lab.page.viewport_size
    lab.page.set_viewport_size({**size, "width": 560})
    now = board.locator("td.now").first
    now.evaluate("cell => cell.closest('table').scrollIntoView({ block: 'center' })")
    expect(now).to_be_in_viewport(ratio=0.99)
    expect(board.locator(".verdict .chips")).to_be_in_viewport(ratio=0.99)
    lab.page.set_viewport_size(size)

    lab.click("Interrupt")
    expect(board.locator(".chips")).to_contain_text("freed")
    expect(board.locator(".top button:enabled")).to_have_text(["Restart", "Stop"])
    lab.run("%dist_why")
    why = lab.page.locator(".jp-CodeCell").last.locator(".chips")
    expect(why).to_contain_text(re.compile("collective-mismatch.*freed"))
    assert re.search("collective-mismatch.*freed", (lab.folder / "hang.md").read_text())

    lab.click("Stop")
    expect(status).to_contain_text("STOPPED after it hung")
    expect(board.locator(".top button:enabled")).to_have_text(["Restart"])
