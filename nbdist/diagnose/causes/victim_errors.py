"""What the victims of a failure say. None of it is ever the cause."""

ECHOES = (
    # gloo
    "Connection closed by peer",
    "Connection reset by peer",
    "pair.cc:#] Read error",
    "pair.cc:#] writev",
    "gloo … Socket closed",
    "gloo … Socket unexpectedly closed",
    "Application timeout caused pair closure",
    # NCCL
    "ncclRemoteError",
    "remote process exited or there was a network error",
    "Connection closed by remote peer",
    "NCCL communicator was aborted",
    "Observed flight recorder dump signal from another rank",
    "Received a dump signal due to a collective timeout from rank",
    "Received a dump signal from another rank",
    "Received a global timeout from another rank",
    "Received a global dump signal from another rank",
    # the store, whose server lives in rank 0 or in the launcher
    "DistNetworkError: Broken pipe",
    "DistStoreError: Broken pipe",
    "RuntimeError: Broken pipe",
    "got error: Broken pipe",
    "sendBytes failed on SocketImpl",
    "recvValue failed on SocketImpl",
    "recvValueWithTimeout failed on SocketImpl",
    "failed to recv, got 0 bytes",
    "Connection was likely closed. Did the remote server shutdown or crash",
    "TCPStore server has shut down too early",
    "RendezvousClosedError",
    "RendezvousGracefulExitError",
)

# Downloads lose connections too, and no rank is behind that.
NOT_ECHOES = ("requests.exceptions", "urllib", "httpx", "Connection aborted", "Connection broken")
