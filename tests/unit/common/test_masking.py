import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.common.masking import mask_environment, mask_text, mask_user
from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Error, Frame, Gpu, GpuProcess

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
        "Authorization: token {}",
        "authorization: bearer {}",
        "Proxy-Authorization: Basic {}",
        "train.py --pwd {}",
        "train.py -password {}",
        "train.py --db-pw={}",
        "Server=db;Pwd={};",
        "wandb_api_key           {}",
        "hub_token\t{}",
        "  wandb_key ...................... {}",
        "password    : {}",
        "api_key     = {}",
        "│ hf_token │ {} │",
        "| secret | {} |",
        "'password' => '{}'",
        "machine api.example.com login user password {}",
        "Your API key is {}",
        "curl -s -u ada:{} https://example.com",
        "https://hooks.slack.com/services/{}",
        "os.environ.setdefault('WANDB_API_KEY', '{}')",
        "    api_key: str = '{}'",
        "Settings(password=b'{0}', api_key=SecretStr('{0}'))",
        "OPENAI_API_KEY_PROD={}",
        "docker login -u ada -p {}",
        "sshpass -p '{}' rsync -a data node1:",
        "mysql -h db -u ada -p{} runs",
    ],
)
def test_named_secrets_are_masked(template):
    assert mask_text(template.format(SECRET)) == template.format("***")


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "sk-", "sk-proj-", "glpat-", "xoxb-"])
def test_tokens_of_a_known_shape_need_no_name(prefix):
    assert mask_text(f"using {prefix}{'aB3' * 12} now") == "using *** now"


def test_a_login_that_a_shell_echoes_is_masked():
    assert mask_text(f"+ wandb login --relogin {'a1' * 20}") == "+ wandb login --relogin ***"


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
        "Missing key: transformer.h.0.crossattention.weight",
        "timeout for key: store_based_barrier_key:2",
        "the password is wrong, and the token expired",
        "token      hello      0.93",
        "eval_pass: 0.53",
        "HF_TOKEN: not set",
        "pwd: /home/ada/project",
        "login(hub_token=args.hub_token)",
        'HF_TOKEN = os.environ["HF_TOKEN"]',
        "password = getpass()",
        "loss_token: nan, lr_token=1.5e-05, log_sig=-2.3, ms_token: 12.5ms",
        "pred_token = logits.argmax(-1); best_token = guess",
        "(conv_pw): Conv2d(3, 4) conv_pw=Conv2d(3, 4) pw=0.5",
        "Missing key: module.layer4.downsample1conv.weight",
        "hf_token: Optional[str] = None",
        "columns ['token', 'label'], os.getenv('HF_TOKEN', 'unset')",
        "--model_key llama3_8b_v2",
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


@pytest.mark.parametrize(
    ("environment", "words", "printed"),
    [
        ({"MY_SERVICE_TOKEN": "made-up-9921"}, (), "made-up-9921"),
        ({"TOKEN_HF": SECRET}, (), SECRET),
        ({"API_KEYS": SECRET}, (), SECRET),
        ({"DB_PASSWORD": "correct horse"}, (), "correct%20horse"),
        ({"AUTHORIZATION": f"Bearer {SECRET}"}, (), SECRET),
        ({"PROXY": f"http://ada:{SECRET}@proxy"}, (), SECRET),
        ({}, ("--pwd", "two words!"), "two words!"),
        ({}, (f"logger.api_key={SECRET}",), SECRET),
    ],
)
def test_a_secret_of_the_launch_is_masked_without_its_name(environment, words, printed):
    secrets = Secrets(secrets_in_launch(environment, words))
    assert secrets.mask(f"refused {printed}.") == "refused ***."


@pytest.mark.parametrize(
    ("named", "later"),
    [
        ("train.py --key input_ids", "KeyError: 'input_ids'"),
        ("password: required", "an argument is required"),
        ("param_key: model.layers.0.scale", "model.layers.0.scale has no gradient"),
        ("GOOGLE_CREDENTIALS=/etc/keys/sa1.json", "No such file: /etc/keys/sa1.json"),
    ],
)
def test_ordinary_words_and_paths_are_masked_only_where_they_are_named(named, later):
    secrets = Secrets()
    assert secrets.mask(named).endswith("***")
    assert secrets.mask(later) == later


def test_every_field_of_an_event_is_masked_by_what_any_field_names():
    frame = Frame("train.py", 3, "<module>", f'login(password="{SECRET}")')
    error = Error("OSError", f"refused {SECRET}", (frame,), cause=Error("KeyError", SECRET))
    server = GpuProcess(7, 1, f"serve.py --api-key {SECRET}")
    for event in (error, Sampled(1, 1, {}, (Gpu(0, processes=(server,)),))):
        assert repr(Secrets().mask_all(event)) == repr(event).replace(SECRET, "***")
