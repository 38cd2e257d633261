"""How close `nbdist estimate` comes to real CPU runs, and what a 7B estimate costs.

    python benchmarks/estimates.py

The reference is torch's own profiler, which shares no code with the estimate and also sees the
scratch memory inside kernels.
"""

import json
import resource
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import nbdist
from nbdist.common.units import size
from nbdist.estimation.workload import Workload

MAX_ERROR, MAX_SECONDS, MAX_RAM = 0.01, 30, 1.5e9

LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
SMALL = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 8000}
CONFIGS = {
    "llama": {"model_type": "llama", "intermediate_size": 688, **SMALL},
    "qwen2": {"model_type": "qwen2", "intermediate_size": 688, "num_key_value_heads": 2, **SMALL},
    "gpt2": {"model_type": "gpt2", "n_embd": 256, "n_layer": 4, "n_head": 8, "vocab_size": 8000},
    "opt": {"model_type": "opt", "ffn_dim": 1024, **SMALL},
}
SETTINGS = {
    "full": {"batch_size": 4, "seq_len": 128},
    "full, batch 1 x 16": {"batch_size": 1, "seq_len": 16},
    "LoRA": {"batch_size": 4, "seq_len": 128, "lora_r": 8},
    "checkpointing": {"batch_size": 4, "seq_len": 256, "checkpointing": True},
}


def real_peak(folder, batch_size, seq_len, lora_r=None, checkpointing=False):
    """The most bytes that torch's CPU allocator holds during two real AdamW steps."""
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.profiler.profile(profile_memory=True) as profile:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if lora_r:
            model = peft.get_peft_model(model, peft.LoraConfig(r=lora_r))
        optimizer = torch.optim.AdamW(p for p in model.train().parameters() if p.requires_grad)
        for _ in range(2):
            tokens = torch.randint(5, 1000, (batch_size, seq_len))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def write(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def cost_of_7b(scratch):
    model, began = write(LLAMA_7B, scratch / "7b"), time.monotonic()
    estimate = nbdist.estimate(model, nproc=1, seq_len=512, dtype="fp16", lora_r=8)
    seconds, used = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    ram, cpu = used.ru_maxrss * 1024, used.ru_utime + used.ru_stime
    cost = f"{seconds:.0f} s ({cpu:.0f} s of CPU) and {size(ram)} of RAM"
    print(f"7B, LoRA: {size(estimate.peak_bytes)}, found in {cost}", flush=True)
    return seconds <= MAX_SECONDS and ram <= MAX_RAM


def errors(scratch):
    """In this process, which spares each estimate the import of transformers."""
    from nbdist.estimation.simulation.step import simulate

    for name, config in CONFIGS.items():
        model = write(config, scratch / name)
        for title, setting in SETTINGS.items():
            peak = simulate(Workload(model=model, nproc=1, device="cpu", dtype="fp32", **setting))
            real = real_peak(model, **setting)
            error = sum(peak.parts.values()) / real - 1
            print(f"{name:6} {title:19} real {size(real):>9}  error {error:+.2%}", flush=True)
            yield abs(error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cheap = cost_of_7b(Path(scratch))
        worst = max(errors(Path(scratch)))
    print(f"worst error {worst:.2%}")
    sys.exit(0 if cheap and worst <= MAX_ERROR else 1)
