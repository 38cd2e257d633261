import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.common.masking import mask_environment, mask_text, mask_user
from nbdist.rank.probes.rendezvous import listener_on

SECRET = "s3cr3tValue99x"


@pytest.mark.parametrize(
    "template",
    [
        "HF_TOKEN={} torchrun train.py",
        "export WANDB_API_KEY='{}'",
        "AWS_SECRET_ACCESS_KEY={}",
        "PGPASSWORD={}",
        "train.py --hub_token {} --lr 1",
        "train.py --api-key={}",
        "train.py --token {}",
        "train.py ++logger.wandb.api_key={}",
        "train.py --env HF_TOKEN={}",
        "['train.py', '--password', '{}']",
        '{{"accessToken": "{}", "lr": 1}}',
        '{{\\"api_key\\": \\"{}\\"}}',
        "Arguments(hub_token='{}', seed=1)",
        'login(token="{}")',
        "os.environ['HF_TOKEN'] = '{}'",
        "password: {}",
        "Authorization: Bearer {}",
        "curl -H 'X-Api-Key: {}'",
        "https://ada:{}@example.com/repo.git",
        "redis://:{}@db:6379",
    ],
)
def test_named_secrets_are_masked(template):
    assert mask_text(template.format(SECRET)) == template.format("***")


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "sk-", "sk-proj-", "glpat-", "xoxb-"])
def test_tokens_of_a_known_shape_need_no_name(prefix):
    assert mask_text(f"using {prefix}{'aB3' * 12} now") == "using *** now"


def test_a_private_key_is_masked_whole():
    edge = "-----{} RSA PRIVATE KEY-----"
    assert mask_text(f"a\n{edge.format('BEGIN')}\nabc\ndef\n{edge.format('END')}\nb") == "a\n***\nb"


def test_a_long_secret_is_masked_to_its_end():
    assert (
        mask_text(f"password='{'long phrase ' * 50}' --token {'x1' * 500}")
        == "password='***' --token ***"
    )


def test_a_secret_in_a_query_is_masked():
    assert SECRET not in mask_text(f"https://example.com/x?a=1&sig={SECRET}&b=2")


@pytest.mark.parametrize(
    "text",
    [
        "generate.py --max_new_tokens 20 --tokenizer_name gpt2",
        "TOKENIZERS_PARALLELISM=false HF_TOKEN_PATH=/run/token",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "--eos_token <|im_end|> --pad_token [PAD] --text_key content",
        "--use_auth_token --lr 1e-4",
        "--use_auth_token True",
        "pad_token_id=50256, num_key_value_heads=8, hub_token=None",
        "KeyError: 'input_ids'",
        "Missing key: transformer.h.0.attn.weight",
        "{'loss': 1.2, 'num_tokens': 4096.0, 'mean_token_accuracy': 0.5}",
        "tokenizer.pad_token = tokenizer.eos_token",
        "key = self.k_proj(hidden_states)",
        "hf_hub_download failed for task-specific-fine-tuning-of-models",
        "tcp://127.0.0.1:29500 git@example.com:a/b.git",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
    ],
)
def test_what_only_sounds_secret_is_left(text):
    assert mask_text(text) == text


def test_an_environment_is_masked_by_name_and_by_value():
    plain = {"PWD": "/tmp", "SSH_AUTH_SOCK": "/tmp/s", "TOKENIZERS_PARALLELISM": "false"}
    hidden = {"DB_PASSWORD": "two words", "NBDIST_KEY": "abc", "PROXY": "http://a:b@proxy"}
    masked = {"DB_PASSWORD": "***", "NBDIST_KEY": "***", "PROXY": "http://a:***@proxy"}
    assert mask_environment(plain | hidden) == plain | masked


def test_the_user_is_masked_in_paths_only():
    text = "/home/bob/x.py /scratch/ada/y /tmp/cache_ada/z /opt/adam ada"
    assert (
        mask_user(text, "ada") == "/home/USER/x.py /scratch/USER/y /tmp/cache_USER/z /opt/adam ada"
    )


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.text(), st.text())
def test_a_secret_on_its_own_line_is_masked_whatever_surrounds_it(before, after):
    assert SECRET not in mask_text(f"{before}\nHF_TOKEN={SECRET}\n{after}")


def test_the_command_of_a_ports_holder_is_masked():
    server = (
        "import socket; held = socket.create_server(('127.0.0.1', 0));"
        "print(held.getsockname()[1], flush=True); input()"
    )
    command = [sys.executable, "-c", server, "--token", SECRET]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        told = listener_on(int(holder.stdout.readline()))
        holder.communicate(b"\n")
    assert told.startswith(f"pid {holder.pid} ")
    assert "--token" in told
    assert SECRET not in told
