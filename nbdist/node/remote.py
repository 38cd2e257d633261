"""A node on another machine than the kernel, which fits each launch to its own."""

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

import zmq
from msgspec.structs import replace

from nbdist.errors import NbdistError
from nbdist.launching.environment import LOOPBACK
from nbdist.machine.addresses import Endpoint, is_loopback, source_towards
from nbdist.machine.network import look_up
from nbdist.machine.stalls import stalled_peers
from nbdist.node.machine_info import describe_machine, interface_of
from nbdist.node.node import Node
from nbdist.node.ranks import PortInUse, store_listener
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol.nodes import RemoteStart, Survey, Unreachable
from nbdist.protocol.program import Program
from nbdist.protocol.sandbox import SandboxRequest

LARGE_RUN = 64  # ranks
MOST_HELD = 64  # events

# What the engine told this node about its own place, which is not that of the ranks.
_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_PLACE_PREFIXES = ("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_", "TORCHELASTIC_")


class RemoteNode(Node):
    def __init__(self, kernel: "zmq.Socket[bytes]", folder: Path, notebook: Endpoint) -> None:
        super().__init__(kernel, folder)
        self._notebook = notebook
        self._home = Path.cwd()
        self._inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in _PLACE and not name.startswith(_PLACE_PREFIXES)
        }
        self._store: socket.socket | None = None
        self._defaults: dict[str, str] = {}
        self._moved: tuple[str, str] | None = None  # the kernel's scratch folder, and its copy
        self._stalled: tuple[str, ...] = ()
        self._large = self._pressing = False

    def _obey(self, command: cmd.NodeCommand) -> None:
        match command:
            case Survey():
                self._begin(command.run)
                self._survey(command)
            case RemoteStart():
                order, store, self._store = command.order, self._store, None
                interpreter = self._own(order.interpreter, command.defaults)
                plans = tuple(replace(p, program=self._program(p.program)) for p in order.plans)
                sandbox = order.sandbox and self._request(order.sandbox)
                order = replace(order, interpreter=interpreter, plans=plans, sandbox=sandbox)
                self._large = plans[0].world_size > LARGE_RUN
                self._start(order, store or contextlib.nullcontext())
            case _:
                super()._obey(command)

    def _survey(self, survey: Survey) -> None:
        if self._store is not None:
            self._store.close()
        self._store, self._stalled, host = None, (), socket.gethostname()
        try:
            self._copy_scratch(survey)
            several = survey.machines > 1
            if several:
                address = source_towards(self._notebook.resolved())
                if is_loopback(address) and survey.outward:
                    address = survey.outward
            else:
                address = LOOPBACK
            self._choose_interface(address, survey)
            store = None
            if survey.serves_store:
                store = self._open_store(address, survey)
            self._emit(None, describe_machine(survey, self._own(survey.interpreter, {}), store))
        except PortInUse as error:
            self._emit(None, ev.LaunchFailed("port-in-use", f"On {host}: {error}"))
        except (NbdistError, OSError) as error:
            self._emit(None, ev.LaunchFailed("user-error", f"On {host}: {error}"))

    def _own(self, interpreter: cmd.Interpreter, defaults: dict[str, str]) -> cmd.Interpreter:
        given = {name: self._here(value) for name, value in interpreter.env.items()}
        return replace(
            interpreter,
            python=interpreter.python or sys.executable,
            cwd=interpreter.cwd if Path(interpreter.cwd).is_dir() else str(self._home),
            env=self._defaults | defaults | self._inherited | given,
        )

    def _choose_interface(self, address: str, survey: Survey) -> None:
        """Gloo listens where the host's name leads, and on Debian that is often loopback."""
        self._defaults, named = {}, look_up(socket.gethostname())
        if "GLOO_SOCKET_IFNAME" in self._inherited | survey.interpreter.env:
            return
        misleading = (named.loopback or not named.here) and not is_loopback(address)
        if misleading and (interface := interface_of(address)):
            self._defaults["GLOO_SOCKET_IFNAME"] = interface
            text = (
                "A host's name does not resolve to its network address, so nbdist set "
                f"GLOO_SOCKET_IFNAME={interface} there. Gloo needs that without nbdist too."
            )
            self._emit(None, ev.Notice(text))

    def _open_store(self, own_address: str, survey: Survey) -> tuple[str, int]:
        """Returns where the ranks are to find it."""
        tunnelled = is_loopback(own_address) and not survey.alone
        name = survey.master_address or (socket.gethostname() if tunnelled else own_address)
        found = look_up(name)
        if not found.numbers:
            raise NbdistError(f"The master address {name} does not resolve: give a numeric one.")
        if not found.here:
            text = f"The master address {name} is not node 0's own, so it has to lead there."
            self._emit(None, ev.Notice(text))
        # Behind a service's address or a name that is loopback only here, do as torchrun does.
        everywhere = not found.here or (found.loopback and not survey.alone)
        if everywhere:
            number = ""
        else:
            number = Endpoint(name).resolved().host
        self._store = store_listener(number, survey.master_port)
        return name, self._store.getsockname()[1]

    def _copy_scratch(self, survey: Survey) -> None:
        """A trial's edited configs and output folders are in the kernel's temporary folder."""
        self._moved, copy = None, self._folder / "scratch"
        shutil.rmtree(copy, ignore_errors=True)
        if survey.scratch is None or Path(survey.scratch).is_dir():
            return
        self._moved = survey.scratch, str(copy)
        copy.mkdir()
        for name, content in survey.files.items():
            if content is None:
                (copy / name).mkdir()
            else:
                (copy / name).write_bytes(os.fsencode(self._here(os.fsdecode(content))))

    def _here(self, text: str) -> str:
        if self._moved:
            return text.replace(*self._moved)
        return text

    def _program(self, program: Program) -> Program:
        args = tuple(map(self._here, program.args))
        return replace(program, target=self._here(program.target), args=args)

    def _request(self, request: SandboxRequest) -> SandboxRequest:
        args = tuple(map(self._here, request.args_without_overlay))
        return replace(request, scratch=self._here(request.scratch), args_without_overlay=args)

    def _emit(self, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, ev.RankStatus):
            self._pressing |= event.blocked
            if self._stalled and event.collectives:  # or a run that moves again would read as hung
                self._look_for_stalls()
        else:
            self._pressing |= not isinstance(event, ev.Output) or len(self._reports) > MOST_HELD
        super()._emit(rank, event)

    def _flush(self) -> None:
        """In a large run, what is routine travels with the next sample, once a second."""
        if self._large:
            self._sampler.busy_until = 0.0
        if self._pressing or not self._large:
            self._pressing = False
            super()._flush()

    def _pass_on(self, sample: ev.Sampled) -> None:
        super()._pass_on(sample)
        self._look_for_stalls()

    def _look_for_stalls(self) -> None:
        stalled = stalled_peers(process.pid for process in self._processes())
        if stalled != self._stalled:
            self._stalled = stalled
            self._emit(None, Unreachable(stalled))
