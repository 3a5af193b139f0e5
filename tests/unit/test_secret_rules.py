"""What counts as a secret. Every one here is made up when the test runs."""

import base64
import random
import string

import pytest

from torchkiln.certify.image.secret_rules import in_file, in_instruction, in_variable


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length - 2)) + "7Q"


TOKEN, PASSWORD = "hf_" + made_up(34), made_up(20)
KEY = f"-----BEGIN RSA {'PRIVATE'} KEY-----\n{base64.b64encode(made_up(90).encode()).decode()}"
SITE = "/usr/lib/python3/dist-packages"


@pytest.mark.parametrize(
    ("path", "content"),
    [
        ("/root/.cache/huggingface/token", TOKEN),
        (f"{SITE}/ours/client.py", f"login('{TOKEN}')"),
        ("/opt/tests/run.py", f"login('{TOKEN}')"),
        ("/root/.ssh/id_rsa", KEY),
        ("/opt/account.json", KEY.replace("\n", "\\n")),
        ("/root/.netrc", f"machine api.wandb.ai\n  login user\n  password {PASSWORD}"),
        ("/etc/pip.conf", f"index-url = https://ci:{PASSWORD}@index.corp/simple"),
        ("/src/.git/config", f"url = https://oauth2:{PASSWORD}@git.corp/a.git"),
        ("/root/.docker/config.json", f'{{"auths": {{"r": {{"auth": "{PASSWORD}"}}}}}}'),
        ("/root/.aws/credentials", f"aws_secret_access_key = {made_up(40)}"),
        ("/root/.npmrc", f"//npm.corp/:_authToken={PASSWORD}"),
        ("/etc/profile.d/ours.sh", f"export WANDB_API_KEY='{made_up(40)}'"),
        ("/usr/src/app/.env", f"API_TOKEN={PASSWORD}"),
        ("/usr/local/share/latest/login", TOKEN),
        ("/opt/api_token", f"{PASSWORD}\n"),
        ("/opt/get.sh", f'curl -H "Authorization: Bearer {PASSWORD}" https://host'),
        ("/opt/get.sh", f"curl -sf -u ci:{PASSWORD} https://host"),
        ("/src/.git/config", f"url = https://{made_up(40)}@git.corp/a.git"),
        ("/opt/id", "AKIA" + made_up(16, string.ascii_uppercase)),
        ("/app/.env", "DEBUG=1\nDB_PASSWORD=hunter2\n"),
        ("/app/.env.production", "export PGPASSWORD='an old cat' # ours"),
        ("/app/prod.env", "SMTP_PASS=123456\r\n"),
        ("/app/.envrc", f"export OPENAI_KEY={made_up(32)}"),
        ("/app/.env.local", "DATABASE_URL=postgres://app:hunter2@db/app"),
        ("/app/.env.example", f"HF_TOKEN={TOKEN}"),
        (f"{SITE}/demo/.env", "DB_PASSWORD=correcthorse"),
        ("/app/.pgpass", "# ours\ndb.corp:5432:*:app:hunter"),
        ("/app/kaggle.json", '{"username":"me","key":"0a1b2c3d"}'),
        ("/app/_netrc", "machine git.corp login me password hunter"),
        ("/app/.pypirc", "[corp]\nusername: me\npassword: hunter"),
        ("/app/.git-credentials", "https://me:hunter@git.corp"),
        ("/app/.my.cnf", "[client]\npassword=hunter"),
        ("/app/.streamlit/secrets.toml", 'db_password = "hunter"'),
        ("/app/.kube/config", f"users:\n- user:\n    client-key-data: {made_up(200)}"),
        ("/app/.vault-token", f"hvs.{made_up(24)}"),
        ("/app/cosign.key", KEY.replace("RSA", "ENCRYPTED SIGSTORE")),
    ],
)
def test_a_secret_in_a_file_is_found(path, content):
    assert list(in_file(path, content.encode(), {}))


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (f"{SITE}/tornado/test/test.key", KEY),
        (f"{SITE}/transformers/testing_utils.py", TOKEN),
        ("/opt/README.md", "hf_" + "x" * 34),
        ("/opt/parse.py", f"BEGIN = '-----BEGIN RSA {'PRIVATE'} KEY-----'"),
        ("/opt/api.py", f"{KEY[:75]}..{KEY[75:]}"),
        ("/opt/values.yaml", f"{'PRIVATE'} KEY-----\r\n" + "name: some value\r\n" * 200),
        ("/opt/get.sh", 'curl -u "ci:$PASSWORD" -H "Authorization: Bearer $(cat f)" https://host'),
        ("/opt/table.txt", "Zm9v" + "AKIA" + made_up(16, string.ascii_uppercase)),
        ("/opt/tokenizer_config.json", '{"bos_token": "<|begin_of_text|>", "unk_token": "[UNK]"}'),
        (
            "/opt/train.yaml",
            "hf_token: ${HF_TOKEN}\nmax_token: 123456789012\ntokenizer: gpt2-medium-2",
        ),
        ("/etc/pip.conf", "# index-url = https://user:hunter22@host\nurl = https://u:${P}@host"),
        ("/app/.env.example", "API_KEY=sk-1234abcd5678\nDB=postgres://user:secret@localhost/db"),
        ("/app/sample.env", "DB_PASSWORD=hunter2"),
        ("/app/.pgpass.template", "db:5432:*:app:hunter2"),
        ("/app/.env", "A_PASSWORD=\nB_PASSWORD=changeme\nC_PASSWORD=${C}\nD_PASSWORD= # set it"),
        ("/app/.env", "API_KEY=<key>\nA_SECRET=...\nB_API_KEY=put-key-here\nC_API_KEY=EMPTY"),
        ("/app/.env", "MAX_TOKEN=4096\nAUTH=basic\nSORT_KEY=validation_loss_at_10\nPWD=/app"),
        ("/app/.env", f"PAD_TOKEN=<|pad_0|>\nFIRST_PASS=true\nSTRIPE_PUBLIC_KEY={PASSWORD}"),
        ("/app/.env", "DB_PASSWORD=op://vault/db/password\nDB_PASSWORD_FILE=secrets/db1"),
        ("/app/.pgpass", "#host:port:database:user:word\ndb:5432:*:app:<password>"),
        ("/app/kaggle.json", '{"username": "me", "key": "YOUR_KEY"}'),
        ("/app/.pypirc", "[pypi]\nusername = __token__"),
        (f"{SITE}/dotenv/tests/.env", "DB_PASSWORD=hunter2"),
    ],
)
def test_what_only_looks_like_one_is_not(path, content):
    assert not list(in_file(path, content.encode(), {}))


def test_a_login_file_from_powershell_is_read():
    content = "DB_PASSWORD=hunter2".encode("utf-16")
    assert list(in_file("/app/.env", content, {})) == ["a secret in DB_PASSWORD"]


def test_a_secret_that_the_build_was_given_is_found_in_any_file():
    content = b"\0\1" + PASSWORD.encode()
    assert list(in_file(f"{SITE}/tests/a.bin", content, {"ours": PASSWORD.encode()})) == ["ours"]


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("ANYTHING", TOKEN, True),
        ("WANDB_API_KEY", PASSWORD, True),
        ("DB_PASSWORD", "correcthorse", True),
        ("PIP_INDEX_URL", f"https://ci:{PASSWORD}@index.corp", True),
        ("TOKENIZERS_PARALLELISM", "false", False),
        ("DB_PASSWORD", f"Xk9${PASSWORD}", True),
        ("HF_TOKEN", "${FROM_THE_JOB}", False),
        ("HF_TOKEN", "", False),
        ("HF_TOKEN", "/run/secrets/hf", False),
        ("GPG_KEY", made_up(40), False),
        ("TORCHKILN_INPUTS", made_up(64), False),
    ],
)
def test_variables_and_build_arguments(name, value, is_secret):
    assert bool(list(in_variable(name, value))) == is_secret
    assert bool(list(in_instruction(f"RUN |1 {name}={value} /bin/sh -c make"))) == is_secret
