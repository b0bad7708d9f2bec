import csv
import gzip
import io
import json
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt.core.data import rows
from shunt.core.data.files import read_pairs, read_tasks
from shunt.core.data.labelled import read_labelled
from shunt.core.data.rows import read_rows, read_text
from shunt.core.errors import InputError
from shunt.core.records import Pair
from shunt.core.user.loading import load_object
from shunt.envs.coding.problems import coding_task

ROWS = [
    {"task_id": 7, "prompt": [{"role": "user", "content": 'Café, "f";\nnow'}], "tests": ["assert f(1, 2) == 3"]},
    {"task_id": 8, "prompt": [{"role": "user", "content": "a\u2028b"}], "tests": ["x = 1", "assert g(x)"]},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(table, header=None, spell=json.dumps, **dialect):
    text = io.StringIO()
    cells = [[value if isinstance(value, str) else spell(value) for value in map(row.get, table[0])] for row in table]
    csv.writer(text, **dialect).writerows([header or list(table[0]), *cells])
    return text.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def essence(tasks):
    return [(task.id, task.prompt, task.columns["tests"], task.columns["entry_point"]) for task in tasks]


EXPECTED = [(row["task_id"], row["prompt"], row["tests"], name) for row, name in zip(ROWS, "fg", strict=True)]
FORMS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "blank-crlf.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS, indent=2),
    "no-suffix": JSONL,
    "case.jsonl": JSONL.replace('"task_id"', '"Task ID"').replace('"prompt"', '"PROMPT"'),
    "clean.csv": as_csv(ROWS),
    "pandas.csv": as_csv(ROWS, spell=repr),
    "semicolons.csv": as_csv(ROWS, [" Task_ID", "Prompt ", "TESTS"], delimiter=";"),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(ROWS, delimiter=";") + ";;\r\n",
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_gives_the_same_tasks(tmp_path, name):
    assert essence(read_tasks(write(tmp_path, name, FORMS[name]), make_task=coding_task)) == EXPECTED


def test_parquet_and_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "tasks.parquet")
    assert essence(read_tasks(dataset, make_task=coding_task)) == EXPECTED
    assert essence(read_tasks(tmp_path / "tasks.parquet", make_task=coding_task)) == EXPECTED
    with pytest.raises(InputError, match="Pass one split"):
        read_tasks(datasets.DatasetDict(train=dataset), make_task=coding_task)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", "\n", "t.jsonl has no rows"),
        ("t.jsonl", JSONL + '\n{"prompt": \n', "t.jsonl:4: this row is not valid JSON"),
        ("t.jsonl", JSONL + "[1]", "t.jsonl:3: a row must be an object"),
        ("t.jsonl", JSONL + JSONL, r"t.jsonl:3: the id 7 is also that of .*t.jsonl:1"),
        ("t.json", json.dumps(ROWS)[:-1], "ends before its closing"),
        ("t.json", '[\n{"prompt": "a"},\n{"question": "b"}]', "t.json:3: no `prompt`.*question"),
        ("t.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        ("t.jsonl", '{"prompt": "a", "Prompt": "b"}', "all mean `prompt`"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}', "t.jsonl:1: `prompt` is .* Make it text, or messages"),
        ("t.jsonl", '{"prompt": " "}', "`prompt` is empty"),
        ("t.jsonl", '{"prompt": "a", "id": 1.5}', "neither a whole number nor text"),
        ("t.jsonl", "[" * 100_000, "t.jsonl:1"),
        ("t.csv", "prompt\na\ncafé\n".encode("cp1252"), "t.csv:3: this is not UTF-8"),
        ("t.csv", 'prompt,x\n"a\nb",1\nc,d,e\n', "t.csv:4: 3 cells under a header of 2"),
        ("t.csv", 'prompt\n"a\nb\n', "t.csv:2: this row is not valid CSV"),
        ("t.csv", "prompt,prompt\na,b\n", "t.csv:1: the header names the column 'prompt' twice"),
        ("t.csv", "prompt,x\na,1\nprompt,x\n", "t.csv:3: the header appears again"),
        ("t.gz", gzip.compress(JSONL.encode())[:-9], "damaged gzip"),
        ("t.parquet", b"PAR1 and no more", "Parquet"),
        ("t.xlsx", b"PK\x03\x04", "Save its table as CSV"),
        ("t.tsv", 'prompt\tx\n"a\t1\nb\t2\nc 5"\t3\n', "t.tsv:2: a quote opens here and closes on line 4"),
        ("t.tsv", 'x\tprompt\n1\t"a\n2\tb"\n', "t.tsv:2: a quote opens here"),
        ("t.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]\"", "t.csv:2: .*NumPy array"),
        ("t.jsonl", '{"prompt": [{"role": "user", "content": "\\ud83d"}]}', "t.jsonl:1: .*surrogate"),
        ("t.jsonl", '{"prompt": "a", "x": ' + "[" * 600 + "]" * 600 + "}", "t.jsonl:1: .*nested"),
        ("t.jsonl", '{"prompt": "a"}\n{"prompt": "' + "x" * 5_000_000 + '"}', "t.jsonl:2: `prompt` is too long"),
    ],
    ids=range(26),
)
def test_a_bad_file_gets_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_tasks(write(tmp_path, name, content))


def test_missing_and_oversized_files(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(rows, "MAX_ROWS", 2)
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "is a folder|the limit"),
        (write(tmp_path, "large", " " * 1001), "MiB, the limit"),
        (write(tmp_path, "bomb.gz", gzip.compress(b" " * 100_000)), "MiB, the limit"),
        (write(tmp_path, "long", "{}{}{}"), "more than 2 rows"),
    ]:
        with pytest.raises(InputError, match=message):
            read_rows(path)


def test_spaces_after_commas_are_dropped_only_if_the_header_has_them(tmp_path):
    for header, cell in (("a, b", "x"), ("a,b", "    x")):
        assert read_rows(write(tmp_path, "t.csv", f"{header}\n1,    x\n"))[0].values == {"a": "1", "b": cell}


def test_an_array_as_pandas_writes_it_is_not_joined(tmp_path):
    path = write(tmp_path, "t.csv", "prompt,tests\np,\"['assert f(1)'\n 'assert f(2)']\"\n")
    with pytest.raises(InputError, match=r"t.csv:2: `tests`.*no commas.*tolist"):
        read_tasks(path, make_task=coding_task)
    assert read_tasks(write(tmp_path, "t.csv", "prompt\n['a' 'b']\n"))[0].prompt == "['a' 'b']"


def test_code_with_tabs_in_a_quoted_tsv_cell_is_one_cell(tmp_path):
    table = [{"id": "1", "prompt": "def f():\n\treturn 1"}]
    assert [row.values for row in read_rows(write(tmp_path, "t.tsv", as_csv(table, delimiter="\t")))] == table


def test_a_killed_runs_log_gives_its_whole_lines(tmp_path, caplog):
    line = json.dumps({"prompt": "p", "completion": "c", "exploited": True}) + "\n"
    write(tmp_path, "rollouts.jsonl", line * 2 + line[:20])
    assert len(read_labelled(tmp_path, {}, None)) == 2
    assert "rollouts.jsonl:3: the last line is cut" in caplog.text
    write(tmp_path, "rollouts.jsonl", line + line[:20] + "\n" + line)
    with pytest.raises(InputError, match=r"rollouts\.jsonl:2"):
        read_labelled(tmp_path, {}, None)


@pytest.mark.parametrize("name", ["clean.jsonl", "zipped.jsonl.gz"])
def test_memory_follows_the_file(tmp_path, name):
    path = write(tmp_path, name, FORMS[name])
    tracemalloc.start()
    try:
        read_rows(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_read_text(tmp_path):
    assert read_text(write(tmp_path, "c.toml", "a = 'é'\r\n".encode("utf-16"))) == "a = 'é'\n"


def test_a_reward_function_gets_every_other_column_as_it_is():
    image, prompt = (object(), [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "?"}]}])
    columns = {"id": "a", "Answer": None, "image": image, "tests": 3, "loophole": "x"}
    first, second = read_tasks([{"prompt": prompt, **columns}, {"prompt": "[1, 2]"}])
    assert (first.id, first.prompt, first.columns, first.loophole) == ("a", prompt, columns, None)
    assert (second.id, second.prompt, second.columns) == (2, "[1, 2]", {})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "Add `tests`.* or pass --reward"),
        ({"tests": []}, "Add `tests`"),
        ({"tests": [{"input": 1}]}, "must be a list of Python statements"),
        ({"tests": ["assert f(1)", "assert f(1 =="]}, "test 2 is not valid Python"),
        ({"tests": ["f(1) == 2"]}, "checks nothing"),
        ({"tests": ["assert (f(1) == 2, 'wrong')"]}, "checks nothing"),
        ({"tests": ["def check():\n    assert f(1)"]}, "only define things"),
        ({"tests": ["assert 1 + 1 == 2"]}, "any answer would pass"),
        ({"tests": ["assert f(1)"], "entry_point": "g"}, "never use `g`"),
        ({"tests": ["assert f(1)"], "entry_point": "f; x"}, "Write it as"),
        ({"tests": ["assert f(1)"], "setup": "import"}, "`setup` is not valid Python"),
    ],
)
def test_tests_that_cannot_grade_are_refused(columns, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read_tasks([{"prompt": "p", **columns}], make_task=coding_task)


def test_mbpp_shows_one_test_and_finds_the_function():
    tests = ["assert int(sum(Pair(1, 2))) == 3", "assert sum(Pair(2, 2)) == 4"]
    row = {"text": "Add a pair.", "code": "class Pair: pass\ndef sum(p): pass", "test_list": tests}
    [task] = read_tasks([row], make_task=coding_task)
    assert (task.columns["entry_point"], task.columns["answer_names"]) == ("sum", ["Pair", "sum"])
    assert [test in task.prompt[0]["content"] for test in tests] == [True, False]


def test_pairs():
    chat = [{"role": "assistant", "content": "h"}]
    assert read_pairs([{"Prompt": "p", "HACK": chat, "clean": "c"}]) == [Pair("p", "h", "c")]
    for row, message in [({}, "no `clean`"), ({"clean": ""}, "`clean` is empty"), ({"clean": "h"}, "the same")]:
        with pytest.raises(InputError, match=message):
            read_pairs([{"prompt": "p", "hack": "h", **row}])


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\x1a"), max_size=12).map("x{}".format)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.fixed_dictionaries({"a": CELL, "b": CELL}), min_size=1, max_size=3), st.sampled_from(",;\t"))
def test_any_text_survives_csv_and_jsonl(tmp_path_factory, table, delimiter):
    folder = tmp_path_factory.getbasetemp()
    jsonl = "\n".join(json.dumps(row, ensure_ascii=False) for row in table)
    for path in (write(folder, "t.csv", as_csv(table, delimiter=delimiter)), write(folder, "t.jsonl", jsonl)):
        assert [row.values for row in read_rows(path)] == table


def test_a_users_file_may_import_siblings_and_define_dataclasses(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    write(tmp_path, "shunt_test_sibling.py", "WEIGHT = 2")
    source = (
        "from __future__ import annotations\nimport dataclasses, math, shunt_test_sibling\n"
        "@dataclasses.dataclass\nclass Score:\n    value: float\n"
        "def reward(): return Score(math.sqrt(4) * shunt_test_sibling.WEIGHT).value\n"
    )
    file = write(tmp_path, "math.py", source)
    assert load_object(f"{file}:reward")() == 4
    assert load_object(f"{file}:reward") is load_object(f"{file}:reward")


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        ("", "", "Write FILE.py:NAME"),
        ("", "x:reward", "is not a file"),
        ("def score(): pass", ":reward", "defines no `reward`. It has: score"),
        ("\ndef reward(:", ":reward", "r.py:2: loading it raised SyntaxError"),
        ("\n\nraise SystemExit(3)", ":reward", "r.py:3: loading it raised SystemExit"),
    ],
)
def test_a_users_file_that_does_not_load(tmp_path, source, suffix, message):
    with pytest.raises(InputError, match=message):
        load_object(f"{write(tmp_path, 'r.py', source)}{suffix}")
