"""Faults in how the ranks were started, placed and connected."""

from nbdist.diagnose.causes.entry import Cause, clue, likely, proof, vague

GROUP = "Launch"
_ADDRESS_IN_USE = ("errno: 98", "errno: 48", "system error: 10048")  # Linux, macOS, Windows
_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

CAUSES = (
    Cause(
        id="too-many-ranks",
        group=GROUP,
        symptom="`invalid device ordinal` on the higher ranks",
        explanation="A rank asked for a GPU that it cannot see: there are more ranks on the "
        "machine than visible GPUs.",
        fixes=(
            "Start one rank per visible GPU: lower --nproc-per-node, or list more GPUs in "
            "CUDA_VISIBLE_DEVICES.",
            "Visible GPUs are numbered from 0, so pick the device by LOCAL_RANK, never by RANK or "
            "by its `nvidia-smi` id.",
            "To debug more ranks than there are GPUs, launch with nbdist's `--share-gpu`.",
        ),
        next_step="`%dist_doctor`, followed by your command, counts the ranks against the "
        "visible GPUs.",
        explains=("nccl-transport",),
        stage="startup",
        signs=(
            likely(
                "invalid device ordinal",
                "AssertionError: Invalid device id",
                "device >= 0 && device < num_gpus",
                "Attempting to deserialize object on CUDA device # but torch.cuda.device_count()",
                "You requested gpu… But your machine only has: [#",
                "is out of range. Please use a device index less than",
                "The number of required GPUs exceeds the total number of available GPUs",
                "is larger than the number of available GPUs",
                "Total available GPUs … is less than total desired GPUs",
                "exceeds the number of available GPUs",
                "is larger than the number of GPUs",
                "No available node types can fulfill resource request … 'GPU':",
                "cuda runtime error (101)",
                "Error: No slot '#' specified on host",
                unless=("cudaGetDeviceCount",),
            ),
        ),
    ),
    Cause(
        id="device-not-bound",
        group=GROUP,
        symptom="`Duplicate GPU detected`, or tensors on `cuda:0` and `cuda:1` in one operation",
        explanation="A rank uses another rank's GPU. Each process, and each new thread, is on "
        "cuda:0 until it sets its device.",
        fixes=(
            'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before any CUDA work, '
            "again in each new thread, and pass device_id to init_process_group.",
            'Replace any fixed "cuda:0" with the rank\'s own device, and start no more ranks than '
            "there are GPUs.",
        ),
        next_step="`%dist_compare torch.cuda.current_device()` shows each rank's GPU.",
        signs=(
            likely(
                "Duplicate GPU detected",
                "Multiple Ranks are using the same GPU",
                "Failed to initialize NCCL communicator: invalid usage",  # all that nccl2 says
                stage="init_process_group",
            ),
            # Before 2.12, NCCL gave the reason only under NCCL_DEBUG.
            vague("This usually reflects invalid usage of NCCL library (such as too many async"),
            clue(
                "as devices used by this process are currently unknown",
                "as device used by this process is currently unknown",
                "Guessing device ID based on global rank",
            ),
            likely(
                "found at least two devices, cuda:# and cuda:#",
                "is on cuda:#, different from other tensors on cuda:#",
                "Tensor found on device cuda:# but backend constrained to cuda:#",
                "Expected tensor on cuda:# but found tensor on cuda:#",
                "but device # does not equal #",
                "Inconsistent compute device and device_id on rank",
                "must have its parameters and buffers on device cuda:# … on device: cuda:#",
                "Input tensors need to be on the same GPU, but found",
                "Tensors must be on distinct GPU devices",
                "arguments are located on different GPUs",
                "on device cuda:# to a storage on different device cuda:#",
                "Expects tensor to be on the compute device cuda:#, was on cuda:#",
            ),
        ),
    ),
    Cause(
        id="device-map-with-ddp",
        group=GROUP,
        symptom="`You can't train a model that has been loaded with device_map='auto'`",
        explanation='device_map="auto" spreads one model over all the GPUs, while data-parallel '
        "training needs each rank's model on that rank's own GPU.",
        fixes=(
            'Load with device_map={"": int(os.environ["LOCAL_RANK"])}; under FSDP or ZeRO-3, '
            "pass no device_map.",
            'To keep device_map="auto", start a single process with plain `python`.',
        ),
        next_step="`%dist_step model_load`, then `%dist_compare model.hf_device_map`.",
        explains=("device-not-bound",),
        stage="distribute",
        signs=(
            proof(
                "You can't train a model that has been loaded with device_map='auto'",
                "You can't train a model that has been loaded in … precision on multiple devices",
                "DeepSpeed Zero-3 is not compatible with … passing a device_map",
            ),
            likely(
                "You can't train a model that has been loaded in … on a different device than",
                "device_ids and output_device arguments only work with single-device",
                "DistributedDataParallel's input module must be on the same type of devices",
                "FSDP only supports single device modules but got params on",
                "Your model contains DTensor parameters, which is incompatible with DDP",
                "You can't move a model that has some modules offloaded to cpu or disk",
                "You can't train a model that has been loaded in … with CPU or disk offload",
                unless=("module parameters {device(type='cpu')}.",),  # never moved to a GPU
            ),
        ),
    ),
    Cause(
        id="env-mismatch",
        group=GROUP,
        symptom="NCCL fails at the first collective between processes of different kinds, as "
        "with `Cuda failure 'invalid argument'`",
        explanation="The ranks differ in an NCCL_* variable or a library version that must be "
        "the same on all of them.",
        fixes=(
            "Give every rank the same NCCL_* variables before NCCL starts, and the same torch and "
            "NCCL versions.",
        ),
        next_step="`%dist_attach` or `%dist_launch`, then `%dist_why`, names what differs "
        "between the ranks.",
        rivals=("device-not-bound",),
        explains=("nccl-transport",),
        signs=(
            proof("Mismatched NCCL version detected"),
            likely(
                "Cuda failure 'invalid argument'",
                fix="Set NCCL_CUMEM_ENABLE to one value in every process of the group: vLLM and "
                "SGLang set it to 0 for themselves, while NCCL's default is 1.",
            ),
            likely("Message truncated : received # bytes instead of #"),
        ),
    ),
    Cause(
        id="port-in-use",
        group=GROUP,
        symptom="`Address already in use` or `EADDRINUSE`",
        explanation="Another process already listens on the rendezvous port: a second job, or a "
        "leftover of an earlier run.",
        fixes=(
            "Choose another port (--master-port 29501, or --main_process_port for accelerate), or "
            "let `torchrun --standalone` pick one.",
        ),
        next_step="`%dist_doctor`, followed by your command, names the process that holds the "
        "port.",
        explains=("rendezvous-failed",),
        stage="init_process_group",
        signs=(
            proof(
                "The server socket has failed to listen on any local … address already in use",
                "RuntimeError: Address already in use",
                "name: EADDRINUSE",
                "Error: Tried to launch distributed communication on port … another process is",
            ),
            likely(
                "Error: [Errno #] Address already in use",
                "ZMQError: Address already in use",
                "Only one usage of each socket address",
                # By number, since the system's own words come in the user's language.
                "Error: [Errno 98]",
                "[WinError 10048]",
                *(
                    f"({code} - … The server socket has failed to listen"
                    for code in _ADDRESS_IN_USE
                ),
            ),
            vague("Address already in use", unless=("The server socket has failed to bind",)),
            clue("The server socket has failed to bind to … Address already in use"),
        ),
    ),
    Cause(
        id="rendezvous-failed",
        group=GROUP,
        symptom="`init_process_group` hangs or times out, or the client socket cannot connect",
        explanation="Not all ranks joined the process group: one did not start, the master's "
        "address or port is wrong or unreachable, or the launcher's variables are missing.",
        fixes=(
            "Give every node the same master address, port and node count, and its own node "
            "rank. Check that each can resolve and reach that address.",
            "Read the log of the node that did not join: it may have failed earlier.",
        ),
        next_step="`%dist_doctor`, followed by your command, checks the master address and the "
        "port.",
        stage="init_process_group",
        signs=(
            likely(
                "environment variable … expected, but not set",
                "is not set but it is required for env://",
                *(f"KeyError: '{name}'" for name in _LAUNCHERS_VARIABLES),
                fix="Start the script with torchrun, which sets RANK, WORLD_SIZE, MASTER_ADDR and "
                "MASTER_PORT.",
            ),
            proof(
                "The client socket has timed out after … while trying to connect to",
                "Timed out after # seconds waiting for clients",
                "Timed out initializing process group in store based barrier",
                "RendezvousTimeoutError",
            ),
            likely(
                "The client socket has failed to connect to any network address",
                "Error: connect() timed out",
                "The connection to the C10d store has failed",
                "The server socket has failed to listen on any local network address",
                "client socket has timed out",
                "wait timeout after #ms, keys: …/torchelastic/role_info",
                "RuntimeError: The IPv# network addresses of",
                "Error: No rendezvous handler for",
                "Error initializing torch.distributed using",
                "ValueError: host not found",
                "of the rendezvous endpoint … must be",
                "was not reachable via ssh",
                "use_libuv was requested but",
                "NCCL WARN … mismatch in rank count",
            ),
            likely(
                "Gloo connectFullMesh failed",
                "gloo/transport/tcp/pair.cc:#] connect [",
                "ss1.ss_family == ss2.ss_family",
                "Unable to find address for:",
                "Unable to find interface for:",
                "makeDeviceForHostname(): unsupported gloo device",
                fix="Set GLOO_SOCKET_IFNAME to the interface that joins the machines.",
            ),
            clue(
                "Waiting in store based barrier to initialize process group",
                "network addresses of … cannot be retrieved",
                "is not yet listening (errno:",
                "TCP client failed to connect/validate to host",
            ),
        ),
    ),
    Cause(
        id="nccl-transport",
        group=GROUP,
        symptom="`ncclSystemError`, `ncclInternalError`, or `NCCL WARN` about sockets, "
        "InfiniBand or peer access",
        explanation="NCCL cannot move data between the GPUs: it chose the wrong network "
        "interface, or InfiniBand or peer-to-peer access does not work.",
        fixes=(
            "Run with NCCL_DEBUG=INFO and read the first NCCL WARN line.",
            "Set NCCL_SOCKET_IFNAME to the interface that joins the machines. Try "
            "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1 to find the transport at fault.",
        ),
        next_step="`%dist_doctor --collectives` runs a real all_reduce and finds the setting "
        "that fixes it.",
        signs=(
            proof(
                "Bootstrap : no socket interface found",
                "NET/Socket : no interface found",
                fix="NCCL_SOCKET_IFNAME must name an interface that `ip addr` lists on every node.",
            ),
            proof(
                "peer access is not supported between these two devices",
                "doesn't support faster communication broadband via P2P or IB",
                fix="Set NCCL_P2P_DISABLE=1: these GPUs cannot reach each other's memory.",
            ),
            likely(
                "Call to ibv_… failed",
                "NET/IB : Got completion",
                "NET/IB: Got completion",
                "NET/IB : Got async event : port error",
                "NET/IB : Got async event : local catastrophic error",
                fix="Check the InfiniBand ports (`ibstat`), NCCL_IB_HCA and NCCL_IB_GID_INDEX, "
                "and that `ulimit -l` is unlimited.",
            ),
            likely(
                "Error while attaching to shared memory segment",
                fix="A rank did not find another's file in /dev/shm. Let all ranks of a machine "
                "share one /dev/shm, set systemd's RemoveIPC=no, or try NCCL_SHM_DISABLE=1.",
            ),
            likely(
                "socketStartConnect: Connect to … failed",
                "socketStartConnect: exceeded",
                "socketPollConnect: Connect to",
                "socketPollConnect: connect returned",
                "socketPollConnect poll() returned",
                "Failed to initialize any NET plugin",
                "peer mapping resources exhausted",
                "NCCL WARN Connect to … failed",
                "NCCL WARN Call to connect",
                "Error encountered progressing operation=Connect, res=2",
                "Failed to execute operation Connect from rank #, retcode 2",
                "Failed to bind NVLink SHARP (NVLS) Multicast memory",
                "failed to open CUDA IPC handle",
                "Net : Call to recv from … failed",
                "Net : Connect to … failed",
                "socketProgressOpt: Call to recv from … failed : No route to host",
                "socketFinalizeAccept: wrong magic",
                "NET/OFI Request … completed with error",
                "NCCL WARN NET/OFI Couldn't open",
                "NCCL WARN NET/OFI Unable to register memory",
                "Could not find a path for pattern",
                "Error: network … not found",
            ),
            vague(
                "Cuda failure 1 'invalid argument'",
                "ncclSystemError",
                "ncclInternalError",
                "NCCL error… unhandled system error",
                "NCCL error… internal error",
                "unhandled system error (run with NCCL_DEBUG=INFO for details)",
                "internal error - please report this issue to the NCCL developers",
            ),
        ),
    ),
    Cause(
        id="fork-after-cuda",
        group=GROUP,
        symptom="`Cannot re-initialize CUDA in forked subprocess`",
        explanation="A process used CUDA and then forked. CUDA does not work in the child.",
        fixes=(
            'Start children with the "spawn" method, or do not call CUDA (not even '
            "torch.cuda.is_available()) until after the fork.",
            "Keep datasets and collators on the CPU, and move batches in the training loop.",
        ),
        next_step="`%dist_launch` starts each rank as a fresh interpreter, also from a notebook.",
        stage="startup",
        signs=(
            proof(
                "Cannot re-initialize CUDA in forked subprocess",
                "CUDA has been initialized before the notebook_launcher",
                "Lightning can't create new processes if CUDA is already initialized",
                "Could not start distributed process. Libraries known to initialize",
            ),
            likely(
                "CUDA error: initialization error",
                "Triton Error [CUDA]: initialization error",
                "cuda.cpp:#: initialization error",
                "Cuda failure 'initialization error'",
                "Cuda failure 3 'initialization error'",
                "autograd's threading in combination with fork-based multiprocessing",
                "cuda runtime error (3) : initialization error",
                "Accelerator should only be initialized inside your training function",
                "you need to avoid running any instruction using torch.cuda in any cell",
            ),
        ),
    ),
)
