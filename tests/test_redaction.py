from urllib.parse import quote

import pytest

import mlflow_bench
from mlflow_bench import Refusal
from mlflow_bench.commands.resume import plan_again
from mlflow_bench.redaction import redact, redact_all
from mlflow_bench.results.journal import read_header
from tests.support.bench import TOY


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:p@ss@db/x", "postgresql://me:***@db/x"),
        ("https://abcdef123@github.com/a/b.git", "https://***@github.com/a/b.git"),
        ("https://host/x?a=1&access_token=abc&b=2", "https://host/x?a=1&access_token=***&b=2"),
        ("run w --hf-token abc --api_key=def", "run w --hf-token *** --api_key=***"),
        ("https://abcdef123:x-oauth-basic@github.com/a", "https://***:***@github.com/a"),
        ("postgresql://me:pa/ss@db/x", "postgresql://me:***@db/x"),
        ("env=A=1,HF_TOKEN=abcdefg,B=2", "env=A=1,HF_TOKEN=***,B=2"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer ***'}"),
        ("sk-proj-a_" + "B7" * 20, "***"),
        ("sk-learn-gradient-boosting-large MAX_NEW_TOKENS=100000 EOS_TOKEN=<|end|> http://[::1]:5000/a@b", None),
        ("hf_" + "a" * 34, "***"),
        ("--eos_token x --max-tokens 5 ssh://git@host/a http://host:5000/a@b", None),
    ],
)
def test_secrets_are_masked_and_the_rest_is_kept(text, expected):
    assert redact(text) == (expected or text)


def test_a_password_that_is_also_part_of_a_place_does_not_hide_the_place(monkeypatch):
    monkeypatch.setenv("DATABASE", "postgresql://mlflow:mlflow@db/x")
    monkeypatch.setenv("DB_PASSWORD", "project")
    event = {"uri": "sqlite:////project/mlflow.db", "command": "mlflow-bench run project"}
    assert redact_all(event) == event | {"command": "mlflow-bench run ***"}


def test_a_secret_of_the_environment_reaches_no_file_and_no_output(bench):
    secret = "s3cr3t-value"
    outcome = bench.run(TOY, "--note", secret, "--rounds=1", env={"MY_SERVICE_TOKEN": secret}, track=True)
    assert "note looks like a secret" in outcome.text
    assert secret not in outcome.text
    assert "output of a: ***" in (bench.folders()[0] / "output/variant-0/round-0.txt").read_text()
    assert [path for path in bench.folder.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()] == []


SECRET_VARIABLES = """
    PGPASSWORD HF_TOKEN_READ GITHUB_PAT DB_PASS SECRET_KEY_BASE MYSQL_PWD AWS_SECRET_ACCESS_KEY NGC_APIKEY OPENAI_KEY2
    SSH_PASSPHRASE AZURE_STORAGE_CONNECTION_STRING npm_config_authtoken
"""


@pytest.mark.parametrize("name", SECRET_VARIABLES.split())
@pytest.mark.parametrize("value", ["/madeup+12", "made\nup 'key'"])
def test_a_secret_variable_is_masked_however_it_is_printed(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert "made" not in redact(f"{value} {[value]} {quote(value, safe='')}")


@pytest.mark.parametrize(
    "name", ["PWD", "OLDPWD", "LD_LIBRARY_PATH", "TOKENIZERS_PARALLELISM", "HF_TOKEN_PATH", "KEY_NAME", "BYPASS"]
)
def test_other_variables_are_not(monkeypatch, name):
    monkeypatch.setenv(name, "ordinary")
    assert redact("ordinary") == "ordinary"


def test_the_path_of_a_key_is_no_secret(monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", __file__)
    assert redact(__file__) == __file__


def test_names_and_the_journal_s_words_are_never_masked(inside, monkeypatch):
    for number, word in enumerate(["finished", "baseline", "candidate", "sequential"]):
        monkeypatch.setenv(f"DB{number}_PASSWORD", word)
    variants = {"baseline": {}, "candidate": {"note": "baseline"}}
    result = mlflow_bench.run(TOY, variants=variants, rounds=1, schedule="sequential", offline=True)
    assert [(each.name, each.status, each.params["schedule"], each.params["note"]) for each in result.variants] == [
        ("baseline", "finished", "sequential", ""),
        ("candidate", "finished", "sequential", "***"),
    ]


@pytest.mark.parametrize("axis", ["vary", "matrix"])
def test_secrets_that_are_varied_give_different_names_and_reach_no_file(inside, axis):
    secrets = [f"hf_{letter * 34}, too" for letter in "ab"]
    result = mlflow_bench.run(TOY, variants="a", rounds=1, offline=True, **{axis: {"note": secrets}})
    assert len({each.title for each in result.variants}) == 2
    assert [path for path in inside.folder.rglob("*") if path.is_file() and b"hf_aaaa" in path.read_bytes()] == []
    with pytest.raises(Refusal, match="held a secret"):
        plan_again(read_header(result.folder / "journal.jsonl"))
