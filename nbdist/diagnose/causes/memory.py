"""Running out of memory or disk."""

from nbdist.diagnose.causes.entry import Cause, clue, likely, proof, vague

GROUP = "Memory, disk"
_NO_REAL_SIZE = "more than 1EB"  # a length that was read from another collective's bytes

CAUSES = (
    Cause(
        id="device-oom",
        group=GROUP,
        symptom="`CUDA out of memory. Tried to allocate ...`, and the run holds most of the GPU",
        explanation="The run's own tensors do not fit in the memory of the device.",
        fixes=(
            "Lower the batch size or the sequence length, and accumulate gradients to make up "
            "for it.",
            "Turn on gradient checkpointing, use bf16 or 4-bit weights, or shard the model with "
            "FSDP or ZeRO-3: DDP keeps a whole copy on every GPU.",
        ),
        next_step="`%dist_memory` shows what the memory holds. "
        "`%dist_bisect --help` shows how to find the largest batch that fits.",
        signs=(
            proof(
                "CUDA out of memory. Tried to allocate",
                "CPU out of memory. Tried to allocate",
                "HIP out of memory. Tried to allocate",
                "XPU out of memory. Tried to allocate",
                "NPU out of memory. Tried to allocate",
                "MPS backend out of memory",
                "Allocation on device # would exceed allowed memory",
                unless=(_NO_REAL_SIZE,),
            ),
            likely(
                "Error: CUDA out of memory",
                "torch.OutOfMemoryError:",
                "cuda.OutOfMemoryError:",
                "CUBLAS_STATUS_ALLOC_FAILED",
                "CUDNN_STATUS_ALLOC_FAILED",
                "CUSOLVER_STATUS_ALLOC_FAILED",
                "CUDA runtime error: out of memory",
                "cupy.cuda.memory.OutOfMemoryError",
                "NVML_SUCCESS == r INTERNAL ASSERT FAILED at … CUDACachingAllocator",
                "You are trying to offload the whole model to the disk",
                "Failed to CUDA calloc",
                "Failed to CUDA malloc",
                "Cuda failure 'out of memory'",
                "Cuda failure 2 'out of memory'",
                "Triton Error [CUDA]: out of memory",
                "CUDA driver error: out of memory",
                "CUDA Error: out of memory at … cumem_allocator",
                "Error out of memory at line # in file",
                "No executable batch size found, reached zero",
                "Some modules are dispatched on the CPU or the disk",
                "RESOURCE_EXHAUSTED: Out of memory",
                unless=(_NO_REAL_SIZE,),
            ),
            likely(
                "No available memory for the cache blocks",
                "is larger than the maximum number of tokens that can be stored in KV cache",
                "which is larger than the available KV cache memory",
                "Not enough memory. Please try to increase --mem-fraction-static",
                fix="Give the inference engine a larger share of the GPU, or a shorter context.",
            ),
            vague(
                "CUDA_ERROR_OUT_OF_MEMORY",
                "cudaErrorMemoryAllocation",
                "cuda… (out of memory)",
                "cudaMalloc failed",
                "cuda… fail to allocate memory",
            ),
        ),
    ),
    Cause(
        id="gpu-occupied",
        group=GROUP,
        symptom="`CUDA error: out of memory` at the first use of a GPU, or an out-of-memory "
        "error while the run holds little",
        explanation="Other processes hold the GPU's memory: another job, a leftover of an "
        "earlier run, or ranks that all use one GPU. A smaller batch helps only if the rest of "
        "the run fits beside them.",
        fixes=(
            "Choose free GPUs with CUDA_VISIBLE_DEVICES, or stop the processes that `nvidia-smi` "
            "lists.",
            "If those processes are this run's own ranks, call torch.cuda.set_device(local_rank) "
            'first and load checkpoints with map_location="cpu".',
        ),
        next_step="`%dist_doctor` shows who holds each GPU, and which are free.",
        signs=(
            proof("Free memory on device … on startup is less than desired GPU memory utilization"),
            likely(
                "CUDA error: out of memory",
                "cuda runtime error (2) : out of memory",
                "The memory capacity is unbalanced. Some GPUs may be occupied by other processes",
                "Error in memory profiling. Initial free memory",
            ),
            likely(
                "CUDA-capable devices are busy or unavailable",
                "CUDA-capable device(s) is/are busy or unavailable",
                "exclusive-thread device already in use by a different thread",
                fix="A GPU in exclusive compute mode accepts only one process: see "
                "`nvidia-smi -q -d COMPUTE`.",
            ),
        ),
    ),
    Cause(
        id="host-oom",
        group=GROUP,
        symptom="`Killed`, `exitcode: -9` or `Signal 9 (SIGKILL)` with no traceback",
        explanation="The machine, container or job ran out of host RAM. Every rank loads its own "
        "copy of the model and the data, and so does every DataLoader worker.",
        fixes=(
            "Ask for more RAM (Slurm's --mem, Docker's --memory), or run fewer ranks and "
            "DataLoader workers per machine.",
            "Load the weights in bf16 and straight onto each rank's GPU, stream the dataset, and "
            "turn CPU offloading off.",
            "`dmesg -T | grep -i oom` shows whether the kernel's OOM killer acted.",
        ),
        next_step="`%dist_launch` plots each rank's host memory, stage by stage.",
        explains=("external-signal",),
        signs=(
            proof(
                "DefaultCPUAllocator: can't allocate memory",
                "DefaultCPUAllocator: not enough memory",
                "Out of memory: Killed process",
                "Out of memory: Kill process",
                "Memory cgroup out of memory",
                "Detected # oom-kill event",
                "Detected # oom_kill event",
                "cgroup out-of-memory handler",
                "task #: Out Of Memory",
                "Exceeded job memory limit",
                "Exceeded step memory limit",
                "exceeded memory limit … being killed",
                "TERM_MEMLIMIT",
                "Reason: OOMKilled",
                "killed due to the node running low on memory",
                "killed due to memory pressure (OOM)",
                "RayOutOfMemoryError: More than",
                "MemoryError: Unable to allocate",
                "Your session crashed after using all available RAM",
                "Your notebook tried to allocate more memory than is available",
            ),
            likely(
                "[Errno 12]",
                "unable to mmap … Cannot allocate memory",
                "Cannot allocate memory (os error 12)",
                "std::bad_alloc",
                "cannot allocate memory for thread-local data",
                "memory allocation of # bytes failed",
                "Memory allocation still failed after # retries",
                "ArrowMemoryError:",
                "State: OUT_OF_MEMORY",
                "Status: OOMKilled",
                "Failed to CUDA host alloc",
                "The paging file is too small",
                "is killed by signal: Killed",
                "exit codes of the workers are {SIGKILL",
            ),
            clue("invoked oom-killer"),
        ),
    ),
    Cause(
        id="shm-exhausted",
        group=GROUP,
        symptom="`Bus error`, `exitcode: -7`, or an error that names `/dev/shm`",
        explanation="Shared memory (/dev/shm) is too small. DataLoader workers and NCCL pass data "
        "through it, and a container gets only 64 MB by default.",
        fixes=(
            "Start the container with --shm-size=16g or --ipc=host; on Kubernetes, mount an "
            "emptyDir with medium: Memory at /dev/shm.",
            "Until then, use num_workers=0 and NCCL_SHM_DISABLE=1.",
        ),
        next_step="`%dist_doctor` shows the size of /dev/shm and how much of it is free.",
        explains=("disk-full", "nccl-transport", "native-crash"),
        signs=(
            proof(
                "This might be caused by insufficient shared memory (shm)",
                "It is possible that dataloader's workers are out of shared memory",
                "unable to write to file </torch_",
                "unable to allocate shared memory(shm) for file",
                "Error while creating shared memory segment … No space left on device",
                "failed to extend /dev/shm/nccl",
                "posix_fallocate failed : No space left on device",
                "No space left on device: '/dev/shm",
            ),
            likely(
                "is killed by signal: Bus error",
                "Bus error (core dumped)",
                "Fatal Python error: Bus error",
                "Caught signal 7 (Bus error",
                "Error while creating shared memory segment",
                "Error while attaching to shared memory segment … No space left on device",
                "unable to open shared memory object",
                unless=("Too many open files",),
            ),
        ),
    ),
    Cause(
        id="disk-full",
        group=GROUP,
        symptom="`No space left on device`, or `PytorchStreamWriter failed writing file`",
        explanation="A disk or a quota is full, usually from checkpoints or a download cache.",
        fixes=(
            "Free some space, or move the output folder, HF_HOME and TMPDIR to a larger disk.",
            "Keep fewer checkpoints (save_total_limit), and save from one rank only.",
        ),
        next_step="`%dist_doctor` shows the free space.",
        signs=(
            proof(
                "[Errno 28]",
                "[Errno 122]",
                "(os error 28)",
                "kind: StorageFull",
                "Disk quota exceeded",
                "OSError: Not enough disk space",
                "There is not enough space on the disk",
                unless=("/dev/shm", "SemLock", "inotify"),
            ),
            likely(
                "No space left on device",
                "PytorchStreamWriter failed writing file",
                "inline_container.cc:#] . unexpected pos",
                "database or disk is full",
                "OutOfDiskError:",
                "kind: …QuotaExceeded",
                "low on resource: ephemeral-storage",
                "Error: basic_ios::clear: iostream error",
                unless=("inotify",),
            ),
        ),
    ),
)
