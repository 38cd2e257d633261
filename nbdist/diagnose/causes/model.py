"""Faults in the model, its adapters and its inputs."""

from nbdist.diagnose.causes.entry import Cause, clue, likely, proof, vague

GROUP = "Model"
_DTYPES = ("Half", "BFloat16", "Float", "Double", "Int", "Long", "Byte", "Char", "Bool")

CAUSES = (
    Cause(
        id="sharded-param-access",
        group=GROUP,
        symptom="`mat2 must be a matrix` or `'weight' must be 2-D` under FSDP or ZeRO-3",
        explanation="A weight was used while it was still sharded. FSDP and ZeRO-3 gather "
        "weights only inside the wrapped model's forward, which generate() and direct calls of "
        "submodules bypass.",
        fixes=(
            "Gather the weights around the call: FSDP.summon_full_params(model, recurse=False), "
            'register_fsdp_forward_method(model, "generate") for fully_shard, or '
            "deepspeed.zero.GatheredParameters.",
            "Call the wrapped model rather than its parts, or use DDP if the model fits. trl's "
            "GRPO gathers FSDP weights from 0.18 on.",
        ),
        next_step="`%dist_launch`, then `%dist_why`, names the sharded weight and the call that "
        "bypassed the wrapper.",
        signs=(
            likely(
                "mat2 must be a matrix, got 1-D tensor",
                "'weight' must be 2-D",
                "size mismatch, got … vec (#)",
                "size mismatch, got #, #x#,#",
                "out of bounds for storage of size 0",
                "got mixed torch.Tensor and DTensor",
                "The tensor has a non-zero number of elements, but its data is not allocated yet",
                "weight should have at least three dimensions",
                "shape '[-1, 0]' is invalid for input of size",
                "size of tensor a (0) must match the size of tensor b",
                "must match the size of tensor b (0) at non-singleton dimension",
                "Padding_idx must be within num_embeddings",
                "Cannot writeback when the parameter shape changes",
                "Fan in and fan out can not be computed for tensor with fewer than 2",
                "Cannot partition a param in flight",
                "still have inflight params",
                "recomputed metadata: {'shape': torch.Size([0])",
                "returned an invalid gradient at index # - got [0]",
                "parameters in the parameter fetch queue to be",
                "Expected weight to be of same shape as normalized_shape, but got weight of "
                "shape [0]",
                "the shape in current model is torch.Size([0])",
                "Error: {'id': #, 'status': 'NOT_AVAILABLE'",
                "Error: {'id': #, 'status': 'INFLIGHT'",
                "Attempted to access the data pointer on an invalid python storage",
                "Non-root FSDP instance's _is_root should not have been set",
            ),
        ),
    ),
    Cause(
        id="no-trainable-grad",
        group=GROUP,
        symptom="`element 0 of tensors does not require grad and does not have a grad_fn`",
        explanation="The loss is not connected to any trainable parameter: all are frozen, the "
        "graph was cut, or reentrant checkpointing got inputs that need no gradient.",
        fixes=(
            "With LoRA and gradient checkpointing, call model.enable_input_require_grads() or "
            "pass use_reentrant=False.",
            "Load a saved adapter with is_trainable=True, and keep no_grad(), detach() and "
            "item() out of the loss.",
        ),
        next_step="`%dist_step first_forward`, then `%dist_compare loss.requires_grad`.",
        stage="first_backward",
        signs=(
            proof(
                "does not require grad and does not have a grad_fn",
            ),
            proof(
                "is not needed when a module doesn't have any parameter that requires a gradient",
                stage="distribute",
            ),
            likely(
                "You cannot perform fine-tuning on purely quantized models",
                "optimizer got an empty parameter list",
                stage="after_model_load",
            ),
            likely("No inf checks were recorded for this optimizer", stage="optimizer_step"),
            likely(
                "none of output has requires_grad=True",
                "cannot register a hook on a tensor that doesn't require gradient",
                "One of the differentiated Tensors does not require grad",
            ),
            clue("None of the inputs have requires_grad=True. Gradients will be None"),
        ),
    ),
    Cause(
        id="lora-target-missing",
        group=GROUP,
        symptom="`Target modules ... not found in the base model`",
        explanation="LoRA's target_modules name no layer of this model that peft can adapt.",
        fixes=(
            'Use target_modules="all-linear", or names of linear layers from '
            "model.named_modules().",
        ),
        next_step="`%dist_launch`, then `%dist_why`, lists the targets that do exist.",
        stage="lora_wrap",
        signs=(
            proof(
                "not found in the base model. Please check the target modules",
                "Target modules … not found in the base model",
                "Please specify target_modules … in peft_config",
                "No modules were targeted for adaptation",
            ),
            likely(
                "is not supported. Currently, only … torch.nn.Linear",
                "All modules were excluded. This is likely unintended",
                "No target_modules passed but also no target_parameters found",
            ),
        ),
    ),
    Cause(
        id="dtype-mismatch",
        group=GROUP,
        symptom="`expected scalar type Half but found Float`, or "
        "`Attempting to unscale FP16 gradients`",
        explanation="An operation that needs one dtype got tensors of different dtypes.",
        fixes=(
            "Load the model in the dtype that you train in, and cast the inputs and any added "
            "layers to it, or run the forward under torch.autocast.",
        ),
        next_step="`%dist_launch`, then `%dist_why`, names the module and both dtypes.",
        signs=(
            proof(
                "Attempting to unscale FP16 gradients",
                "_amp_foreach_non_finite_check_and_unscale_cuda not implemented for 'BFloat16'",
                fix="fp16 mixed precision needs its trainable parameters in float32. Cast them, "
                "or train in bf16.",
                stage="optimizer_step",
            ),
            proof(
                "Must flatten tensors with uniform dtype",
                "FSDP expects uniform original parameter dtype",
                "FlatParameter requires uniform dtype",
                fix="Cast every parameter of an FSDP unit to one dtype; with QLoRA, set "
                "bnb_4bit_quant_storage to it.",
                stage="distribute",
            ),
            proof(
                "expected scalar type … but found",
                "mat1 and mat2 must have the same dtype",
                "self and mat2 must have the same dtype",
                "to have the same dtype, but got",
                "Found dtype … but expected",
                "Expected object of scalar type … but got scalar type",
                "Index put requires the source and destination dtypes match",
                "to have one of the following scalar types",
                "FlashAttention only support fp16 and bf16 data type",
            ),
            likely(
                "Input type (…) and weight type (…) should be the same",
                "Input type (…) and bias type (…) should be the same",
                unless=(
                    "(torch.FloatTensor) and weight type (torch.cuda.Float",
                    "(torch.cuda.FloatTensor) and weight type (torch.Float",
                ),
            ),
            likely(
                "must have the same dtype",
                "to have the same dtype",
                "must have the same type as input tensor",
                "expected dtype … but got dtype",
                "to have scalar type … but got",
                "can't be cast to the desired output type",
                "mixed dtype (CPU): expect",
                "Expected attn_mask dtype to be bool or",
                "invalid dtype for bias - should match query's dtype",
                "attempting to assign a gradient with dtype",
                "Tensors of the same index must be on the same device and the same dtype",
                "Cannot flatten integer dtype tensors",
                "Invalid usage of tensors with different dtypes",
                "FSDP expects uniform reduce dtype",
                "FSDP reduce-scatter expects uniform gradient dtype",
                "expected target dtype to be Long",
                "Expected object of type … but found type",
                "Input and hidden tensors are not the same dtype",
                "masked_scatter_: expected self and source to have same dtypes",
                "Both operands must be same dtype",
                "cannot be converted to type at::Half without overflow",
                "Got unsupported ScalarType BFloat16",
                *(f"not implemented for '{dtype}'" for dtype in _DTYPES),
            ),
        ),
    ),
    Cause(
        id="index-out-of-range",
        group=GROUP,
        symptom="`index out of range in self`, or `device-side assert triggered` after "
        "`srcIndex < srcSelectDimSize`",
        explanation="A token id, position or label is outside the table that it indexes.",
        fixes=(
            "After adding tokens, call model.resize_token_embeddings(len(tokenizer)).",
            "Truncate inputs to the model's maximum length, and keep labels below the number of "
            "classes (or at -100).",
        ),
        next_step="`%dist_launch --device cpu`, then `%dist_why`, names the index and the size "
        "of the table.",
        signs=(
            proof(
                "index out of range in self",
                "srcIndex < srcSelectDimSize",
                "t >= 0 && t < n_classes",
                "cur_target >= 0 && cur_target < n_classes",
                "IndexError: Target # is out of bounds",
                "IndexError: Target -# is out of bounds",
                "Assertion … index out of bounds",
                "Class values must be smaller than num_classes",
                "index out of range: Tried to access index",
            ),
            likely(
                "index # is out of bounds for dimension # with size",
                "index -# is out of bounds for dimension # with size",
            ),
            likely(
                "Assertion indexAtDim <",
                "Assertion dstIndex < dstAddDimSize",
                "Assertion indexValue >= 0 && indexValue <",
                "Assertion idx_dim >= 0 && idx_dim < index_size",
                "Assertion ind >=0 && ind < ind_dim_size",
            ),
            vague("device-side assert triggered", "thread: [#,#,#] Assertion …index"),
            clue("Token indices sequence length is longer than the specified maximum"),
        ),
    ),
    Cause(
        id="non-finite",
        group=GROUP,
        symptom="The loss is `nan`, the loss scale reaches its minimum, or "
        "`probability tensor contains either inf, nan`",
        explanation="A loss, gradient or activation became NaN or infinite.",
        fixes=(
            "Train in bf16 or float32 rather than fp16, lower the learning rate, and clip "
            "gradients.",
            "Look for a batch whose labels are all -100, and for a log or a division of zero.",
        ),
        next_step="`%dist_launch` catches the first NaN and names the rank that produced it.",
        signs=(
            proof("probability tensor contains either inf, nan or element < 0", stage="generate"),
            proof("Current loss scale already at minimum", stage="training"),
            proof(
                "returned nan values in its",
                "for gradients from parameters is non-finite",
                "Minimum loss scale reached",
                "found NaN in local",
                "Unexpected result nan",
                "Detected inf/nan during batch_number",
            ),
            likely(
                "Loss is nan",
                "Loss is inf,",
                "Loss became infinite or NaN",
                "Error: NaN detected",
                "Error: Input contains NaN",
                "cannot convert float NaN to integer",
                "but found invalid values: tensor(…nan",
                "matrix contains invalid numeric entries",
                "Assertion !isnan(",
                "input_val >= zero && input_val <= one",
                "all elements of input should be between 0 and 1",
                "Training has diverged",
                "non-finite loss, ending training",
                "invalid multinomial distribution (encountering probability entry",
                "_assert_async_cuda_kernel: … Assertion input[0] != 0",
                "reducing loss scale to 0.0",
                "Attempted loss scale: 1, reducing to 1",
                "Attempted loss scale: 0.0, reducing to 0.0",
            ),
        ),
    ),
)
