import pytest

from mlflow_bench.redaction import redact, redact_all
from tests.support.bench import TOY


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:p@ss@db/x", "postgresql://me:***@db/x"),
        ("https://abcdef123@github.com/a/b.git", "https://***@github.com/a/b.git"),
        ("https://host/x?a=1&access_token=abc&b=2", "https://host/x?a=1&access_token=***&b=2"),
        ("run w --hf-token abc --api_key=def", "run w --hf-token *** --api_key=***"),
        ("https://abcdef123:x-oauth-basic@github.com/a", "https://***:***@github.com/a"),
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
