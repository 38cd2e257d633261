"""`nbdist attach`: run a command that starts its own workers, and watch them."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

import nbdist.rank.start
from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, add_attach_options, add_record_option, attach_options, parse
from nbdist.cli.output import add_output_options, print_verdict
from nbdist.cluster import LiveCore
from nbdist.errors import NbdistError
from nbdist.launching.multinode import attachment
from nbdist.machine.address_file import ADDRESS_VARIABLE, waiting_notebook
from nbdist.machine.keys import KEY_VARIABLE, key_file, load_keys
from nbdist.protocol.verdict import Verdict
from nbdist.recording.writing import check_new_file
from nbdist.views.report import check_report_path, write_report
from nbdist.views.terminal import Progress
from nbdist.views.text import verdict_text

POLL_INTERVAL = 0.25
LAST_EVENTS_DEADLINE = 3.0


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist attach",
        usage="nbdist attach [OPTIONS] -- COMMAND",
        description="Run COMMAND as it is, and watch each of its processes that makes a process "
        "group: in the notebook that ran %dist_attach, or if none has, in this terminal.",
        epilog="example: nbdist attach -- python train_with_ray.py",
    )
    parser.add_argument("--to", metavar="HOST:PORT", help="the notebook, as %%dist_attach shows it")
    add_attach_options(parser)
    add_record_option(parser)
    add_output_options(parser)
    options, command = parse(parser, words)
    if not command:
        raise NbdistError("nbdist attach needs a command, as in nbdist attach -- python train.py.")
    if shutil.which(command[0]) is None:
        raise NbdistError(f"{command[0]} is not a program on PATH: for a script, put python first.")
    here = any(value for name, value in vars(options).items() if name != "to")
    if here and options.to:
        raise NbdistError("With --to the notebook does the watching, so give it the other options.")
    if not here and (notebook := waiting_notebook(options.to)):
        load_keys()
        print(f"nbdist: the notebook at {notebook} watches this command.", file=sys.stderr)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python's own setting would be inherited
        os.execvpe(command[0], command, _environment(str(notebook)))
    if options.report:
        check_report_path(options.report)
    if options.record:
        options.record = check_new_file(options.record)
    return print_verdict(_watch_here(command, options), as_json=options.json)


def _environment(address: str) -> dict[str, str]:
    boot = Path(nbdist.rank.start.__file__).with_name("boot")
    path = os.pathsep.join(filter(None, [str(boot), os.environ.get("PYTHONPATH")]))
    ours = {ADDRESS_VARIABLE: address, "PYTHONPATH": path}
    if KEY_VARIABLE in os.environ:
        ours[KEY_VARIABLE] = str(key_file())
    return {"RAY_RUNTIME_ENV_HOOK": "nbdist.rank.attach.hook_ray_workers", **os.environ, **ours}


def _watch_here(command: list[str], options: argparse.Namespace) -> Verdict:
    with LiveCore(attachment(attach_options(options), shlex.join(command))) as cluster:
        cluster.record_to(options.record)
        assert cluster.state.join_status is not None
        progress = Progress(cluster, sys.stderr, sys.stderr)
        env = _environment(cluster.state.join_status.address)
        job_output = None
        if options.json:
            job_output = sys.stderr
        job = subprocess.Popen(command, env=env, stdout=job_output)
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the job as well
        signal.signal(signal.SIGTERM, lambda number, _: job.send_signal(number))
        told = None
        while job.poll() is None:
            cluster.wait_for(lambda _: job.poll() is not None, POLL_INTERVAL)
            verdict = cluster.why()
            if verdict.outcome == "hung" and verdict.summary != told:
                told = verdict.summary
                text = verdict_text(for_terminal(verdict))
                progress.say(f"{text}\nThe job is left running; Ctrl-C ends it.")
        cluster.wait_for(lambda state: not any(r.alive for r in state.ranks), LAST_EVENTS_DEADLINE)
        with cluster.lock:
            attached = any(rank.pid for rank in cluster.state.ranks)
            so_far = cluster.why()
            final = _with_status(so_far, job.returncode, attached)
            verdict = for_terminal(final)
            if options.report:
                write_report(options.report, verdict, cluster.state, secrets=cluster.secrets)
        if final != so_far:
            cluster.conclude(final)
    return verdict


def _with_status(verdict: Verdict, status: int, attached: bool) -> Verdict:
    """The command's exit status decides whether the job failed."""
    replace = msgspec.structs.replace
    if status == 0 and attached:
        if verdict.outcome == "ok":
            return verdict
        return replace(verdict, outcome="suspect")
    if verdict.outcome in ("failed", "hung"):
        return verdict
    if status < 0:
        ended = f"was ended by signal {-status}"
    else:
        ended = f"exited with status {status}"
    if attached:
        seen = "no attached process failed"
        fix = "Read its own output above, or give that to nbdist explain."
    else:
        seen = "none of its processes attached"
        fix = (
            "A process attaches when it makes a process group, if its Python has nbdist "
            "and keeps PYTHONPATH. Otherwise call nbdist.attach() in it."
        )
    result = Verdict(
        outcome="failed" if status else "suspect",
        cause="insufficient-evidence",
        confidence="unknown",
        summary=f"The command {ended}, and {seen}.",
        fixes=[fix],
        stages=verdict.stages,
        also=[verdict] if verdict.cause else [],
    )
    if status < 0:
        return replace(result, cause="external-signal", confidence="proven")
    return result
