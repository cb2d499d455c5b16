import json

import numpy as np
import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared.text import pack_tokens, read_texts
from tests.support.models import tiny_tokenizer

pytest.importorskip("tokenizers")
TEXTS = ["One document.", "And the second, which is longer."]


@pytest.fixture
def pack(tmp_path):
    tiny_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    return lambda dataset, **shape: pack_tokens(dataset, tmp_path, folder=tmp_path / "packed", **shape)


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "data").mkdir()
    path = tmp_path / "data" / "test.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return path


def test_documents_are_packed_with_the_end_token_and_no_padding(pack, dataset):
    expected = [token for text in TEXTS for token in [*tiny_tokenizer().encode(text).ids, 2]]
    length = len(expected) // 2
    tokens = np.load(pack(str(dataset), rows=2, length=length).path)
    assert tokens.dtype == np.int32
    assert tokens.tolist() == [expected[:length], expected[length : 2 * length]]
    assert np.load(pack(str(dataset), rows=1, length=len(expected)).path).tolist() == [expected]
    with pytest.raises(Refusal, match=f"has {len(expected)} tokens, and 1 rows of {len(expected) + 1} need"):
        pack(str(dataset), rows=1, length=len(expected) + 1)


def test_the_digest_follows_the_tokens_and_their_shape(pack, dataset):
    first = pack(None, rows=2, length=6)
    assert pack(None, rows=2, length=6) == first
    assert pack("", rows=2, length=6).digest == first.digest
    assert pack(None, rows=3, length=4).digest != first.digest
    assert pack(str(dataset), rows=2, length=6).digest != first.digest


def test_too_many_tokens_are_refused_before_any_is_read(pack):
    with pytest.raises(Refusal, match="over the limit"):
        pack(None, rows=10**6, length=10**4)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(Refusal, match=r"notes\.txt does not exist"):
        read_texts("notes.txt")


def test_a_broken_tokenizer_is_refused(pack, tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(Refusal, match="cannot load the tokenizer"):
        pack(None, rows=1, length=4)


def test_a_dataset_repository_is_streamed(dataset):
    pytest.importorskip("datasets")
    assert list(read_texts(str(dataset.parent), split="test")) == TEXTS
    with pytest.raises(Refusal, match="no split 'train'; choose from test"):
        list(read_texts(str(dataset.parent)))
