import json
import random
import shlex
import string
from urllib.parse import quote

import pytest
from markdown_it import MarkdownIt

import mlflow_bench
from mlflow_bench import Refusal, redaction
from mlflow_bench.commands.resume import plan_again
from mlflow_bench.redaction import copy_redacted, redact, redact_all, redact_value
from mlflow_bench.report import markdown, terminal
from mlflow_bench.report.blocks import Folded, Line, Table
from mlflow_bench.results.journal import read_header
from tests.support.bench import TOY

NAMES = """
    api_key api-key apiKey API_KEY hf_token hf-token HF_TOKEN hub_token token access_token accessToken auth-token
    WANDB_API_KEY logger.wandb.api_key trainer.hub.token password db_password PGPASSWORD passphrase client_secret
    secret-access-key AWS_SECRET_ACCESS_KEY x-api-key X-Amz-Signature sig AccountKey wandb_key acme_key acme_token
    api_keys
"""
SPELLINGS = [
    "--{name} {value}",
    "--{name}={value}",
    "--{name} '{value}'",
    '--{name}="{value}"',
    "--{name} \\\n  {value}",
    "-{name} {value}",
    "{name}={value}",
    "+{name}={value}",
    "A=1,{name}={value},B=2",
    "{name}: {value}",
    "{name} = '{value}'",
    "-H '{name}: {value}'",
    "-H 'Authorization: Bearer {value}'",
    "https://127.0.0.1/data?x=1&{name}={value}&y=2",
    "https://me:{value}@127.0.0.1/data",
    "-H 'Authorization: Api-Key {value}'",
    "Server=db;Uid=me;Pwd={value};",
    "curl -u me:{value}",
    '{{"{name}": "{value}"}}',
    '{{"a":{{"{name}":"{value}"}}}}',
    '"{{\\"{name}\\": \\"{value}\\"}}"',
    "{{'{name}': ['{value}']}}",
    "['--{name}', '{value}']",
    "Namespace(lr=1, {name}='{value}')",
    "Config({name}={value})",
    "os.environ['{name}'] = '{value}'",
]
ORDINARY = """
    EOS_TOKEN=endoftext --eos_token endoftext pad_token=[PAD] --max_tokens 100000 MAX_NEW_TOKENS=100000 max_tokens: 4096
    --text_key instruction metric_key=eval_f1_score --sort-key length {"token": "hello"} --tokenizer gpt2
    hub_token=None hub_token=<HUB_TOKEN> --api-key $MY_KEY api_key=${oc.env:KEY} --use_auth_token --lr 1e-4
    --token_budget 100000 --api_key_file keys.txt cache_key=0a1b2c3d4e5f6a7b forward_pass=bfloat16 python -u train.py
    file.token_utils.py=0a1b2c3d4e5f TOKEN_LENGTHS=128,256,512 PASS_RATE=0.912345 TOKEN_DTYPE=uint16
    docker run -u 1000:1000 author=somebody first_token_ms=12.5 --bypass everything special_token=reserved0001abc
"""


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_remembered", set())


def made_up(choose):
    value = "".join(choose.choices(string.ascii_letters + string.digits, k=choose.randrange(12, 40)))
    return f"Zq{choose.randrange(10)}{value}{choose.choice(['', '', '-x_9', '+a/b==', '.c1'])}"


def planted(choose):
    value = made_up(choose)
    return value, choose.choice(SPELLINGS).format(name=choose.choice(NAMES.split()), value=value)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_in_any_spelling_is_masked_there_and_in_every_echo(spelling):
    choose = random.Random(spelling)
    for name in NAMES.split():
        value = made_up(choose)
        line = spelling.format(name=name, value=value)
        masked = redact(f"{value} was refused\n{line}{ORDINARY}")
        assert masked == f"*** was refused\n{line.replace(value, '***')}{ORDINARY}"
        assert redact(f"later: {quote(value, safe='')}") == "later: ***"


@pytest.mark.parametrize("value", ["abc", "correcthorse", "two words", "it's 1,2;3", 'pä"ss\\w0rd'])
def test_a_password_of_any_form_is_masked_in_a_command_line(value):
    words = ["--lr", "1", "--password", value, "--note", "kept"]
    assert redact_value("", words) == ["--lr", "1", "--password", "***", "--note", "kept"]
    assert redact(shlex.join(words)).replace("'", "") == "--lr 1 --password *** --note kept"


def test_a_program_s_prose_teaches_no_secret():
    assert redact("password: incorrect") == "password: ***"
    assert redact("the answer is incorrect") == "the answer is incorrect"


def test_a_text_artifact_changes_only_in_its_secrets_and_a_binary_one_not_at_all(tmp_path):
    text, binary = b"caf\xe9\r\napi_key: abc123\r\n", b"\0api_key=abc123"
    for content, expected in ((text, text.replace(b"abc123", b"***")), (binary, binary)):
        (tmp_path / "a").write_bytes(content)
        copy_redacted(tmp_path / "a", tmp_path / "b")
        assert (tmp_path / "b").read_bytes() == expected


LEAKY = """
    import json, os
    from dataclasses import dataclass
    from mlflow_bench import workload

    @dataclass
    class Config:
        args: str = ""
        api_key: str = ""
        fails: bool = False

    @workload(variants={"a": {}, "b": {"fails": True}}, passthrough="args", steps=1, warmup=0, rounds=1)
    def leaky(config: Config, trial):
        plan = json.loads(open(os.environ["PLAN"]).read())
        print(*plan["printed"], *plan["echoed"], sep="\\n")
        (trial.folder / "notes.txt").write_text("\\n".join(plan["echoed"] + plan["artifact"]))
        trial.artifact(trial.folder / "notes.txt")
        trial.warn(" ".join(plan["given"] + plan["warned"]))
        trial.describe(note=" ".join(plan["given"]))
        trial.effective(seen=" ".join(plan["given"]))
        trial.table("rows", [{"text": each} for each in plan["given"] + plan["table"]])
        for step in trial.steps():
            if config.fails:
                raise RuntimeError(" ".join(plan["echoed"] + plan["raised"]))
"""


def test_secrets_in_random_spellings_and_places_reach_no_file_table_or_output(bench, tmp_path_factory):
    choose = random.Random(0)
    kinds = ("args", "printed", "artifact", "warned", "table", "raised")
    places = {place: dict(planted(choose) for _ in range(12)) for place in kinds}
    parameter, variable, word = (made_up(choose) for _ in range(3))
    given = [parameter, variable, word, *places["args"]]
    plan = tmp_path_factory.mktemp("outside") / "plan.json"
    lines = {place: list(found.values()) for place, found in places.items()}
    plan.write_text(json.dumps(lines | {"given": given, "echoed": [*given, *places["printed"]]}))
    options = [f"--api_key={parameter}", "--", "--hub-token", word, *lines["args"], "--eos_token", "endoftext"]
    env = {"PLAN": str(plan), "ACME_TOKEN": variable}
    outcome = bench.run(bench.write("leaky.py", LEAKY), *options, env=env, code=1, track=True)

    assert "api_key looks like a secret" in outcome.text
    assert outcome.variant("a")["params"]["args"].endswith("--eos_token endoftext")
    assert bench.client().load_table("0", "rows.json", [outcome.variant("a")["run_id"]])["text"][0] == "***"
    files = [path for path in bench.folder.rglob("*") if path.is_file()]
    assert {"mlflow.db", "journal.jsonl", "notes.txt", "report.html", "round-0.txt"} <= {each.name for each in files}
    stored = {path: path.read_bytes() for path in files} | {"the terminal": outcome.text.encode()}
    secrets = [*given, *(each for found in places.values() for each in found)]
    assert [(name, each) for name, data in stored.items() for each in secrets if each[:12].encode() in data] == []


def test_escape_codes_are_dropped_from_what_a_program_said():
    said = "\x1b[2J\x1b]0;title\x07\x1b[31mno\x1b[0m \x1b(Bdevice\x08\x9b"
    assert redact(said) == redact_all({"reason": said})["reason"] == "no device"


def test_escape_codes_and_mentions_in_a_name_stay_plain_text():
    name = "\x1b[2J\x1b[31m@octo_cat, `@org/team|x me@example.com"
    blocks = [Line(name), Table(["variant"], [[name]]), Folded(name, [])]
    assert "\x1b" not in terminal.render(blocks) and "\x1b" not in markdown.render(blocks)
    page = MarkdownIt().enable("table").render(markdown.render(blocks))
    assert page.count("<code>@octo_cat</code>, `<code>@org/team</code>|x me@example.com") == 3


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
        ("--api-key Zq1aaaaaaaaaa Zq2bbbbbbbbbb SmolLM2-135M --seed 1", "--api-key *** *** SmolLM2-135M --seed 1"),
        ("api_key=['Zq1aaaaaaaaaa', 'Zq2bbbbbbbbbb'], n=1", "api_key=['***', '***'], n=1"),
        ("-H 'Cookie: id=1; session=Zq2bbbbbbbbbb' x", "-H 'Cookie: ***; session=***' x"),
        ("--notify https://hooks.slack.com/services/T0/B0/madeup", "--notify https://hooks.slack.com/services/***"),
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
