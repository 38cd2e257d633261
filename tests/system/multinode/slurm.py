"""A real Slurm, whose daemons live in the tests' namespaces and keep their files in one folder."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.system.multinode.drills import eventually
from tests.system.multinode.hosts import require

_CONFIG = """
ClusterName=tests
SlurmctldHost=notebook({notebook})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
NodeName=alpha NodeAddr={alpha} CPUs=4 Gres=gpu:3
NodeName=beta NodeAddr={beta} CPUs=4 Gres=gpu:3
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, network):
        require("munged", "slurmctld", "slurmd", "srun", "squeue")
        self._network = network
        self._temporary = tempfile.TemporaryDirectory(prefix="slurm-")  # a socket's path is short
        folder = Path(self._temporary.name)
        hosts = (network.notebook, *network.workers)
        self.config = folder / "slurm.conf"
        self.config.write_text(_CONFIG.format(folder=folder, **{h.name: h.address for h in hosts}))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        for index in range(3):  # Slurm only counts these, and gives their numbers to its jobs
            os.mknod(folder / f"gpu{index}", 0o20600, os.stat(os.devnull).st_rdev)  # noqa: PTH116
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-2] Flags=nvidia_gpu_env\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        self._env = {**os.environ, "SLURM_CONF": str(self.config)}
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        self._daemons = [self._start(network.notebook, *munge)]
        eventually((folder / "munge.socket").exists)
        self._daemons.append(self._start(network.notebook, "slurmctld", "-D", "-i"))
        self._daemons += [self._start(h, "slurmd", "-D", "-N", h.name) for h in network.workers]
        eventually(lambda: self.ask("sinfo", "-h", "-N", "-o", "%t").split() == ["idle"] * 2)

    def _start(self, host, *words):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen(host.command(*words), env=self._env, **quiet)

    def ask(self, *words):
        return self._network.notebook.run(*words, env=self._env, check=False).stdout.strip()

    def strays(self):
        """The processes on the machines, other than Slurm's own daemons."""
        running = {pid for host in self._network.workers for pid in host.processes()}
        return running - {daemon.pid for daemon in self._daemons}

    def close(self):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        self._temporary.cleanup()
