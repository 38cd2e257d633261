from collections import Counter

import torch
from job import (
    out,
    rank,
    record,
    replica,
    train,
)

model, optimizer = replica()
schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=2)
options = {"with_stack": True, "profile_memory": True, "record_shapes": True, "with_flops": True}


def report(profile):
    names = [event.name for event in profile.events()]
    record(sorted(Counter(name for name in names if name.startswith(("aten::", "c10d::"))).items()))
    profile.export_chrome_trace(str(out / f"varies{rank}.json"))
    record("nn.Module: Linear" in (out / f"varies{rank}.json").read_text())


with torch.profiler.profile(schedule=schedule, on_trace_ready=report, **options) as profile:
    for _ in range(7):
        train(model, optimizer, 1)
        profile.step()
