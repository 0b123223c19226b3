import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule import UsageError
from ferrule.evaluation import Expected, read_cases

PARIS = Expected("weather", {"city": "Paris"})
ROME = Expected("weather", {"city": "Rome"})
TABLE = [
    ["question", "tool", "args"],
    ["成都, 25°C？", "weather", '{"city": "成都", "days": 2}'],
    ["Two\nlines; one “joke”", "", ""],
]
EXPECTED_CASES = [
    ("成都, 25°C？", [Expected("weather", {"city": "成都", "days": 2})]),
    ("Two\nlines; one “joke”", []),
]


@pytest.fixture(scope="module")
def parse_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cases")

    def parse_file(data, name="cases.csv"):
        (directory / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [(case.question, case.calls) for case in read_cases(directory / name)]

    return parse_file


def format_csv(rows, **options):
    csv.writer(buffer := io.StringIO(), **options).writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_encodings_and_delimiters_are_equivalent(parse_file, encoding, delimiter):
    rows = [["Tool questions, March"], [], TABLE[0], ["", "", ""], TABLE[1], [], *TABLE[::2]]
    assert parse_file(format_csv(rows, delimiter=delimiter).encode(encoding)) == EXPECTED_CASES


@pytest.mark.parametrize(
    "headers",
    [
        ["问题", "期望工具", "参数（JSON）"],
        [" Input ", "Expected Tool", "Expected_Arguments"],
        ["QUERY", "expected", "params"],
    ],
)
def test_header_aliases_and_extra_columns_are_accepted(parse_file, headers):
    assert (
        parse_file(format_csv([["id", *headers], *([7, *row] for row in TABLE[1:])]))
        == EXPECTED_CASES
    )


@pytest.mark.parametrize(
    ("tool", "args", "calls"),
    [
        *[(word, "", []) for word in ("", "None", "无", "-", "[]", "(none)")],
        ("weather", "", [Expected("weather")]),
        ("weather；查时间", "", [Expected("weather"), Expected("查时间")]),
        ("weather", "{“city”：“Paris”}", [PARIS]),
        ("weather", "{‘city’: ‘Paris’}", [PARIS]),
        ("weather", '{"city": "“Paris”"}', [Expected("weather", {"city": "“Paris”"})]),
        ("weather", "city=Paris", [PARIS]),
        ("weather", "city='Paris'", [PARIS]),
        ("weather", '[{"city": "Paris"}, {"city": "Rome"}]', [PARIS, ROME]),
        ("weather(city='Paris'), weather(city=“Rome”)", "", [PARIS, ROME]),
        ('[{"name": "weather", "args": {"city": "Paris"}}]', "", [PARIS]),
    ],
)
def test_cell_formats_are_parsed(parse_file, tool, args, calls):
    assert parse_file(format_csv([TABLE[0], ["Q", tool, args]])) == [("Q", calls)]


@pytest.mark.parametrize(
    ("fields", "calls"),
    [
        ({"calls": [{"name": "weather", "args": PARIS.args}]}, [PARIS]),
        ({"expected": {"tool": "weather", "arguments": PARIS.args}}, [PARIS]),
        ({"expected": [{"weather": PARIS.args}, "clock"]}, [PARIS, Expected("clock")]),
        ({"tool": "weather", "arguments": json.dumps(PARIS.args), "id": 1}, [PARIS]),
        ({"tool_calls": [{"function": {"name": "weather", "arguments": PARIS.args}}]}, [PARIS]),
        ({"tool": "clock", "args": {}}, [Expected("clock", {})]),
        ({"tool": None, "args": {}}, []),
        ({"expected": {}}, []),
    ],
)
def test_json_row_shapes_are_parsed(parse_file, fields, calls):
    row = {"input": "Q", **fields}
    assert parse_file(f"\n{json.dumps(row)}\r\n", "cases.jsonl") == [("Q", calls)]
    assert parse_file(json.dumps([row, row], indent=2), "cases.txt") == [("Q", calls)] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"question": "Q", "calls": [', "not valid JSON"),
        ('"Q"', "is not a case"),
        ('{"calls": []}', "question is missing"),
        ('{"question": "Q", "gold": "weather"}', "no calls are given"),
        ('{"question": "Q", "calls": [], "tool": "weather"}', "both give"),
        ('{"question": "Q", "tool": "weather", "argumnets": {}}', "argumnets"),
        ('{"question": "Q", "calls": [{"name": "weather", "city": "Rome"}]}', "cannot parse"),
        ('{"question": "Q", "tool": ["a", "b"], "args": {"x": 1}}', "for each tool"),
        ('{"question": "Q", "tool": "a(x=1)", "args": {"x": 2}}', "twice"),
    ],
)
def test_invalid_json_row_reports_its_line(parse_file, row, cause):
    with pytest.raises(UsageError, match=f"cases.jsonl, line 3: .*{cause}"):
        parse_file(f'{{"question": "Q", "calls": []}}\n\n{row}\n{{"question": "Q"}}', "cases.jsonl")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Hello, you,weather,city=Rome", "found 4"),
        ("Exported on Monday", "found 1"),
        (",weather,", "question is missing"),
        ("Q,,city=Rome", "no tool"),
        ("Q,weather,Rome", "cannot parse"),
        ("Q,add(3),", "has no name"),
        ('"Q,weather,', "not valid CSV"),
    ],
)
def test_invalid_csv_row_reports_its_line(parse_file, row, cause):
    with pytest.raises(UsageError, match=f"cases.csv, line 5: .*{cause}"):
        parse_file(f'Title\nquestion,tool,args\n"Two\nlines",,\n{row}\nQ,,\n')


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"question,answer\nQ,A\n", "no header"),
        (b"question,tool\n", "no cases"),
        (b"PK\3\4\0\0\xff\xfe\x80", "Save it as CSV"),
    ],
)
def test_file_without_cases_reports_the_cause(parse_file, data, cause):
    with pytest.raises(UsageError, match=cause):
        parse_file(data)


@pytest.mark.parametrize("body", ["question,tool\r\nQ,clock", '{"question": "Q", "tool": "clock"}'])
def test_markdown_fence_is_ignored(parse_file, body):
    assert parse_file(f"```text\r\n{body}\r\n```\r\n") == [("Q", [Expected("clock")])]


TEXT = st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1).map(lambda t: f"a{t}z")


@given(TEXT, st.dictionaries(TEXT, TEXT | st.integers(-99, 99) | st.none(), max_size=3))
def test_any_case_round_trips_through_both_formats(parse_file, question, args):
    row = {"question": question, "tool": "t", "args": args}
    table = format_csv([TABLE[0], [question, "t", json.dumps(args, ensure_ascii=False)]])
    lines = json.dumps(row, ensure_ascii=False)
    assert (
        parse_file(table) == parse_file(lines, "cases.jsonl") == [(question, [Expected("t", args)])]
    )


@given(*[st.text("ab1 ,;=:()[]{}\"'“”\\\n#", max_size=12)] * 2)
def test_any_cells_parse_or_report_their_line(parse_file, tool, args):
    try:
        assert len(parse_file(format_csv([TABLE[0], ["Q", tool, args]]))) == 1
    except UsageError as error:
        assert "line 2: " in str(error)
