"""A stand-in for NCCL's RAS thread, which the simulated GPUs lack.

Its commands and its report's layout follow src/ras/client_support.cc of NCCL 2.30. It has never
been compared with a real NCCL's answers.
"""

import contextlib
import socket
import threading
from collections import Counter


class Ras:
    """`counts` has each rank's all_reduces, by pid. They grow by `pace` for each report."""

    def __init__(self, port, counts, pace=0):
        self._counts, self._pace = counts, pace
        self.connections = 0
        self.listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                with self.listener.accept()[0] as link:
                    self.connections += 1
                    self._answer(link)

    def _answer(self, link):
        for line in link.makefile():
            command = line.strip().lower()
            if command.startswith("timeout "):
                link.sendall(b"OK\n")
            elif command in ("status", "verbose status"):
                link.sendall(self.report().encode())
                return
            else:
                link.sendall(f"ERROR: Unknown command {line}".encode())

    def report(self):
        self._counts = {pid: count + self._pace for pid, count in self._counts.items()}
        size = len(self._counts)
        return "\n".join(
            [
                "NCCL version 2.30.7 compiled with CUDA 13.0",
                "CUDA runtime version 13000, driver version 13000\n",
                "Job summary\n===========\n",
                "  Nodes  Processes         GPUs  Processes     GPUs",
                "(total)   per node  per process    (total)  (total)",
                f"{1:7}  {size:9}  {1:11}  {size:9}  {size:7}\n",
                f"Communicators... (0.00{self.connections}s)\n=============\n",
                "Errors\n======\n",
                "Warnings\n========\n",
                *self._mismatch(),
            ]
        )

    def _mismatch(self):
        sizes = Counter(self._counts.values())
        if len(sizes) == 1:
            return
        yield "#0-0 (27a079b828ff1a75) MISMATCH"
        yield "  Communicator ranks have different AllReduce operation counts"
        for count, size in sizes.most_common():
            if size > 1:
                yield f"  {size} ranks have launched up to operation {count}"
                continue
            rank, pid = next((r, p) for r, p in enumerate(self._counts) if self._counts[p] == count)
            yield (
                f"  Rank {rank} has launched up to operation {count} -- GPU {rank} managed by "
                f"process {pid} on node 127.0.0.1"
            )
