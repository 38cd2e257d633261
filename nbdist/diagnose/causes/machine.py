"""Faults of the machine and of what is installed on it."""

from nbdist.diagnose.causes.entry import Cause, clue, likely, proof

GROUP = "Machine"
# Memory, bus, firmware and NVLink faults. Other codes, such as 13, 31 and 43, follow a bad kernel.
_HARDWARE_XIDS = (48, 62, 64, 74, 79, 94, 95, 119, 120, 140, *range(143, 151))

CAUSES = (
    Cause(
        id="no-gpu-visible",
        group=GROUP,
        symptom="`no GPUs found!`, `No CUDA GPUs are available`, or "
        "`Torch not compiled with CUDA enabled`",
        explanation="The process sees no GPU: CUDA_VISIBLE_DEVICES hides them all, the job or "
        "container was given none, or torch is a CPU-only build.",
        fixes=(
            "Unset CUDA_VISIBLE_DEVICES, or give it ids that `nvidia-smi -L` lists. An empty "
            "value or an invalid first id hides every GPU.",
            "Ask for GPUs (Docker's --gpus all, Slurm's --gres=gpu:N), and check that "
            "torch.version.cuda is not None.",
        ),
        next_step="`%dist_doctor` compares the machine's GPUs with those that torch can see.",
        explains=("arch-unsupported",),
        stage="startup",
        signs=(
            proof(
                "Torch not compiled with CUDA enabled",
                "module 'torch._C' has no attribute '_cuda_",
                "PyTorch is not linked with support for cuda devices",
                fix="This torch is a CPU-only build: install one that was built for CUDA.",
            ),
            proof(
                "ProcessGroupNCCL is only supported with GPUs, no GPUs found",
                stage="init_process_group",
            ),
            proof(
                "No CUDA GPUs are available",
                "No HIP GPUs are available",
                "no CUDA-capable device is detected",
                unless=("failed call to cuInit",),  # TensorFlow says so on import, and carries on
            ),
            likely(
                "Attempting to deserialize object on a CUDA device but torch.cuda.is_available()",
                "No supported gpu backend found",
                "No GPU found. A GPU is needed for quantization",
                "Unable to proceed, no GPU resources available",
                "But your machine only has: []",
                "CUDAAccelerator can not run on your system",
                "can only be used on CUDA … devices",
                "CUDA is required but not available for bitsandbytes",
                "Unsloth: No NVIDIA GPU found",
                "Unsloth cannot find any torch accelerator",
                "FSDP needs a non-CPU accelerator device",
                "0 active drivers ([]). There should only be one",
                "Flash Attention 2 is not available on CPU",
                "Cannot access accelerator device when none is available",
                "Error: fp16 mixed precision requires a GPU",
                "Error: No GPUs available",
                "Error: CUDA is not available",
                "Error: CUDA unavailable",
                "Error: No GPU found",
                "Error: Cannot find any GPU",
                "cuda runtime error (100)",
                "Error: No CUDA devices available",
                "Failed to infer device type",
                "Cannot initialize CUDA without ATen_cuda library",
                "Expected a cuda device, but got: cpu",
                "GPUAccelerator can not run on your system",
            ),
            likely(
                "Distributed package doesn't have NCCL built in",
                fix="This torch has no NCCL (a CPU-only, Windows or macOS build): install a Linux "
                'CUDA build, or use backend="gloo".',
                stage="init_process_group",
            ),
            clue(
                "Setting ds_accelerator to cpu (auto detect)",
                "but CUDA is not available. Disabling",
                "is set as true but no accelerator is found",
            ),
        ),
    ),
    Cause(
        id="driver-unavailable",
        group=GROUP,
        symptom="`CUDA unknown error`, `Can't initialize NVML`, or `The NVIDIA driver on your "
        "system is too old`; often `Your setup doesn't support bf16/gpu` follows",
        explanation="CUDA cannot start: the NVIDIA driver is missing, broken, out of the "
        "container's reach, or too old for this torch. Later errors about GPUs or bf16 "
        "follow from that.",
        fixes=(
            "Run `nvidia-smi`. If it fails too, restart the container, reload the driver or "
            "reboot; the training options are not at fault.",
        ),
        next_step="`%dist_doctor` starts NVML and CUDA in a new process and says why they fail.",
        explains=("no-gpu-visible", "arch-unsupported", "nccl-transport"),
        stage="startup",
        signs=(
            proof(
                "The NVIDIA driver on your system is too old",
                "CUDA driver version is insufficient for CUDA runtime version",
                "forward compatibility was attempted on non supported HW",
                "system has unsupported display driver / cuda driver combination",
                fix="Update the driver, or install a torch built for the CUDA version that "
                "`nvidia-smi` shows.",
            ),
            proof(
                "802: system not yet initialized",
                "(802) : system not yet initialized",
                "802 'system not yet initialized'",
                "error: system not yet initialized",
                fix="On a machine with NVSwitch, start the nvidia-fabricmanager service of the "
                "driver's own version.",
            ),
            proof(
                "Found no NVIDIA driver on your system",
                "Driver/library version mismatch",
                "couldn't communicate with the NVIDIA driver",
            ),
            likely(
                "CUDA driver initialization failed",
                "Unexpected error from cudaGetDeviceCount()",
                "Failed to initialize NVML",
                "NVMLError_DriverNotLoaded",
                "NVMLError_LibraryNotFound",
                "NVMLError_Unknown",
                "NVMLError_LibRmVersionMismatch",
                "Error: libnvidia-ml.so.1: cannot open shared object file",
                "libcuda.so cannot found",
                "API call is not supported in the installed CUDA driver",
                "could not select device driver … with capabilities: [[gpu]]",
                "nvidia-container-cli: requirement error",
                "nvidia-container-cli: initialization error",
                "nvmlInit_v2() failed",
                "nvmlInit_v2_() INTERNAL ASSERT FAILED",
                "Error: libcuda.so.1: cannot open shared object file",
                "CUDA driver is a stub library",
                "nvml error: driver not loaded",
                "NVML Shared Library Not Found",
                "CUDA unknown error - this may be due to an incorrectly set up environment",
                "Error 999: unknown error",
                "cuda runtime error (999)",
                "Can't initialize NVML … is_available() False",
                "Can't initialize NVML … GPU available: False",
            ),
            clue("Can't initialize NVML"),
        ),
    ),
    Cause(
        id="arch-unsupported",
        group=GROUP,
        symptom="`no kernel image is available`, or bf16, TF32 or FlashAttention is refused",
        explanation="The GPU's architecture is too old or too new for this build of torch or of "
        "a kernel library, or for the precision that was asked for.",
        fixes=(
            "Install builds that include the GPU's compute capability: compare "
            "torch.cuda.get_device_capability() with torch.cuda.get_arch_list().",
        ),
        next_step="`%dist_doctor` compares each GPU's compute capability with the build.",
        explains=("nccl-transport",),
        signs=(
            proof("no kernel image is available for execution on the device"),
            proof(
                "FlashAttention only supports Ampere GPUs or newer",
                "Bfloat16 is only supported on GPUs with compute capability",
                "Current CUDA Device does not support bfloat16",
                "requires .target sm_# or higher",
                "which is too old to be supported by the triton GPU compiler",
                "is not supported for the current GPU. Minimum capability",
                fix="Before Ampere, use fp16 in place of bf16 and TF32, and "
                'attn_implementation="sdpa" in place of FlashAttention.',
            ),
            likely(
                "Your setup doesn't support bf16",
                "--tf32 requires Ampere or a newer GPU arch",
                "bf16 mixed precision requires PyTorch >= 1.10 and a supported device",
                "Type bf16 is not supported",
                "Type fp16 is not supported",
                "CUBLAS_STATUS_NOT_SUPPORTED when calling … CUDA_R_16BF",
                "bf16 is only supported on A100",
                fix="If torch.cuda.is_available() is False, fix that first. Before Ampere, use "
                "fp16 in place of bf16 and TF32.",
            ),
            likely(
                "invalid device function",
                "named symbol not found",
                "CUBLAS_STATUS_ARCH_MISMATCH",
                "CUDNN_STATUS_ARCH_MISMATCH",
                "Expected is_sm80 … to be true",
                "Expected is_sm90 … to be true",
                "cutlassF: no kernel found to launch",
                "requires device with capability",
                "not supported in this architecture",
                "is not supported on your GPU",
                "is only supported on CUDA devices with compute capability",
                "is not defined for option 'gpu-name'",
                "invalid value for --gpu-architecture",
                "Unsupported conversion from bf16",
                "cublasLt ran into an error",
                "out of resource: shared memory, Required",
                "Cannot select: intrinsic %llvm.nvvm",
                "Unexpected mma -> mma layout conversion",
                "is not supported on this GPU architecture",
                "but your GPU has capability … too old",
            ),
            likely(
                "is not compatible with the current PyTorch installation",
                "PyTorch no longer supports this GPU because it is too old",
            ),
        ),
    ),
    Cause(
        id="gpu-hardware-fault",
        group=GROUP,
        symptom="`uncorrectable ECC error`, an NVLink error, or `GPU has fallen off the bus`",
        explanation="A GPU or its link failed. The script is not at fault.",
        fixes=(
            "Look for Xid lines in `dmesg` and for errors in `nvidia-smi -q -d ECC`, then have "
            "the GPU reset or replaced.",
            "Until then, leave that GPU or node out and resume from a checkpoint.",
        ),
        next_step="`%dist_doctor --collectives` checks each GPU and the links between them.",
        explains=("nccl-transport", "native-crash", "driver-unavailable", "no-gpu-visible"),
        signs=(
            proof(
                "uncorrectable ECC error",
                "uncorrectable NVLink error",
                "CUDA_ERROR_ECC_UNCORRECTABLE",
                "fallen off the bus",
                "GPU is lost",
                "NVMLError_GpuIsLost",
                "GPU requires reset",
            ),
            likely(
                "Unable to determine the device handle for GPU",
                "Invalid access of peer GPU memory over nvlink or a hardware error",
                "HW Exception by GPU node",
                *(f"NVRM: Xid (…): {code}," for code in _HARDWARE_XIDS),
                *(f"caused by previous Xid {code}" for code in _HARDWARE_XIDS),
                unless=("Nonfatal",),
            ),
        ),
    ),
    Cause(
        id="version-mismatch",
        group=GROUP,
        symptom="`cannot import name`, `undefined symbol`, or a library has no such attribute "
        "or keyword argument",
        explanation="The script and its libraries were written or built for different versions "
        "of each other.",
        fixes=(
            "Install the versions that the script was written for, or change the call to the "
            "installed version's API. `pip check` lists conflicts.",
        ),
        next_step="`%dist_doctor`, followed by your script, checks the installed versions against "
        "each other and "
        "against the script.",
        signs=(
            proof(
                ".so: undefined symbol",
                ".so.#: undefined symbol",
                "ImportError: undefined symbol",
                "not defined in file lib… with link time reference",
                "operator torchvision::nms does not exist",
                "were compiled with different CUDA",
                "version GLIBC_#.#' not found",
                "version GLIBCXX_#.#.#' not found",
                "version CXXABI_#.#.#' not found",
                "numpy.dtype size changed, may indicate binary incompatibility. Expected",
                "cuDNN version incompatibility",
                fix="Reinstall the package that fails to load, built for this torch and CUDA.",
                unless=("Warning:",),
            ),
            proof(
                "is required for a normal functioning of this module, but found",
                "we now require users to upgrade torch to at least",
                "Descriptors cannot be created directly",
                "Descriptors cannot not be created directly",
                "Found an incompatible version of",
            ),
            likely(
                "unrecognized arguments: --local-rank",
                "not used by the HfArgumentParser: ['--local-rank",
                fix="Since torch 2.0 the launcher passes --local-rank: use torchrun and read "
                "LOCAL_RANK from the environment.",
            ),
            likely(
                "Weights only load failed",
                fix="Since torch 2.6, torch.load defaults to weights_only=True. Pass False for a "
                "file that you trust, or upgrade the library that loads it.",
            ),
            likely(
                *(
                    f"{error} '{library}…"
                    for library in ("torch", "transformers", "peft", "accelerate", "trl")
                    for error in ("AttributeError: module", "Error: cannot import name … from")
                ),
                "No module named 'torch.",
                "No module named 'transformers.",
                "but Transformers does not recognize this architecture",
                "rope_scaling must be a dictionary with",
                "Tokenizer class … does not exist or is not currently imported",
                "Model architectures … are not supported for now",
                "is already used by a Transformers config",
                "infer_schema(func): Parameter … has unsupported type",
                "Loading a dataset cached in a LocalFileSystem is not supported",
                "can only be an entire path component",
                "'AdamW' object has no attribute 'train'",
                "OSError: libtorch… cannot open shared object file",
                "OSError: libcud… cannot open shared object file",
                "did not match any variant of untagged enum",
                "requires the latest version of bitsandbytes",
                "requires accelerate>=",
                "ImportError: libcud… cannot open shared object file",
                "ImportError: libnccl… cannot open shared object file",
                "ImportError: libcublas… cannot open shared object file",
                "ImportError: libtorch… cannot open shared object file",
                "the provided PTX was compiled with an unsupported toolchain",
                "RuntimeError: Numpy is not available",
                "ImportError: DLL load failed while importing",
                "CUDA Setup failed despite GPU being available",
                "no_sync context manager is incompatible with gradient partitioning",
                "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
                "Could not load library libcudnn",
                "Could not load symbol cudnn",
                "device kernel image is invalid",
                "Error: Feature type 'List' not found",
                "module 'numpy' has no attribute",
                "was removed in the NumPy 2.0 release",
                "Keras 3, but this is not yet supported in Transformers",
                "TrainingArguments.__init__() got an unexpected keyword argument",
                "Trainer.__init__() got an unexpected keyword argument",
                "Accelerator.… got an unexpected keyword argument",
                "Config.__init__() got an unexpected keyword argument",
                "got an unexpected keyword argument 'num_items_in_batch'",
            ),
            clue("A module that was compiled using NumPy 1.x cannot be run in"),
        ),
    ),
    Cause(
        id="extension-build-failed",
        group=GROUP,
        symptom="`Error building extension`, `ninja: build stopped`, or `CUDAMismatchException`",
        explanation="A C++ or CUDA extension that is compiled at first use did not build: the "
        "compiler or the CUDA toolkit is missing or does not match torch.",
        fixes=(
            "Install ninja, a supported g++ and the CUDA toolkit of torch.version.cuda, and point "
            "CUDA_HOME at it.",
            "Delete ~/.cache/torch_extensions and build once with one rank, or choose an option "
            "that needs no extension, such as torch's own AdamW.",
        ),
        next_step="`%dist_launch -n 1` shows the compiler's first error without the other ranks.",
        explains=("version-mismatch", "arch-unsupported"),
        signs=(
            proof(
                "Error building extension",
                "ninja: build stopped: subcommand failed",
                "Command '['ninja', '-v'… returned non-zero exit status",
                "Ninja is required to load C++ extensions",
                "Unable to JIT load the … op due to",
                "unable to compile CUDA op(s)",
                "unable to compile cuda/cpp extensions without a matching cuda version",
                "Failed to find C compiler",
                "CppCompileError: C++ compile error",
                "No working C++ compiler found",
            ),
            likely(
                "torch_extensions/….so: cannot open shared object file",
                "CUDA_HOME environment variable is not set",
                "nvcc fatal",
                "FAILED: ….cuda.o",
                "Error compiling objects for extension",
                "Failed building wheel for",
                "error: command '…' failed with exit",
                "fatal error: cannot execute 'cc1",
                "error trying to exec 'cc1",
                "unsupported GNU version",
                "ld: cannot find -lcu",
                "Installed CUDA version … does not match the version torch was compiled with",
                "fatal error: ….h: No such file or directory",
                "No such file or directory: '…bin/nvcc'",
                "Command '['which', 'c++']' returned non-zero exit status",
                "Command '['…gcc', … returned non-zero exit status",
                "The detected CUDA version … mismatches the version that was used to compile",
                "object has no attribute 'ds_opt_adam'",
                *(f"Error: No module named '{op}_adam'" for op in ("fused", "cpu")),
                unless=("compiler_compat", "libaio", "accepting this combination"),
            ),
        ),
    ),
)
