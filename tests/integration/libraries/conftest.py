import json
import os

import pytest

from tests.conftest import SIMULATED

WORDS = [
    "<pad>",
    "<eos>",
    "<unk>",
    *["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree"],
]


@pytest.fixture
def triton_only_if_it_runs(tmp_path_factory, monkeypatch):
    """Simulated GPUs run no compiled kernel. Without Triton, trl uses torch's operators."""
    if SIMULATED:
        folder = tmp_path_factory.mktemp("no_triton")
        (folder / "sitecustomize.py").write_text('import sys\nsys.modules["triton"] = None\n')
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A folder with a tiny language model, its tokenizer, and a few sentences in `data`."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    vocabulary = tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>")
    splitter = tokenizers.Tokenizer(vocabulary)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    ).save_pretrained(folder)
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "data").mkdir()
    rows = [
        {"text": " ".join(WORDS[3 + (n * k + n // 10) % 10] for k in range(1, 7))}
        for n in range(32)
    ]
    (folder / "data" / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder
