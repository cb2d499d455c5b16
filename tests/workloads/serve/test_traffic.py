"""Users' own rows, traces and conversations, as a mock receives them."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from mlflow_bench import Refusal
from mlflow_bench.workloads.serve import traffic
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.prose import Prose, TraceText
from mlflow_bench.workloads.serve.rows import Row
from tests.support.models import tiny_tokenizer

SYSTEM = {"role": "system", "content": " ".join(f"rule{number}" for number in range(300))}
TOOLS = [{"type": "function", "function": {"name": "moor", "parameters": {"type": "object"}}}]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def words(tmp_path):
    """A tokenizer that counts as the mock does."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder := tmp_path / "words").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def write(tmp_path):
    def file(rows, name="rows.jsonl"):
        (path := tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return path

    return file


@pytest.fixture
def read(tmp_path, words):
    """Gives the traffic of a file, and its sessions' rows."""

    def sessions(path, seed=0, **options):
        made = traffic.make_traffic(Config(prompt_file=path, **options), tmp_path, lambda: words, seed, print)
        with open(made.path, "rb") as file:
            return made, [[traffic.read_row(file, offset) for offset in session] for session in made.sessions]

    return sessions


def test_a_row_reaches_the_server_with_its_tools_fields_parts_and_length(run, mock, write):
    parts = [{"type": "text", "text": "Moor it."}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    form = {"type": "json_object"}
    logged = {"model": "old", "messages": [user("As JSON.")], "response_format": form, "max_tokens": 900, "top_k": 3}
    rows = [
        {"messages": [user(parts)], "tools": TOOLS, "max_completion_tokens": 5, "label": "no field"},
        {"request": logged, "response": {"usage": {"completion_tokens": 7}}},
        {"prompt": "Plain.", "output_tokens": 9},
    ]
    url = mock()
    served = run(url=url, prompt_file=write(rows))
    by_length = {body["max_tokens"]: body for body in mock.requests()}
    assert by_length.keys() == {5, 7, 9} and "new_tokens" not in served.effective
    assert (by_length[5]["tools"], by_length[5]["messages"][0]["content"][1:]) == (TOOLS, parts)
    assert "label" not in by_length[5] and by_length[5]["ignore_eos"]
    assert [by_length[7].get(name) for name in ("model", "response_format", "top_k", "ignore_eos")] == [
        *("mock", form, 3, None)
    ]
    run(url=url, prompt_file=write(rows), new_tokens="20-23")
    assert {body["max_tokens"] for body in mock.requests()} == {5, 7, 9, 20, 21, 22, 23}
    with pytest.raises(Refusal, match="the rows set top_k themselves"):
        run(url=url, prompt_file=write(rows), top_k=5)


ASKED = {"messages": [user([{"type": "image_url", "image_url": {"url": "data:,"}}])], "max_tokens": 4000}
USAGE = {"usage": {"completion_tokens": 7}}


@pytest.mark.parametrize(
    "row",
    [
        {"request": json.dumps(ASKED), "response": json.dumps(USAGE)},
        {"request": {"url": "/v1/chat/completions", "body": ASKED}, "response": {"status_code": 200, "body": USAGE}},
        {"messages": ASKED["messages"], "max_new_tokens": 7, "n": "1"},
    ],
)
def test_a_logged_request_has_its_answer_s_length_however_the_log_wraps_them(read, write, row):
    _, [[sent]] = read(write([row]))
    assert (sent.messages, sent.new_tokens, sent.fields) == (ASKED["messages"], 7, {})


def test_a_system_prompt_is_shared_within_a_trial_and_never_between_two(run, mock, write):
    url, path = mock("--cache"), write([{"messages": [SYSTEM, user(f"why {number} " * 10)]} for number in range(2)])
    for _ in range(2):
        served = run(url=url, prompt_file=path)
        # Of 332 words, the rows share the system prompt, both tags and "why". Neither is cached when it comes again.
        assert all(306 <= row["cached_tokens"] <= 313 for row in served.table) and "cache" not in served.doubts
    assert len({body["messages"][0]["content"] for body in mock.requests()}) == 2


def test_a_row_s_own_system_prompt_is_new_each_time_that_it_is_sent(run, mock, write):
    rows = [{"messages": [SYSTEM | {"content": f"{number} {SYSTEM['content']}"}, user("Why?")]} for number in range(2)]
    assert run(url=mock("--cache"), prompt_file=write(rows)).values["cached_percent"] < 3


@pytest.mark.parametrize("own", [[], [SYSTEM]])
def test_a_system_field_beside_the_messages_is_sent_once(run, mock, write, own):
    run(url=mock(), prompt_file=write([{"system": SYSTEM["content"], "messages": [*own, user("Why?")]}]))
    for body in mock.requests():
        assert [turn["role"] for turn in body["messages"]] == ["system", "user"] and "system" not in body


def test_an_agent_s_log_is_sent_in_its_sessions_and_cached_as_it_was(run, mock, write):
    def request(agent, steps):
        said = [SYSTEM, user(f"task {agent}")]
        for step in range(steps):
            said += [{"role": "assistant", "content": None, "tool_calls": [{"id": f"{step}"}]}]
            said += [{"role": "tool", "tool_call_id": f"{step}", "content": f"{agent}/{step} " * 100}]
        return {"messages": said, "max_tokens": 2}

    path = write([request(agent, steps) for steps in range(4) for agent in range(30)])
    served = run(url=mock("--cache"), prompt_file=path)
    later = [row for row in served.table if row["turn"] > 1]
    assert {row["turn"] for row in later} == {2, 3, 4}
    assert {row["prompt_tokens"] - row["cached_tokens"] for row in later} == {100}


def test_reasoning_that_a_template_drops_is_not_taken_for_a_cut(run, mock, write):
    answer = {"role": "assistant", "content": f"<think>{'hm ' * 150}</think> Yes."}
    path = write([{"messages": [user("Why?"), answer, user("Sure?")]}])
    assert "cut prompts" not in run(url=mock("--context=20"), prompt_file=path, steps=1).doubts


def test_the_sample_is_of_the_whole_file_and_follows_the_seed(read, write, monkeypatch):
    monkeypatch.setattr(traffic, "MAX_SAMPLED", 200)
    path = write([{"prompt": f"{number}"} for number in range(5000)])
    (one, rows), (same, _), (other, _) = read(path), read(path), read(path, seed=1)
    numbers = [int(row.messages[0]["content"]) for [row] in rows]
    assert len(set(numbers)) == 200 and one.digest == same.digest != other.digest
    assert sum(numbers) / 200 == pytest.approx(2500, abs=300) and max(numbers[:20]) > 2500 > min(numbers[:20])


@pytest.mark.parametrize(
    "row",
    [
        {"turns": ["One?", "Two?", "Three?"]},
        {"turns": [{"text": "One?"}, {"text": "Two?"}]},
        {"conversations": [{"from": "human", "value": "One?"}, {"from": "gpt", "value": "No."}, user("Two?")]},
        {"messages": [user("One?"), {"role": "assistant", "content": "No."}, user("Two?")]},
    ],
)
def test_a_file_s_conversation_gives_the_user_s_turns(read, write, row):
    _, [session] = read(write([row]), turns=2)
    assert [each.messages for each in session] == [[user("One?")], [user("Two?")]]


def test_a_conversation_carries_the_server_s_answers_after_a_pause(run, mock, words):
    options = {"prompt_tokens": "40", "tokenizer": words, "new_tokens": 100, "concurrency": 1, "steps": 1}
    served = run(url=mock("--cache", "--tpot-ms=0"), turns=3, think_s=0.1, **options)
    first, second, third = mock.requests()[2:5]
    assert second["messages"][:2] == [*first["messages"], {"role": "assistant", "content": " word" * 100}]
    assert third["messages"][:3] == second["messages"] and len(third["messages"]) == 5
    assert second["at_s"] - first["at_s"] >= 0.1
    assert [(row["turn"], row["prompt_tokens"]) for row in served.table] == [(1, 40), (2, 174), (3, 308)] * 2
    assert [row["cached_tokens"] for row in served.table[1:3]] == [40, 174]
    assert [len(served.samples(f"{which}_turn_ttft_ms")) for which in ("first", "later")] == [2, 4]


def test_a_replay_measures_each_row_once_at_its_time_with_its_lengths_and_blocks(run, mock, write, words):
    rows = [
        {"timestamp": 40 * at, "input_length": 1030 + at, "output_length": 2 + at, "hash_ids": [0, 1 + at % 2, 9 + at]}
        for at in range(12)
    ]
    served = run(url=mock("--cache"), prompt_file=write(rows[::-1]), replay=2, tokenizer=words)
    assert [row["due_s"] for row in served.table] == pytest.approx([0.02 * at for at in range(12)], abs=1e-3)
    assert [(row["prompt_tokens"], row["new_tokens"]) for row in served.table] == [(1030 + n, 2 + n) for n in range(12)]
    # The warm-up has played the same rows. A word or two may be equal by chance.
    assert sorted(row["cached_tokens"] for row in served.table) == pytest.approx([0, 512, *[1024] * 10], abs=3)
    assert len(served.steps) == 2 and mock.requests()[-1]["max_tokens"] == 13


def test_a_trace_s_prompts_have_their_length_under_a_real_tokenizer(model):
    prose = Prose(lambda: model)
    text = TraceText(prose.counted(), prose.words)
    for tokens, blocks in ((3, []), (700, [4, 5]), (1500, []), (40, [1, 2, 3])):
        assert len(tiny_tokenizer().encode(text.of(Row([], tokens, blocks=blocks), "salt", 0))) == pytest.approx(
            tokens, abs=1
        )
    small = [text.of(Row([], 40, blocks=[1, 2, last]), "salt", last) for last in (3, 4)]
    one, other = (tiny_tokenizer().encode(each).ids for each in small)
    assert one[:31] == other[:31] and one != other


AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.2500000,374,44
2023-11-17 00:00:00.7500000,396,109
2023-11-17 00:01:00.2500000,879,55
"""
BURST = """Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,374,44,418,API log
6,ChatGPT,20,0,20,API log
6.5,GPT-4,396,109,505,Conversation log
66,ChatGPT,879,55,934,API log
"""


@pytest.mark.parametrize(
    "text", [AZURE, AZURE.replace("-", "/").replace("tTok", "t Tok").replace("374", "3.74E+02"), BURST]
)
def test_azure_s_and_burstgpt_s_traces_give_their_times_and_lengths(read, write, text):
    path = write(text, "trace.csv")
    made, rows = read(path, replay=1)
    assert made.times_s == [0, 1.5, 61]
    assert [(row.tokens, row.new_tokens) for [row] in rows] == [(374, 44), (396, 109), (879, 55)]
    assert [row.tokens for [row] in read(path, replay=1, window="1-100")[1]] == [396, 879]
    with pytest.raises(Refusal, match="its rows span 61 s"):
        read(path, window="100-200")


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        ((0, 2000), None),
        ((0.5, 2.5), "s"),
        ((1717182856, 1717182858), None),
        ((1717182856000, 1717182858000), None),
        ((1717182856 * 10**9, 1717182858 * 10**9), None),
        (("2024-05-31T19:14:16.5Z", "2024-05-31T21:14:18.5+02:00"), None),
    ],
)
def test_a_log_s_timestamps_are_read_in_their_unit(read, write, times, unit):
    path = write([{"timestamp": each, "body": {"messages": [user("Why?")]}} for each in times])
    assert read(path, replay=1, time_unit=unit)[0].times_s == pytest.approx([0, 2])


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"timestamp": 0.5, "prompt": "a"}, "seconds or milliseconds; say which with time_unit"),
        ({"timestamp": 61.114, "input_length": 9, "output_length": 1}, "may be seconds or milliseconds"),
        ({"timestamp": 0, "body": {"input": "a", "max_output_tokens": 9}}, "embeddings or the Responses API"),
        ({"timestamp": "11/12/2023 10:00", "prompt": "a"}, "must be a number, or like"),
        ({"prompt": "a"}, "line 1 has no timestamp"),
        ({"timestamp": 0, "input_length": "1.024"}, "input_length is '1.024'; it must be a number of tokens"),
        ({"timestamp": 0, "input_length": 9, "hash_ids": 3}, "hash_ids must be a list"),
        ({"timestamp": 0, "input_length": "1,024"}, "has no output_length; add it, or give new_tokens"),
        ({"timestamp": 0, "messages": [user("a")], "n": 4}, "asks for n=4"),
    ],
)
def test_a_row_that_cannot_be_sent_as_it_was_is_refused(read, write, row, said):
    with pytest.raises(Refusal, match=said):
        read(write([row]), replay=1)


def test_the_default_prompt_keeps_its_digest_from_the_first_release(run, mock):
    served = run(url=mock(), steps=1)
    assert (served.merged("facts", "facts")["data_digest"], served.effective["new_tokens"]) == (
        "sha256:0fb4c5b8e045bd71b0b77f96bfa522ed",
        16,
    )
