"""The tests that the libraries of `oldest.txt` cannot run, with or without nbdist."""

from importlib.metadata import version

OLDEST_TORCH = version("torch").startswith("2.6.")

# By reason, parts of the tests' ids.
_TOO_OLD = {
    "torch 2.6 runs neither FSDP2 nor a pipeline schedule on the CPU": [
        "fsdp2]",
        "-offloaded_shards]",
        "-sharded_checkpoint]",
        "FSDP2]",
        "[cpu-fully_shard",
        "-pipeline]",
        "[fsdp-optimizer_step]",
        "test_ddp_adds_buckets_and_fsdp_divides_what_lasts",
        "test_a_stuck_cell_is_freed_twice",
        "test_no_batch_helps_when_the_optimizer_does_not_fit",
        "test_tensor_parallel_ranks_share_a_batch_under_fsdp",
        "[cpu-pp-",
        "[cpu-2d-",
        "test_the_error_that_a_pipeline_wraps",
        "test_pipelines_that_share_no_gradients",
        "test_stages_with_different_numbers_of_microbatches",
        "test_an_ok_says_what_was_checked",
        "-a pipeline's ",
        "-a save that each rank decides on]",
        "-generation ends early on one rank]",
        "-a module that one rank skips]",
        "-a batch that one rank skips]",
        "-uneven data, beside a break",
        "test_a_reason_that_is_not_seen",
        "-a full state dict for shards]",
        "-on rank 0 alone, before sharding]",
        "-a buffer after to_empty]",
        "-DTensors]",
        "-local tensors]",
        "-on a rank that gathered nothing]",
        "sharded_checkpoints_are_ok[saves",
    ],
    "torch 2.6 has no flight recorder for gloo": ["test_dumps_are_read_by_their_folder"],
    "torch 2.6 cannot load to `cpu:0`, as a Trainer on CPU ranks does to resume": [
        "test_saves_resumes_and_partial_loads_are_ok"
    ],
    "torch 2.6 cannot change the timeout of a gloo group": ["-caught_timeout]"],
    "torch 2.6 does not show a collective's reduce operation": ["reduce operations]"],
    "torch 2.6 does not say whether a loss's target is safe to read": ["one fixed batch, and"],
    "these compare nbdist with the newest accelerate's and trl's settings": [
        "test_accelerate_and_the_flags_of_torchrun",
        "--accelerate_config fsdp2",
    ],
}


def why_too_old(test_id):
    if not OLDEST_TORCH:
        return None
    return next((why for why, ids in _TOO_OLD.items() if any(i in test_id for i in ids)), None)
