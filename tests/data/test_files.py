"""Files as people save them come back as they were written."""

import csv
import datetime
import gzip
import io
import json

import datasets
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plainloop.config import Data, RunConfig, Source
from plainloop.data.fields import Fields
from plainloop.data.rows import MAX_ROW_CHARACTERS
from plainloop.data.sources import open_source, open_sources
from plainloop.errors import UserError

COLUMNS = ["prompt", "completion"]
AWKWARD = ["NA", "null", "007", "1.50", "2024-03-01", "=1+1", " a ", '"', "a,b;c\td", "a\r\nb\n", "\u2028", "prompt "]
CELL = st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))
ROWS = st.lists(st.fixed_dictionaries({"prompt": CELL.filter(str.strip), "completion": CELL}), min_size=1, max_size=5)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def read(source, **options):
    source = source if isinstance(source, Source) else Source(str(source))
    rows = list(open_source(source, RunConfig(data=Data(**options)), COLUMNS))
    if problems := [f"{row.where}: {row.problem}" for row in rows if row.problem]:
        raise UserError("\n".join(problems))
    return rows


def data(source, **options):
    return [row.data for row in read(source, **options)]


def pairs(path, **options):
    return [tuple(Fields(row, {}, True).text(column) for column in COLUMNS) for row in read(path, **options)]


def as_table(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@given(ROWS, st.booleans(), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_any_rows_survive_any_text_format(tmp_path_factory, rows, zipped, encoding):
    folder = tmp_path_factory.mktemp("formats")
    texts = {
        "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows),
        "a.json": json.dumps(rows, indent=1),
        "array.jsonl": json.dumps(rows),
        "spread.jsonl": "\n " + json.dumps(rows, indent=1),
        "wrapped.json": json.dumps({"version": 1, "data": rows}),
        "a.csv": as_table(rows),
        "semicolons.csv": as_table(rows, delimiter=";", quoting=csv.QUOTE_ALL),
        "a.tsv": as_table(rows, delimiter="\t"),
    }
    for name, text in texts.items():
        path = folder / (name + ".gz" * zipped)
        path.write_bytes(gzip.compress(text.encode(encoding)) if zipped else text.encode(encoding))
        assert data(path) == rows, name


@given(ROWS)
def test_any_rows_survive_parquet_and_save_to_disk(tmp_path_factory, rows):
    folder = tmp_path_factory.mktemp("arrow")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")
    assert data(folder / "a.parquet") == data(folder / "saved") == rows


@given(st.lists(st.fixed_dictionaries({"value": VALUE}), min_size=1, max_size=4))
def test_a_json_key_may_hold_any_mix_of_types(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("mixed") / "a.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert data(path) == rows


@given(st.lists(CELL.filter(lambda text: text.strip() and not set(text) & set("\r\n")), min_size=1, max_size=4))
def test_plain_text_is_a_row_per_line(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_bytes("\r\n\r\n".join(lines).encode())
    assert data(path) == [{"text": line} for line in lines]


@pytest.mark.parametrize(
    "text",
    [
        'prompt,completion\r\n"a\nb",007\r\n\r\n,\r\nNA,1.50',
        'sep=;\nprompt;completion\n"a\nb";007\nNA;1.50\n',
        'Export of May, 2024\n\n Prompt ,COMPLETION,,\n"a\nb",007,,\nNA,1.50,,\n',
        'prompt\tcompletion\r"a\nb"\t007\rNA\t1.50\r',
        'prompt, completion\n"a\nb", 007\nNA, 1.50\n',
        ',completion,prompt\n0,007,"a\nb"\n1,1.50,NA\n',
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert pairs(tmp_path / "a.csv") == [("a\nb", "007"), ("NA", "1.50")]


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Export"], [], COLUMNS, [7, 1.5], [datetime.date(2024, 3, 1), 'a\n"b"'], [True]):
        book.active.append(row)
    book.active["A4"].number_format, book.active["B4"].number_format = "000", "0.00"
    book.create_sheet("Empty")
    book.save(file := tmp_path / "a.xlsx")
    assert pairs(file) == [("007", "1.50"), ("2024-03-01", 'a\n"b"'), ("TRUE", "")]
    book.create_sheet("More").append(["a"])
    book.save(file)
    with pytest.raises(UserError, match="choose one of the sheets Sheet, More"):
        read(file)
    assert len(read(Source(str(file), "Sheet"))) == 3


def test_conll_with_comments_and_numbered_words(tmp_path):
    (file := tmp_path / "a.conll").write_text("-DOCSTART- -X- O\n\n# text = # a\n# SYM O\na DT B-X\n\n\n")
    assert data(file) == [{"tokens": ["#", "a"], "tags": ["O", "B-X"]}]
    file.write_text("1\ta\tO\n2\tNew York\tB-X\n3\tc\tO\n")
    with pytest.raises(UserError, match="numbers the words"):
        read(file)
    assert data(Source(str(file), header=["id", "tokens", "tags"]))[0]["tokens"] == ["a", "New York", "c"]


def test_a_number_used_as_text_keeps_its_spelling(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": 1.50, "completion": 42}\n{"prompt": 1e3, "completion": true}')
    assert pairs(tmp_path / "a.jsonl") == [("1.50", "42"), ("1e3", "true")]


def test_a_very_long_cell(tmp_path):
    (tmp_path / "a.csv").write_text(as_table([{"prompt": "x" * 2_000_000, "completion": "y"}]))
    assert pairs(tmp_path / "a.csv") == [("x" * 2_000_000, "y")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_garbled(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes("prompt,completion\ncafé,€5\n".encode(encoding))
    with pytest.raises(UserError, match=r"encoding is not utf-8.*data\.encoding"):
        read(tmp_path / "a.csv")
    assert pairs(tmp_path / "a.csv", encoding=encoding) == [("café", "€5")]


def test_globs_and_folders_of_shards(tmp_path):
    for number in (2, 0, 1):
        (tmp_path / f"part-{number}.jsonl").write_text(json.dumps({"n": number}))
    (tmp_path / "README.md").write_text("Not data.")
    assert data(tmp_path) == data(tmp_path / "part-*.jsonl") == [{"n": 0}, {"n": 1}, {"n": 2}]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_data_set_with_a_config_name_split_and_slice(tmp_path, streaming):
    """A folder laid out as a hub repository takes the same path as one on the hub."""
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: small\n  data_files:\n"
        "  - {split: train, path: a.parquet}\n  - {split: test, path: b.parquet}\n---\n"
    )
    for name in "ab":
        pyarrow.parquet.write_table(
            pyarrow.table({"text": [f"{name}{n}" for n in range(5)]}), tmp_path / f"{name}.parquet"
        )
    assert data(Source(str(tmp_path), "small", "test[1:3]"), streaming=streaming) == [{"text": "b1"}, {"text": "b2"}]
    with pytest.raises(UserError, match="choose one of the splits train, test"):
        read(Source(str(tmp_path), "small", "validation"), streaming=streaming)


def test_a_split_by_fraction_is_seeded_and_shares_no_row(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(str(n % 100) for n in range(200)))

    def split(seed):
        train, sets = open_sources(
            RunConfig(data=Data(str(tmp_path / "a.txt"), eval_fraction=0.1, split_seed=seed)), []
        )
        return [[row.data["text"] for row in source] for source in (train, sets["heldout"])]

    train, held = split(0)
    assert (len(train), len(held)) == (180, 20) and not set(train) & set(held)
    assert split(0) == [train, held] != split(1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", "PK", "cannot read the file"),
        ("a.xls", "PK", "Save it as CSV"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "line 2: not valid JSON"),
        ("a.jsonl", "[1]\n[2]", "line 1: a row must be an object"),
        ("a.jsonl", '{"a": 1, "a": 2}', "'a' appears twice"),
        ("a.jsonl", '{"a":' * 60 + "1" + "}" * 60, "nested deeper than the limit of 50"),
        ("a.jsonl", "[" * 100_000, "nested deeper than the limit of 50"),
        ("a.jsonl", "x" * (MAX_ROW_CHARACTERS + 1), "over the limit of 20,000,000"),
        ("a.json", '{"train": [{"a": 1}], "test": [{"a": 1}]}', "several lists of rows"),
        ("a.json", '[{"a": 1},]', "not valid JSON"),
        ("a.csv", "prompt,completion\na,b\na,b,c\n", "line 3: the row has 3 cells"),
        ("a.csv", 'prompt,completion\n"a,b\nc,d\n', "line 2: cannot read the row"),
        ("a.csv", "prompt,Prompt\na,b\n", "'prompt' appears twice"),
        ("a.csv.gz", "not gzip", "cannot read the file"),
        ("a.parquet", "not parquet", "cannot read the file"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path / name)
