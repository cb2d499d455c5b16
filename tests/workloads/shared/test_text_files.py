import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import zipfile

import pytest

from mlflow_bench import Refusal
from mlflow_bench.workloads.shared import text_files
from mlflow_bench.workloads.shared.text import read_text_file, read_texts

TEXTS = ["First, doc", 'Café "two"\nlines', "third; one"]
CSV = 'id,text\n1,"First, doc"\n2,"Café ""two""\nlines"\n3,third; one\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_texts(str(tmp_path / name), **options))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    assert read(tmp_path, "a.csv", saved(CSV)) == TEXTS
    assert read(tmp_path, "a.JSONL", saved(f"\n{JSONL}\n \n")) == TEXTS
    assert read(tmp_path, "a.txt", saved("Café\n\ntwo\n")) == ["Café\n\ntwo"]
    assert read_text_file(tmp_path / "a.txt") == "Café\n\ntwo\n"


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\nid;text\n1;a, b\n2;c\n",
        'My export\n\n ID , TEXT \n1, "a, b"\n,\n\n2,c,\n',
        "text\na, b\nc\n",
        "content|id\na, b|1\ncontent|id\nc|2\n",
    ],
    ids=["semicolons", "title and blank rows", "lone column", "two files joined"],
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    assert read(tmp_path, "a.csv", content) == ["a, b", "c"]


@pytest.mark.parametrize("seed", range(25))
def test_any_text_comes_back_from_csv_and_jsonl(tmp_path, seed):
    choose = random.Random(seed)
    texts = ["a" + "".join(choose.choices("b ,;|\t\"'\n\\é😀\u2028", k=choose.randrange(12))) + "z" for _ in range(8)]
    table = io.StringIO()
    writer = csv.DictWriter(table, choose.sample(["id", "Body", "x"], 3), delimiter=choose.choice(",;\t|"))
    writer.writeheader()
    writer.writerows(rows := [{"id": 1, "Body": text, "x": "y"} for text in texts])
    assert read(tmp_path, "a.csv", table.getvalue(), column="body") == texts
    lines = "\n".join(json.dumps(row, ensure_ascii=seed % 2) for row in rows)
    assert read(tmp_path, "a.jsonl", lines, column="body") == texts


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "lz4", "zip"])
def test_compressed_files(tmp_path, suffix):
    pyarrow = pytest.importorskip("pyarrow")

    def zipped(content):
        with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, content)
            archive.writestr(f"__MACOSX/._{name}", b"\0\5")
        return saved.getvalue()

    compress = {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
        "lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
        "zip": zipped,
    }[suffix]
    for name, content in {"a.csv": CSV, "a.jsonl": JSONL, "a.json": json.dumps(TEXTS)}.items():
        assert read(tmp_path, f"{name}.{suffix}", compress(content.encode("utf-8-sig"))) == TEXTS


@pytest.mark.parametrize("seed", range(8))
def test_json_is_the_same_in_any_layout(tmp_path, seed):
    choose = random.Random(seed)
    texts = ["a" + "".join(choose.choices('b ,[]{}"\n\\é😀', k=choose.randrange(3000))) + "z" for _ in range(20)]
    rows = [{"ok": True, "text": text, "score": float("nan"), "tags": [None, 2**64, -1.5e-7]} for text in texts]
    layout = {"ensure_ascii": seed % 2, "indent": [None, 1][seed // 4]}
    assert read(tmp_path, "a.json", json.dumps(rows, **layout).encode(choose.choice(["utf-8", "utf-16"]))) == texts
    assert read(tmp_path, "a.jsonl", "\n".join(json.dumps(row, **layout) for row in rows)) == texts


def test_files_that_were_joined_end_to_end(tmp_path):
    assert read(tmp_path, "a.jsonl", JSONL.encode("utf-8-sig") * 2) == TEXTS * 2


def test_an_array_larger_than_the_limit_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 50_000)
    assert read(tmp_path, "a.json", json.dumps([{"text": "a" * 1000}] * 200)) == ["a" * 1000] * 200
    with pytest.raises(Refusal, match=r"item 2.*longer than 50,000"):
        read(tmp_path, "a.json.gz", gzip.compress(json.dumps(["a", "a" * 200_000]).encode()))


def test_a_package_that_the_trial_s_environment_lacks_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "json_stream", None)
    assert read(tmp_path, "a.jsonl", JSONL) == TEXTS
    with pytest.raises(Refusal, match="pip install json_stream"):
        read(tmp_path, "a.json", json.dumps(TEXTS))


def test_parquet(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"Text": [None, *TEXTS]}), tmp_path / "a.parquet")
    assert list(read_texts(str(tmp_path / "a.parquet"))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé\n".encode("cp1252"), "not UTF-8 text, near .*caf"),
        ("a.json", b'["' + b"a" * 2_000_000 + b'caf\xe9"]', "item 1.*utf-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", "[3]\n", "item 1: .* holds int"),
        ("a.json", '[{"text": "a"},\n', "item 2: not JSON"),
        ("a.json", '{"data": [{"text": "a"}]}', "out of: 'data'"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "damaged"),
        ("a.jsonl.zst", JSONL, "cannot read"),
        ("a.zip", JSONL, "not a zip file"),
        ("a.jsonl", '{"text": 3}\n', "holds int, not text"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "surrogate"),
        ("a.jsonl", '{"prompt": "a"}\n', "no column 'text'.*'prompt'"),
        ("a.csv", "id;body\n1;a\n", "no column 'text'.*'id', 'body'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: not CSV"),
        ("a.csv", "", "is empty"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.docx", "", "cannot tell the format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_bad_files_are_refused_with_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(Refusal, match=message):
        read(tmp_path, name, content)


def test_limits_on_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 10)
    with pytest.raises(Refusal, match="line 2: longer than 10"):
        read(tmp_path, "a.txt", "short\n" + "x" * 30)
    assert read(tmp_path, "a.txt", "short\n" * 2) == ["short\nshort"]
    with pytest.raises(Refusal, match="more than 10 characters"):
        read_text_file(tmp_path / "a.txt")
