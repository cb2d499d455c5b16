import csv
import io
import json
import random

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


def test_parquet(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"Text": [None, *TEXTS]}), tmp_path / "a.parquet")
    assert list(read_texts(str(tmp_path / "a.parquet"))) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "ok\ncafé\n".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "line 1: holds a NUL"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2: not JSON"),
        ("a.jsonl", '["a"]\n', "line 1: each line must be one object"),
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
