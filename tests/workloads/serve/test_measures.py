"""The figures of one stream, of a queue, and of the server's own page."""

import heapq
import json
import random

import pytest

from mlflow_bench import Call
from mlflow_bench.workloads.serve.client import Reply, Stream
from mlflow_bench.workloads.serve.config import Config
from mlflow_bench.workloads.serve.measures import Request, is_overloaded
from mlflow_bench.workloads.serve.server_metrics import parse
from mlflow_bench.workloads.serve.sessions import Exchange, plan_load
from mlflow_bench.workloads.serve.traffic import Traffic


def request(reply, index=0, due_s=0.0, ahead=0):
    return Request.of(Call(index, due_s, reply.last_s, Exchange(reply, 0, reply.tokens, True, 0, 0), ahead))


@pytest.mark.parametrize(
    ("shown", "hidden", "told", "tpot_ms"),
    [
        ([1] * 40, 0, None, 20),
        ([4] * 10, 0, None, 20),
        ([1, *[3] * 13], 0, None, 20),
        ([1, 1, 1, 2] * 8, 0, None, 20),
        ([1] * 10, 30, "reasoning", 20),
        ([1] * 10, 30, "chunks", 20),
        ([1] * 10, 30, None, None),
        ([1] * 30, 10, None, None),
        ([40], 0, None, None),
    ],
)
def test_tpot_is_right_or_absent_when_tokens_are_hidden_or_batched(shown, hidden, told, tpot_ms):
    stream, made = Stream(), hidden
    for size in shown:
        made += size
        chunk = {"choices": [{"delta": {"content": " word" * size}}]}
        chunk |= {"usage": {"completion_tokens": made}} if told == "chunks" else {}
        stream.feed(f"data: {json.dumps(chunk)}\n".encode(), 0.02 * made)
    usage = {"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": hidden * (told == "reasoning")}}
    stream.feed(f"data: {json.dumps({'choices': [{'finish_reason': 'length'}], 'usage': usage})}\n".encode(), 0.8)
    stream.close(0.8)
    assert request(stream.reply).tpot_ms == pytest.approx(tpot_ms)


def queue(seed, slots, rate, count=400):
    """Poisson arrivals at a server that takes a second for each request. The first quarter is the warm-up."""
    chance = random.Random(seed)
    gaps, free_s, ends_s, due_s, requests = [chance.expovariate(1) for _ in range(count)], [0] * slots, [], 0, []
    for index, gap in enumerate(gaps):
        due_s += gap * count / rate / sum(gaps)
        end_s = max(due_s, heapq.heappop(free_s)) + 1
        heapq.heappush(free_s, end_s)
        ends_s = [each for each in ends_s if each > due_s]
        reply = Reply(first_s=end_s - 0.9, last_s=end_s, chunks=10, tokens=10, later_tokens=9)
        requests.append(request(reply, index, due_s, len(ends_s)))
        ends_s.append(end_s)
    return requests[count // 4 :]


@pytest.mark.parametrize("slots", [1, 8])
def test_a_load_just_over_capacity_is_told_from_one_just_under_it(slots):
    def doubted(share):
        return sum(is_overloaded(queue(seed, slots, share * slots), share * slots) for seed in range(20))

    assert [doubted(share) for share in (0.2, 0.9, 1.2, 3)] == [0, 0, 20, 20]
    assert doubted(1.05) >= 18  # In 9 of 10 trials; a benchmark has several.


@pytest.mark.parametrize("requests", [None, 6])
def test_a_slow_server_gets_enough_requests_to_show_its_overload(requests):
    load = plan_load(Config(rate=1.5, requests=requests), Traffic("", [[0]]), steps=3, latency_s=1)
    assert all(is_overloaded(queue(seed, 1, 1.5, 4 * load.step_calls), 1.5) for seed in range(20))
    assert plan_load(Config(rate=0.1), Traffic("", [[0]]), steps=3, latency_s=1).step_calls == 4


def test_few_requests_do_not_end_the_warm_up_before_conversations_reach_their_rate():
    load = plan_load(Config(rate=10, turns=5, think_s=4, requests=60), Traffic("", [[0] * 5]), steps=3)
    assert load.warmup_calls == 10 * 4 * 4


def test_the_server_s_series_are_joined_over_engines_but_not_over_ranks_or_models():
    page = b"""# HELP vllm:num_requests_waiting Waiting.
vllm:num_requests_waiting{engine="0",model_name="a"} 2.0
vllm:num_requests_waiting{engine="1",model_name="a"} 3.0
vllm:num_requests_waiting{engine="0",model_name="b} 9"} 50.0
vllm:num_requests_waiting_by_reason{model_name="a"} 70.0
vllm:num_preemptions_total{model_name="a"} broken
vllm:kv_cache_usage_perc{engine="0",model_name="a"} 0.2
vllm:kv_cache_usage_perc{engine="1",model_name="a"} 0.4
sglang:num_retracted_requests_total{tp_rank="0"} 4
sglang:num_retracted_requests_total{tp_rank="1"} 4
sglang:spec_accept_rate 0.0
"""
    assert parse(page, "a") == pytest.approx({"queued_requests": 5, "kv_cache_percent": 30, "preemptions": 4})
    assert parse(b"<html>\xff", "a") == {}
