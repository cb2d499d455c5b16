"""Engines with known delays, on a simulated clock."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.generate import engines, timing
from mlflow_bench.workloads.generate.engines import GREEDY
from mlflow_bench.workloads.generate.engines.trtllm import TrtllmEngine
from tests.support.generation import run_in_process

PREFILL_MS, DECODE_MS = 300, 20


class Clock:
    now_ms = 0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter_ns", lambda: clock.now_ms * 1_000_000)
    return clock


class Delayed:
    pads = True

    def __init__(self, clock, gaps_ms):
        self.clock, self.gaps_ms = clock, gaps_ms

    def generate(self, prompts, new_tokens, sampling, arrived):
        for delay_ms in [PREFILL_MS, *self.gaps_ms]:
            self.clock.now_ms += delay_ms
            arrived([7] * len(prompts))
        self.clock.now_ms += 1000


def measure(monkeypatch, tmp_path, model, engine, **options):
    monkeypatch.setattr(engines.find("transformers"), "start", lambda *_: nullcontext(engine))
    return run_in_process(tmp_path, model, prompt_tokens=10, **options)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_times_are_those_of_the_engine(clock, monkeypatch, tmp_path, model, batch_size):
    engine = Delayed(clock, [10, 20, 30, 100])
    record = measure(monkeypatch, tmp_path, model, engine, batch_size=batch_size, new_tokens=5)
    assert len(record.steps) == 2
    for step in record.steps:
        assert step["values"] == {
            "ttft_ms": 300,
            "tpot_ms": 40,
            "prefill_tokens": 10 * batch_size,
            "decode_tokens": 4 * batch_size,
            "tokens": 5 * batch_size,
            "samples": batch_size,
            "padding_percent": 0,
        }
        assert step["stages"] == {"prefill": 300, "decode": 160}
        assert step["samples"] == {"token_gap_ms": [10, 20, 30, 100]}


@pytest.mark.parametrize(("pads", "percent"), [(True, 37.5), (False, 0)])
def test_padding_is_no_work(clock, pads, percent):
    engine, step = Delayed(clock, []), Mock()
    engine.pads = pads
    timing.run(engine, [[1] * 8, [1] * 2], 1, GREEDY).log(step)
    step.log.assert_called_once_with(ttft_ms=300, prefill_tokens=10, tokens=2, samples=2, padding_percent=percent)


def test_one_token_has_no_time_per_token(clock, monkeypatch, tmp_path, model):
    step = measure(monkeypatch, tmp_path, model, Delayed(clock, []), new_tokens=1).steps[0]
    assert step["values"] == {"ttft_ms": 300, "prefill_tokens": 10, "tokens": 1, "samples": 1, "padding_percent": 0}
    assert step["stages"] == {"prefill": 300}


@pytest.mark.parametrize("made", [2, 4])
def test_another_number_of_tokens_is_a_failure(clock, made):
    with pytest.raises(Refusal, match=f"made {made} tokens where 1 x 3"):
        timing.run(Delayed(clock, [1] * (made - 1)), [[1]], 3, GREEDY)


def expected_arrivals(count):
    return [PREFILL_MS + DECODE_MS * position for position in range(count)]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("deferred", [False, True])
def test_transformers_is_timed_by_its_forward_passes(clock, monkeypatch, model, batch_size, deferred):
    """`deferred` is what transformers does on MPS: it streams each token one step late."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.generation import utils

    from mlflow_bench.workloads.generate.engines.transformers import TransformersEngine

    if deferred:
        if not hasattr(utils, "DeferredStopCheck"):
            pytest.skip("this version of transformers never streams late")
        monkeypatch.setattr(utils.DeferredStopCheck, "is_supported", staticmethod(lambda *_, **__: True))
        monkeypatch.setattr(torch, "Event", lambda **_: SimpleNamespace(record=tuple, synchronize=tuple))

    def delay(module, arguments, keywords):
        clock.now_ms += PREFILL_MS if keywords["input_ids"].shape[1] > 1 else DECODE_MS

    network = AutoModelForCausalLM.from_pretrained(model)
    network.register_forward_pre_hook(delay, with_kwargs=True)
    prompts = [[5, 6, 7 + row] for row in range(batch_size)]
    generation = timing.run(TransformersEngine(network), prompts, 6, GREEDY)

    wanted = expected_arrivals(6)
    assert generation.arrivals_ms == ([wanted[0], *wanted[2:], wanted[-1]] if deferred else wanted)
    assert clock.now_ms == wanted[-1]
    assert generation.tokens == network.generate(torch.tensor(prompts), max_new_tokens=6)[:, 3:].tolist()


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("new_tokens", [1, 2, 6])
@pytest.mark.parametrize("queue_ahead", [False, True])
def test_mlx_working_ahead_moves_neither_end(clock, monkeypatch, model, batch_size, new_tokens, queue_ahead):
    """The worst case for a lazy engine: a position costs its whole time as soon as it is queued or read."""
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import load_model

    from mlflow_bench.workloads.generate.engines import mlx

    class Lazy:
        def __init__(self, array):
            self.array, self.cost_ms = array, DECODE_MS

        def evaluate(self):
            clock.now_ms, self.cost_ms = clock.now_ms + self.cost_ms, 0

        def tolist(self):
            self.evaluate()
            return self.array.tolist()

        def __getitem__(self, index):
            return self.array[index]

    def evaluate_cache(_):
        clock.now_ms += PREFILL_MS - DECODE_MS

    engine = mlx.MlxEngine(load_model(model)[0], queue_ahead=queue_ahead)
    monkeypatch.setattr(mlx, "sample", lambda logits, _: Lazy(mx.argmax(logits, axis=-1)))
    monkeypatch.setattr(mx, "async_eval", Lazy.evaluate)
    monkeypatch.setattr(mx, "eval", evaluate_cache)
    arrivals_ms = timing.run(engine, [[5, 6, 7]] * batch_size, new_tokens, GREEDY).arrivals_ms

    wanted = expected_arrivals(new_tokens)
    assert (arrivals_ms[0], arrivals_ms[-1], clock.now_ms) == (wanted[0], wanted[-1], wanted[-1])
    assert queue_ahead or arrivals_ms == wanted


class Stream:
    """One request to a server that runs on by itself, and whose responses wait in a queue."""

    def __init__(self, clock, responses):
        self.clock, self.responses = clock, iter(responses)
        self.outputs = [SimpleNamespace(token_ids=[])]

    def __next__(self):
        due_ms, tokens = next(self.responses)
        self.clock.now_ms = max(self.clock.now_ms, due_ms)
        self.outputs[0].token_ids += tokens
        return self

    def result(self):
        return self


def served(clock, monkeypatch, schedules):
    streams = iter(Stream(clock, each) for each in schedules)
    monkeypatch.setattr(TrtllmEngine, "_request", lambda *_: None)
    return TrtllmEngine(SimpleNamespace(generate_async=lambda *_, streaming: next(streams)), 0)


@pytest.mark.parametrize("lateness_ms", [[0], [0, 0, 0, 0], [0, 40, 20, 0]])
def test_trtllm_position_arrives_with_its_last_sequence(clock, monkeypatch, lateness_ms):
    schedules = [[(due + late, [row]) for due in expected_arrivals(5)] for row, late in enumerate(lateness_ms)]
    generation = timing.run(served(clock, monkeypatch, schedules), [[1]] * len(schedules), 5, GREEDY)
    assert generation.arrivals_ms == [due + max(lateness_ms) for due in expected_arrivals(5)]
    assert generation.tokens == [[row] * 5 for row in range(len(schedules))]


def test_trtllm_responses_may_hold_no_token_or_several(clock, monkeypatch):
    engine = served(clock, monkeypatch, [[(5, []), (300, [1]), (340, [2, 3])]])
    generation = timing.run(engine, [[1]], 3, GREEDY)
    assert (generation.arrivals_ms, generation.tokens) == ([300, 340, 340], [[1, 2, 3]])


def test_trtllm_stream_that_ends_early_is_a_failure(clock, monkeypatch):
    with pytest.raises(Refusal, match="made 1 tokens where 1 x 3"):
        timing.run(served(clock, monkeypatch, [[(300, [1])]]), [[1]], 3, GREEDY)
