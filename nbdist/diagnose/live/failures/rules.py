"""The rules that explain one rank's failure, in the order in which they are tried."""

from nbdist.diagnose.live.failures import (
    deaths,
    files,
    gpus,
    host,
    model,
    oom,
    replicas,
    sandbox,
    script,
)
from nbdist.diagnose.live.failures.case import Case, Explanation, Rule
from nbdist.diagnose.live.guard import attempt

RULES: tuple[Rule, ...] = (
    deaths.hard_death,
    deaths.worker_death,
    oom.out_of_memory,
    sandbox.refused_write,
    script.bad_usage,
    files.incomplete_checkpoint,
    files.file_race,
    files.unclosed_file,
    script.deliberate_stop,
    script.batch_sizes,
    replicas.unused_parameters,
    replicas.marked_twice,
    replicas.buffer_overwritten,
    replicas.gave_up_waiting,
    model.sharded_access,
    script.missing_name,
    model.lora_targets,
    model.no_gradient,
    model.non_finite,
    model.bad_index,
    model.dtypes,
    gpus.no_gpu,
    gpus.too_many_ranks,
    gpus.device_map,
    gpus.unbound_device,
    model.left_on_cpu,
    gpus.forked,
    gpus.architecture,
    host.port_in_use,
    host.no_space,
    files.unfit_checkpoint,
    script.match_catalogue,
)


def explain(case: Case) -> Explanation:
    for rule in RULES:
        if explanation := attempt(rule, case):
            return explanation
    return script.ordinary(case)
