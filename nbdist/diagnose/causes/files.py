"""Checkpoints that are not whole or do not fit, and files that several ranks use at once."""

from nbdist.diagnose.causes.entry import Cause, likely, proof

GROUP = "Checkpoints and files"

_STRIP_THE_PREFIX = (
    "The keys differ by a wrapper's prefix, such as `module.` or `_orig_mod.`: save from the "
    "unwrapped model (model.module) and load into one, or strip the prefix from the keys."
)
_PREFIXES = ("module.", "_orig_mod.")

CAUSES = (
    Cause(
        id="weights-not-loaded",
        group=GROUP,
        symptom="A resumed or pretrained model is no better than a fresh one, or `Found missing "
        "adapter keys`",
        explanation="A load matched little or nothing of the model, or some of its tensors were "
        "never initialised.",
        fixes=(
            "Make the checkpoint's keys match the model's, and load with strict=True or check the "
            "missing keys that the call returns.",
            "After to_empty(), load or initialise every parameter and buffer.",
        ),
        next_step="`%dist_launch` names the load, and the keys that did not match.",
        outcome="suspect",
        stage="model_load",
        signs=(
            likely(
                *(f"not used when initializing …: ['{prefix}" for prefix in _PREFIXES),
                *(f"unexpected_keys=['{prefix}" for prefix in _PREFIXES),
                *(f"unexpected keys in the checkpoint model loaded: ['{p}" for p in _PREFIXES),
                "_orig_mod.… | UNEXPECTED |",
                fix=_STRIP_THE_PREFIX,
                unless=("missing_keys=[]",),
            ),
            likely(
                "Found missing adapter keys while loading the checkpoint",
                "Loading adapter weights from … led to missing keys in the model",
                fix="Load the adapter onto the same class of base model that it was trained on, "
                "and save it from the unwrapped, uncompiled model.",
            ),
            likely(
                "Cannot copy out of meta tensor; no data",
                "to a meta parameter in the current model, which is a no-op",
                fix="The model is still on the meta device: load with assign=True, or call "
                "to_empty() before the load.",
            ),
        ),
    ),
    Cause(
        id="checkpoint-incomplete",
        group=GROUP,
        symptom="`copying a param with shape torch.Size([0]) from checkpoint`, or a checkpoint "
        "that is far too small",
        explanation="The checkpoint holds empty tensors, or only one rank's shard of them.",
        fixes=(
            "Gather the full state dict on every rank, and save that from one: "
            "accelerator.get_state_dict(model), get_model_state_dict with full_state_dict=True, "
            "or stage3_gather_16bit_weights_on_model_save for ZeRO-3.",
            "The file cannot be repaired. If DeepSpeed's own checkpoint exists, zero_to_fp32.py "
            "makes the weights from it.",
        ),
        next_step="`%dist_launch`, with the command that saved it, names the save as it happens.",
        explains=("checkpoint-mismatch", "sharded-param-access"),
        outcome="suspect",
        signs=(
            proof("copying a param with shape torch.Size([0]) from checkpoint"),
            likely(
                "with shape torch.Size([#]) from checkpoint, the shape in current model is "
                "torch.Size([#, #",
                "ckpt: torch.Size([0]) vs model:",
                "ckpt: torch.Size([#]) vs model: torch.Size([#, #",
                "found shape torch.Size([0]) in the checkpoint",
                "Trying to set a tensor of shape torch.Size([0]) in",
                "Trying to set a tensor of shape torch.Size([#]) in … (which has shape "
                "torch.Size([#, #",
                "Unexpected key(s) in state_dict: …_flat_param",
                "Removed shared tensor {…norm.weight…} while saving",
                "Removed shared tensor {…proj.weight…} while saving",
                "Error while deserializing header: InvalidHeaderDeserialization",
            ),
        ),
    ),
    Cause(
        id="checkpoint-mismatch",
        group=GROUP,
        symptom="`The checkpoint being loaded used a DP world size of 8`, or `Error(s) in loading "
        "state_dict`",
        explanation="The checkpoint was saved by another number of ranks, or in another layout, "
        "than this run expects.",
        fixes=(
            "Resume with the number of ranks, the sharding and the model that saved it, or load "
            "only the weights, without the optimizer's state.",
            "To change the number of ranks, convert it first (DeepSpeed's ds_to_universal.py or "
            "zero_to_fp32.py), or save with torch.distributed.checkpoint, which reshards.",
        ),
        next_step="`%dist_launch` keeps the rank at the load, where `%%dist` shows the keys and "
        "shapes on both sides.",
        signs=(
            proof(
                "The checkpoint being loaded used a DP world size of",
                "optimizer state partitioning with a new world size is not currently supported",
                "Loading a checkpoint for MP=# but world size is",
            ),
            likely(
                *(f"Unexpected key(s) in state_dict: {prefix}" for prefix in _PREFIXES),
                *(f"Missing key(s) in state_dict: {prefix}" for prefix in _PREFIXES),
                fix=_STRIP_THE_PREFIX,
            ),
            likely(
                "Missing key(s) in state_dict",
                "Unexpected key(s) in state_dict",
                "from checkpoint, the shape in current model is",
                "Missing key in checkpoint state_dict",
                "Size mismatch between saved torch.Size",
                "You set ignore_mismatched_sizes to False",
                fix="Build the model as it was when the checkpoint was saved: the same layers, "
                "sizes, adapters and parallel layout.",
                unless=("the shape in current model is torch.Size([0])",),
            ),
            likely(
                "loaded state dict contains a parameter group that doesn't match the size",
                "loaded state dict has a different number of parameter groups",
                fix="Build the optimizer over the same trainable parameters, in the same groups, "
                "as when it was saved, or resume without its state.",
            ),
            likely(
                "Local world size at save time was",
                "Global world size at save time was",
                "Local rank at save time was",
                "Expected # of *_optim_states.pt under … but found",
                "The following zero checkpoints paths are missing",
                "checkpoint count # is different from saved mp_world_size",
                "value from checkpoint (#) is not equal to the input argument value",
                "Global shape mismatch for loaded",
            ),
        ),
    ),
    Cause(
        id="file-race",
        group=GROUP,
        symptom="Now and then, `FileNotFoundError`, `FileExistsError` or `Ran out of input` on "
        "some ranks",
        explanation="Several ranks change one file, or one reads it before another has written it.",
        fixes=(
            "Write, rename and delete shared files on one rank, and call dist.barrier() on all "
            "ranks before any other uses them.",
            "Give what each rank writes a name of its own, and make folders with exist_ok=True.",
        ),
        next_step="`%dist_launch` names both ranks' lines, also in a run that the race spares.",
        signs=(
            likely("Stale file handle"),
            likely(
                "module 'transformers_modules.…' has no attribute",
                fix="The ranks copy a model's remote code to one cache at once: load it on rank 0 "
                "first, as in `with accelerator.main_process_first():`.",
            ),
        ),
    ),
)
