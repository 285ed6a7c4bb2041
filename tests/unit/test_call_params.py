import collections
import dataclasses
import functools
from pathlib import Path

import pytest

from vramq.client import executor

RANDOM = "0a1b2c3d4e5f" * 3


def params(**kwargs):
    return executor.params_of(lambda **kwargs: None, (), kwargs)


@pytest.mark.parametrize(
    "name",
    [
        "aws_secret_access_key",
        "aws_access_key_id",
        "AWS_SESSION_TOKEN",
        "passwd",
        "pwd",
        "pass",
        "db_pass",
        "PGPASSWORD",
        "password2",
        "passphrase",
        "clientSecret",
        "secret_key",
        "apikey",
        "api_keys",
        "x-api-key",
        "X-Amz-Security-Token",
        "token",
        "hf_token",
        "accessToken",
        "hftoken",
        "slack_token",
        "use_auth_token",
        "auth",
        "Authorization",
        "credentials",
        "creds",
        "cookie",
        "private_key",
        "wandb_key",
        "openai.key",
        "github_pat",
        "jwt",
        "webhook_url",
    ],
)
def test_a_name_shows_a_credential(name):
    assert params(**{name: "opensesame"}) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("password", 1234),
        ("key", RANDOM),
        ("vendor_key", RANDOM),
        ("tokens", [RANDOM]),
        ("url", "https://ada:opensesame@example.test/data"),
        ("url", "https://opensesame@example.test/repo.git"),
        ("url", "redis://:open/sesame@example.test"),
        ("url", f"https://ada:{'x' * 300}@example.test"),
        ("url", "https://example.test/data?v=1&token=opensesame"),
        ("url", "https://example.test/data?X-Amz-Signature=opensesame"),
        ("url", "https://example.test/data?sv=1&sig=opensesame"),
        ("url", "https://hooks.slack.com/services/T0/B0/opensesame"),
        ("urls", ["https://example.test", "ftp://ada:opensesame@example.test"]),
        ("source", Path("https://ada:opensesame@example.test/data")),
        ("database", "ada:opensesame@tcp(db)/runs"),
        ("database", "host=db user=ada password=opensesame"),
        ("database", "Server=db;Uid=ada;Pwd=opensesame"),
        ("config", '{"lr": 1, "api_key": "opensesame"}'),
        ("command", "HF_TOKEN=opensesame python train.py"),
        ("command", "curl -u ada:opensesame example.test"),
        ("argv", ["--lr", "1", "--password", "opensesame"]),
        ("header", "Bearer opensesame"),
        ("header", ("X-Api-Key", "opensesame")),
        ("login", ("ada", "opensesame")),
        ("text", "-----BEGIN RSA PRIVATE KEY-----"),
        ("x", f"hf_{RANDOM}"),
        ("x", f"sk-proj-{RANDOM}"),
        ("x", "AKIA" + "EXAMPLE0" * 2),
        ("x", "aBcD/eFgH1" * 4),
        ("account", collections.namedtuple("Account", "user passwd")("ada", "opensesame")),
    ],
)
def test_a_value_shows_a_credential(name, value):
    assert params(**{name: value}) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", 512),
        ("max_new_tokens", "4096"),
        ("tokenizer", "bert-base-uncased"),
        ("pad_token", "<pad>"),
        ("eos_token_id", 2),
        ("token_dropout", 0.1),
        ("stop_tokens", ["</s>"]),
        ("key", "loss"),
        ("sort_key", "val_accuracy_top5"),
        ("keyword", "cats"),
        ("author", "ada"),
        ("passes", 3),
        ("pass_at_k", 10),
        ("use_auth", True),
        ("hf_token", None),
        ("token_file", "/etc/token"),
        ("revision", RANDOM),
        ("model", "meta-llama/Meta-Llama-3-8B-Instruct"),
        ("model", "Wav2Vec2ForSequenceClassification"),
        ("url", "https://example.test:8080/@ada/data?page=2"),
        ("repo", "git@example.test:lab/code.git"),
        ("image", f"torch:2.1@sha256:{RANDOM}"),
        ("flags", "--max-tokens 5 --sort-key loss"),
        ("metrics", ["loss", "pass@1"]),
        ("prompt", "Basic arithmetic: what is the secret of a good key?"),
    ],
)
def test_what_is_harmless_stays(name, value):
    assert params(**{name: value}) == {name: str(value)}


def test_credentials_stay_out_however_they_are_passed():
    def connect(user, password, port):
        pass

    @dataclasses.dataclass
    class Config:
        lr: float
        hidden: str = dataclasses.field(repr=False)

    of = executor.params_of
    assert of(connect, ("ada", "opensesame", 1), {}) == {"user": "ada", "port": "1"}
    assert of(functools.partial(connect, "ada"), ("opensesame", 1), {}) == {"port": "1"}
    assert of(functools.partial(connect, user="ada"), ("opensesame", 1), {}) == {"arg1": "1"}
    assert of(lambda *args, **kwargs: None, ("ada", "opensesame"), {"port": 1}) == {"port": "1"}
    assert of(lambda config: None, (Config(0.1, "opensesame"),), {}) == {"lr": "0.1"}
    assert of(lambda secrets: None, ({"db": "opensesame"},), {}) == {}
