"""Watches a job's processes for a few seconds, and has the readings judged."""

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.diagnose.outside.processes import judge_processes
from nbdist.diagnose.outside.readings import GpuUse, JobReading, RankReading
from nbdist.errors import NbdistError
from nbdist.inspection import py_spy, threads
from nbdist.inspection.counters import Counters, read_counters, sleep_left, usage_between
from nbdist.inspection.jobs import Job, environment, find_job
from nbdist.inspection.ras import read_ras
from nbdist.inspection.sources import Frames, Sources
from nbdist.machine.inventory import take_inventory
from nbdist.protocol.records import Frame, Gpu, Stack, innermost_user_frame
from nbdist.protocol.verdict import Verdict

SECONDS = 3
MOST_SECONDS = 3600
MOST_WORKERS = 32  # that are read, of all ranks together
BUSY_GPU_MEMORY = 3  # percent
START_TIME_ERROR = 2.0  # seconds; the kernel gives the time of its boot in whole ones

Dumps = Mapping[int, list[py_spy.Thread] | str]  # by pid


@dataclass(frozen=True)
class Inspection:
    """Its secrets are masked."""

    verdict: Verdict
    stacks: dict[int, list[Stack]]
    ras_report: str


def inspect_job(pid: int | None = None, *, seconds: int = SECONDS) -> Verdict:
    """Say whether and why a job hangs that nbdist did not start, as `%dist_inspect` does.

    `pid` is its launcher or any rank; without one, it is your only job on this machine. The ranks
    are watched for `seconds`, and are neither paused nor made to run code.
    """
    return inspect(pid, seconds).verdict


def inspect(pid: int | None, seconds: int) -> Inspection:
    if pid is not None and (not isinstance(pid, int) or pid < 1):
        raise NbdistError(f"A pid is a number from 1 on, not {pid!r}.")
    if not isinstance(seconds, int) or not 1 <= seconds <= MOST_SECONDS:
        raise NbdistError(f"Watch for 1 to {MOST_SECONDS} whole seconds, not {seconds!r}.")
    try:
        job = find_job(pid)
        variables = environment(job.ranks[min(job.ranks)])
        secrets = Secrets(secrets_in_launch({**os.environ, **variables}))
        reading = _Watch(job, secrets).read(seconds)
    except py_spy.Denied as denied:
        raise NbdistError(_how_to_be_allowed(denied.args[0])) from None
    return Inspection(
        secrets.mask_all(judge_processes(reading)),
        {rank.rank: [secrets.mask_all(stack) for stack in rank.stacks] for rank in reading.ranks},
        secrets.mask(reading.ras.report),
    )


class _Watch:
    def __init__(self, job: Job, secrets: Secrets) -> None:
        self._job, self._secrets = job, secrets
        self._processes = list(job.ranks.values())
        started = max(process.create_time() for process in self._processes)
        self._sources = Sources(started + START_TIME_ERROR)

    def read(self, seconds: int) -> JobReading:
        job, pids = self._job, [process.pid for process in self._processes]
        with py_spy.sampling(pids, seconds) as self._samples:
            self._before = {process.pid: read_counters(process) for process in self._processes}
            self._first = py_spy.dump(pids)
            self._workers = self._awaited_workers()
            workers = [pid for own in self._workers.values() for pid in own][:MOST_WORKERS]
            self._first |= py_spy.dump(workers)
            ras = read_ras(pids, environment(self._processes[0]), pause=seconds / 3)
            self._gpus = take_inventory(os.environ).gpus
        self._after = {process.pid: read_counters(process) for process in self._processes}
        self._last = py_spy.dump(filter(_is_alive, [*pids, *workers]))
        alive = {rank: p for rank, p in sorted(job.ranks.items()) if _is_alive(p.pid)}
        if not alive:
            raise NbdistError("The job has just ended. `nbdist explain` reads its log.")
        ranks = [self._rank(rank, process) for rank, process in alive.items()]
        ended = tuple(sorted({*job.local, *job.ranks} - alive.keys()))
        return JobReading(ranks, seconds, job.world_size, ended, self._sources.routes, ras)

    def _awaited_workers(self) -> dict[int, list[int]]:
        """By the pid of each rank that is in its DataLoader."""
        workers = {}
        for process in self._processes:
            if _awaits_a_batch(self._first, process.pid):
                with contextlib.suppress(psutil.Error):
                    family = process.children(recursive=True)
                    workers[process.pid] = [
                        child.pid for child in family if child not in self._processes
                    ]
        return workers

    def _rank(self, rank: int, process: psutil.Process) -> RankReading:
        pid = process.pid
        before, after, dumped = self._before[pid], self._after[pid], self._last[pid]
        suspended = all(_state(counters, pid) in ("T", "t") for counters in (before, after))
        if isinstance(dumped, str):
            return RankReading(rank, pid, unreadable=dumped, suspended=suspended)
        script = threads.script_threads(dumped)
        thread = next((thread.os_thread_id for thread in script[:1]), None) or pid
        frames = self._frames(process, threads.outermost_first(script))
        others = [
            Stack(other.thread_name or "A thread", self._frames(process, reversed(other.frames)))
            for other in dumped
            if other not in script
        ]
        moved, lines_moved = threads.has_moved(script, self._samples.get(pid, {}))
        workers = self._workers.get(pid, [])
        on_nccl = _has_gpu_threads(after) or bool(_gpus_of(self._gpus, pid))
        return RankReading(
            rank,
            pid,
            stacks=[Stack("MainThread", frames), *others],
            variables=self._variables(pid),
            joins_as=threads.joins_as(_script_frames(self._last, pid)),
            call=self._sources.call_on(frames),
            queued=self._sources.call_before(frames) if on_nccl else None,
            one_sided=self._sources.one_sided_before(frames),
            worker=self._busy_worker(process, workers),
            moved=moved,
            script_moved=lines_moved or any(map(self._has_changed, [pid, *workers])),
            usage=usage_between(before, after, thread),
            holds_gil=any(thread.owns_gil for thread in script),
            suspended=suspended,
            waits_for_disk=_state(after, thread) == "D",
            sleep_left=sleep_left(pid, thread),
            polls=any(map(self._sources.polls, frames[-1:])),
            on_nccl=on_nccl,
            gpu=_gpu_use(self._gpus, pid),
            edited=self._sources.was_edited(frames),
        )

    def _frames(self, process: psutil.Process, frames: Iterable[py_spy.SpiedFrame]) -> Frames:
        folder = ""
        with contextlib.suppress(psutil.Error):
            folder = process.cwd()
        return self._sources.frames((_absolute(f.filename, folder), f.line, f.name) for f in frames)

    def _variables(self, pid: int) -> dict[str, str]:
        """Each is masked with its name, which may be all that shows it to be a secret."""
        values = threads.variables(_script_frames(self._last, pid))
        return {
            name: threads.shortened(self._secrets.mask(f"{name}={value}").partition("=")[2])
            for name, value in values.items()
        }

    def _has_changed(self, pid: int) -> bool:
        first, last = (_script_frames(dumps, pid) for dumps in (self._first, self._last))
        return threads.script_state(first) != threads.script_state(last)

    def _busy_worker(self, process: psutil.Process, workers: list[int]) -> Frame | None:
        """A forked worker has its rank's frames below its own."""
        for pid in workers if _awaits_a_batch(self._last, process.pid) else ():
            frames = self._frames(process, _script_frames(self._last, pid))
            functions = [frame.function for frame in frames]
            if "_worker_loop" in functions:
                own = frames[functions.index("_worker_loop") :]
                if where := innermost_user_frame(own):
                    return where
        return None


def _script_frames(dumps: Dumps, pid: int) -> list[py_spy.SpiedFrame]:
    dumped = dumps.get(pid, "")
    if isinstance(dumped, str):
        return []
    return threads.outermost_first(threads.script_threads(dumped))


def _awaits_a_batch(dumps: Dumps, pid: int) -> bool:
    return any(frame.name == "_try_get_data" for frame in _script_frames(dumps, pid))


def _absolute(file: str, folder: str) -> str:
    return file if file.startswith("<") else str(Path(folder, file))


def _state(counters: Counters, thread: int) -> str:
    return counters.tasks[thread].state if thread in counters.tasks else ""


def _has_gpu_threads(counters: Counters) -> bool:
    """Those of the driver, or the watchdog of torch's old NCCL backend."""
    names = (task.name.lower() for task in counters.tasks.values())
    return any("nccl" in name or name.startswith("cuda-evt") for name in names)


def _gpus_of(gpus: Sequence[Gpu], pid: int) -> list[Gpu]:
    return [gpu for gpu in gpus if any(user.pid == pid for user in gpu.processes or ())]


def _gpu_use(gpus: Sequence[Gpu], pid: int) -> GpuUse:
    """A GPU that spins in a collective is fully used too, but it does not read its memory."""
    own = _gpus_of(gpus, pid)
    # In a container, NVML gives the host's pids, so any GPU may be the rank's.
    shares = [gpu.memory_utilisation for gpu in own or gpus]
    if any(share and share >= BUSY_GPU_MEMORY for share in shares):
        return "computes" if own else "may compute"
    if not shares or None in shares:
        return "unknown"
    return "stands still"


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _how_to_be_allowed(pid: int) -> str:
    scope = "0"
    with contextlib.suppress(OSError):
        scope = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip()
    ways = []
    if os.getuid() != 0 and scope != "3":
        ways.append(f"Run it as root: sudo {sys.executable} -m nbdist inspect {pid}")
    if scope in ("1", "2"):
        ways.append("Allow it for this machine: sudo sysctl kernel.yama.ptrace_scope=0")
    ways += [
        "Start a container with --cap-add SYS_PTRACE, or on Kubernetes with that capability",
        "With no such rights, let NCCL's timeout end the job, and pass its log or its "
        "flight-recorder dumps to `nbdist explain`; or start it with `nbdist run` next time",
    ]
    heading = (
        f"Reading process {pid} needs the right to ptrace it, which is denied. Do one of these:"
    )
    return "\n  ".join([heading, *ways])
