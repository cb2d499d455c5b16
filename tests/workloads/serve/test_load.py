"""Against a mock whose timing and faults are known."""

import json
import random
import re
import shutil
from statistics import fmean, median

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.serve.client import Stream
from mlflow_bench.workloads.serve.config import Config
from tests.support.models import tiny_tokenizer


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_times_are_the_mock_s_despite_an_empty_first_chunk_and_several_tokens_a_chunk(run, mock, endpoint):
    url = mock("--ttft-ms=500", "--tpot-ms=20", "--per-chunk=4")
    served = run(url=url, endpoint=endpoint, concurrency=8, new_tokens=21, steps=1)
    ttft_ms, latency_ms = served.samples("ttft_ms"), served.samples("latency_ms")
    # A busy machine only adds to these. `benchmarks/serve_peer.py streams` shows how close they are.
    assert min(ttft_ms) >= 499 and min(latency_ms) >= 899
    assert median(served.samples("tpot_ms")) == pytest.approx((median(latency_ms) - median(ttft_ms)) / 20, rel=0.25)
    assert median(latency_ms) - median(ttft_ms) > 200
    # Eight requests are under way at all times. Ramp-up or drain would halve the rate.
    assert served.rate("requests_per_s") == pytest.approx(8000 / fmean(latency_ms), rel=0.25)
    assert [step["values"]["tokens"] for step in served.steps] == [8 * 21]
    assert (served.values["error_percent"], served.effective["model"]) == (0, "mock")


def test_beyond_a_server_s_capacity_latency_includes_the_queue(run, mock):
    served = run(url=mock("--slots=1", "--ttft-ms=40", "--tpot-ms=0"), rate=100, requests=20, slo="ttft_ms<=100")
    for row in served.table:
        # It ends once all before it were served, and was due a quarter of that time after the start.
        assert row["latency_ms"] >= 40 * (row["request"] - served.table[0]["request"] + 1) - 1000 * row["due_s"]
    assert fmean(served.samples("latency_ms")) > 10 * 40
    assert served.rate("requests_per_s") < 28
    assert served.rate("goodput_per_s") == 0
    assert "beyond the server's capacity" in served.doubts


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("http", "HTTP 500"),
        ("stream", "out of cache"),
        ("cut", "cut before its end"),
        ("hang", "timed out"),
        ("no_usage", "no usage"),
    ],
)
def test_a_failed_request_is_an_error_and_never_a_fast_one(run, mock, fault, said):
    served = run(url=mock(f"--fault={fault}", "--ttft-ms=30"), request_timeout=0.7, concurrency=4)
    good = [row for row in served.table if row["good"]]
    assert 0 < len(good) == len(served.samples("latency_ms")) < len(served.table)
    assert served.values["error_percent"] == pytest.approx(100 * (1 - len(good) / len(served.table)))
    assert min(served.samples("latency_ms")) >= 30 + 15 - 1
    assert sum(step["values"]["tokens"] for step in served.steps) == 16 * len(good)
    assert re.search(f"requests failed.*{said}", served.doubts)


@pytest.mark.parametrize(("fault", "said"), [("short", "did not have the tokens"), ("cache", "a cache served")])
def test_other_lengths_and_a_cache_put_a_trial_in_doubt(run, mock, fault, said):
    assert said in run(url=mock(f"--fault={fault}")).doubts
    assert said not in run(url=mock()).doubts


def test_a_client_that_falls_behind_says_so(run, mock, monkeypatch):
    import time

    feed = Stream.feed
    monkeypatch.setattr(Stream, "feed", lambda *arguments: (time.sleep(0.03), feed(*arguments)))
    assert "the client fell behind" in run(url=mock(), steps=1).doubts


def test_a_tokenizer_that_was_saved_without_its_model_counts_the_same(run, mock, model, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.save_pretrained(tmp_path / "alone")
    options = {"url": mock(), "server": "mlx", "prompt_tokens": "64"}
    alone, whole = (run(tokenizer=str(folder), **options) for folder in (tmp_path / "alone", model))
    assert alone.merged("share", "values")["end_tokens"] == whole.merged("share", "values")["end_tokens"]
    assert alone.merged("facts", "facts") == whole.merged("facts", "facts")
    assert tokenizer.eos_token_id in alone.merged("share", "values")["end_tokens"]
    (tmp_path / "alone/tokenizer.json").unlink()
    with pytest.raises(Refusal, match=r"alone has no tokenizer\.json; give"):
        run(tokenizer=str(tmp_path / "alone"), **options)


def test_tokenizer_json_is_needed_only_to_count_tokens(run, mock, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "older", ignore=shutil.ignore_patterns("tokenizer.json"))
    options = {"url": mock(), "server": "mlx", "tokenizer": str(folder)}
    end_token = json.loads((folder / "config.json").read_text())["eos_token_id"]
    assert end_token in run(**options).merged("share", "values")["end_tokens"]
    with pytest.raises(Refusal, match=r"cannot load tokenizer\.json"):
        run(prompt_tokens="64", **options)


def test_prompts_have_their_length_and_prefix_and_are_never_sent_twice(run, mock, model):
    url = mock()
    options = {"url": url, "tokenizer": str(model), "endpoint": "completions"}
    for _ in range(2):
        run(**options, prompt_tokens="60-90")
    prompts = [each["prompt"] for each in mock.requests()]
    lengths = {len(tiny_tokenizer().encode(each)) for each in prompts}
    assert len(lengths) > 3 and lengths <= set(range(60, 91))
    assert len({tuple(each.split()[:6]) for each in prompts}) == len(prompts)
    run(**options, prompt_tokens="40", prefix_tokens=100)
    *_, one, other = (tiny_tokenizer().encode(each["prompt"]).ids for each in mock.requests())
    assert one[:100] == other[:100] and one != other
    assert len(one) == pytest.approx(140, abs=2)


def test_conversations_and_extra_fields_reach_the_server(run, mock, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps({"messages": [{"role": "user", "content": "Why?"}]}))
    url = mock()
    for source in ({"prompt_file": path}, {"dataset": str(path)}):
        run(url=f"{url}/v1/", extra_body='{"top_k": null, "min_p": 0.1}', **source)
    for body in mock.requests():
        assert body["messages"][0]["content"].endswith(" Why?")
        assert (body["min_p"], body["ignore_eos"], "top_k" in body) == (0.1, True, False)


def test_the_key_comes_from_the_environment(run, mock, monkeypatch):
    url = mock("--key=open-sesame")
    with pytest.raises(Refusal, match="MLFLOW_BENCH_API_KEY"):
        run(url=url)
    monkeypatch.setenv("MLFLOW_BENCH_API_KEY", "open-sesame")
    assert run(url=url).values["error_percent"] == 0


@pytest.mark.parametrize("delta", [{"reasoning_content": "é"}, {"reasoning": "é"}, {"tool_calls": [{"index": 0}]}])
def test_a_stream_reads_the_same_however_it_is_cut(delta):
    chunks = [
        {"choices": [{"delta": {"role": "assistant", "content": "", "tool_calls": []}}]},
        {"choices": [{"delta": delta}]},
        {"choices": [{"delta": {"content": "ü\n"}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}},
    ]
    for seed in range(30):
        stream, cuts = Stream(), random.Random(seed)
        for now_s, chunk in enumerate(chunks, 1):
            data = f": keepalive\r\ndata:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()
            while data:
                stream.feed(data[: (size := cuts.randint(1, 9))], now_s)
                data = data[size:]
        stream.close(9)
        reply = stream.reply
        assert (reply.first_s, reply.last_s, reply.tokens, reply.text[-2:]) == (2, 3, 7, "ü\n")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"concurrency": 2, "rate": 1}, "keep one"),
        ({"url": "127.0.0.1:8000"}, "url must be like"),
        ({"url": "http://me:word@127.0.0.1:8000"}, "no password"),
        ({"url": "http://127.0.0.1:8000", "server_args": "-x"}, "has no effect"),
        ({"server_cmd": "my-server"}, "where the port goes"),
        ({"server_args": "--port=80"}, "takes a free port"),
        ({"slo": "ttft_ms_p99<=500"}, "use within or gate"),
        ({"prompt_tokens": "90-60"}, "a range such as"),
        ({"extra_body": "[1]"}, "a JSON object"),
        ({"extra_body": '{"stream": false}'}, "cannot set stream"),
        ({"new_tokens": "0-4"}, "new_tokens=0-4 must be"),
        ({"burstiness": 0.5}, "add rate"),
        ({"replay": 1}, "needs rows with timestamps"),
        ({"replay": 1, "rate": 2, "dataset": "a/b"}, "keep one"),
        ({"window": "9-3", "dataset": "a/b"}, "seconds from the first row"),
        ({"turns": 2, "endpoint": "completions"}, "use endpoint=chat"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, said):
    with pytest.raises(Refusal, match=said):
        Config(**options)


def test_a_server_that_sheds_load_has_figures_for_what_it_served(run, mock):
    served = run(url=mock("--slots=2", "--shed", "--ttft-ms=60"), concurrency=4)
    assert len(served.samples("ttft_ms")) == 8 and "HTTP 429" in served.doubts
    assert 0 < served.values["error_percent"] < 80


def test_a_stall_shows_in_the_gaps(run, mock):
    served = run(url=mock("--stall-ms=200"), new_tokens=41, steps=1)
    gaps_ms = served.samples("itl_ms")
    assert sum(each > 150 for each in gaps_ms) >= 4 and len(gaps_ms) == 4 * 40
    assert served.logged("itl_ms") == pytest.approx([fmean(served.samples("tpot_ms"))], rel=0.1)


def test_an_early_end_counts_by_its_tokens_unless_the_server_could_have_gone_on(run, mock):
    url = mock("--stop=4")
    for server in (None, "ollama"):
        served = run(url=url, server=server, slo="ttft_ms<=9000")
        assert "tokens that were asked" not in served.doubts and "ended early" in served.warnings
        assert served.rate("goodput_per_s") == pytest.approx(served.rate("requests_per_s") * 4 / 16)
        assert (served.values["new_tokens_per_request"], served.values["slo_percent"]) == (4, 100)
    assert "tokens that were asked" in run(url=url, server="vllm").doubts


@pytest.mark.parametrize(("context", "is_cut"), [(100, True), (390, True), (420, False)])
def test_a_prompt_that_is_cut_even_a_little_puts_a_trial_in_doubt(run, mock, context, is_cut):
    served = run(url=mock(f"--context={context}"), prompt="word " * 400, steps=1)
    assert ("cut prompts" in served.doubts) == is_cut


@pytest.mark.parametrize(("limited", "bound", "needed"), [("ttft_ms_p99", 9, 100), ("slo_percent", 99.5, 200)])
def test_a_limit_on_a_percentile_gets_enough_requests(run, mock, limited, bound, needed):
    limits = {"slo": "ttft_ms<=1", "judged_metrics": (limited,), "within": f"{limited}>={bound}"}
    served = run(url=mock(), concurrency=10, requests=5, new_tokens=2, **limits)
    assert len(served.samples("ttft_ms")) >= needed and served.values["slo_percent"] == 0


def test_the_server_s_own_metrics_are_logged_with_the_steps(run, mock):
    served = run(url=mock("--metrics", "--ttft-ms=200"))
    assert {*served.logged("kv_cache_percent")} == {25} and {*served.logged("queued_requests")} == {3}
    assert {*served.logged("draft_acceptance_percent")} == {70} and max(served.logged("preemptions_per_s")) > 0
    assert not run(url=mock()).logged("kv_cache_percent")


@pytest.mark.parametrize(
    ("base", "paths"),
    [("/v1beta/openai", ["/v1beta/openai/"]), ("/team/v1", ["/team"]), ("/api", ["/api", "/api/chat/completions"])],
)
def test_url_is_the_base_that_openai_s_client_takes_or_a_whole_endpoint(run, mock, base, paths):
    url = mock(f"--base={base}")
    for path in paths:
        assert run(url=url + path, model="mock", steps=1).values["error_percent"] == 0
