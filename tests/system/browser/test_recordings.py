"""A detached run across a restart of its kernel, and its recording afterwards."""

import pytest

from tests.integration.recording.scripts import TRAIN
from tests.support import run_command, write_script

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.browser


def test_a_detached_run_survives_a_restart_of_the_kernel(lab):
    write_script(lab.folder, TRAIN, "detached.py")
    key = lab.folder / "keys" / "key"
    lab.create(
        "detached.ipynb",
        f"%env NBDIST_KEY_FILE={key}\n%load_ext nbdist",
        "%dist_launch --record a.nbdist --detach --device cpu --env FAULT=endless detached.py",
        "%dist_continue",
        "%dist_open a.nbdist",
        "%%dist -r 1 --up 1\nfault = 'hang'\nstep = 7\nprint('still', 'here')",
        "%dist_stop",
        "%dist_open a.nbdist  # as it ended",
    )
    try:
        lab.run("%load_ext", "%dist_launch")
        lab.start("%dist_continue")
        expect(lab.dashboard).to_contain_text("training, step")
        lab.restart_kernel()

        lab.run("%load_ext", "%dist_open")
        taken_up = lab.page.locator(".jp-Cell", has_text="%dist_open a.nbdist").first
        expect(taken_up).to_contain_text("training, step")
        expect(taken_up).to_contain_text("nbdist stop")
        taken_up.get_by_role("button", name="Interrupt", exact=True).click()
        expect(taken_up).to_contain_text("PAUSED")
        lab.run("%%dist")
        expect(lab.page.get_by_text("still here")).to_be_visible()
        taken_up.get_by_role("button", name="Continue", exact=True).click()
        expect(taken_up).to_contain_text("collective-mismatch")

        lab.run("%dist_stop", "as it ended")
        expect(lab.page.get_by_text("Stopped detached.py.")).to_be_visible()
        ended = lab.page.locator(".jp-Cell", has_text="as it ended")
        expect(ended).to_contain_text("recorded in a.nbdist")
        expect(ended.locator("[data-variable=wrong]:visible").last).to_contain_text("True")
    finally:
        run_command("stop", lab.folder / "a.nbdist", env={"NBDIST_KEY_FILE": str(key)})
