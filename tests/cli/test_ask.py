import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading

import pytest
from support.server import Reply, create_chunk, create_completion, encode_event

from ferrule import FerruleError, RepeatedCallError, RequestTimeoutError, StepLimitError
from ferrule.cli import agent_options, ask
from ferrule.cli.error_reporting import report_error

MULTIPLY = create_completion(calls=[("calculate", {"expression": "123*456"})])


def get_tool_names(server):
    return {tool["function"]["name"] for tool in server.requests[-1].json.get("tools", ())}


def get_question(server):
    return server.requests[-1].json["messages"][-1]["content"]


def test_help_lists_commands_without_importing_the_library():
    script = "import sys, ferrule.cli as c\ntry: c.main(['--help'])\nfinally: print(*sys.modules)"
    words = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert {"ask", "chat", "tools", "eval", "runs", "show", "resume", "mcp", "worker"} <= words
    assert not words & {"msgspec", "rich", "dotenv", "ferrule.agent", "ferrule.cli.ask"}


def test_answer_goes_to_stdout_unchanged_and_trace_to_stderr(cli):
    cli.start_server(MULTIPLY, create_completion("是 \x1b[31m**56088**\r\n好"))
    completed = cli("ask", "多少？")
    assert completed.stdout == "是 \x1b[31m**56088**\r\n好\n"
    assert 'calculate(expression="123*456")' in completed.stderr


def test_json_output_contains_answer_and_calls(cli):
    cli.start_server(MULTIPLY, create_completion("56088"))
    completed = cli("ask", "--json", "-q", "How much?")
    data = json.loads(completed.stdout)
    assert (data["output"], data["status"], completed.stderr) == ("56088", "done", "")
    (call,) = data["calls"]
    assert (call["name"], call["args"], call["result"]) == (
        "calculate", {"expression": "123*456"}, 56088,
    )  # fmt: skip


def test_file_tools_are_offered_only_on_request(cli):
    server = cli.start_server(create_completion("Hi."))
    cli("ask", "hi")
    assert get_tool_names(server) == {
        "get_current_time", "calculate", "get_weather", "get_location", "get_exchange_rate",
    }  # fmt: skip
    cli("ask", "hi", "--files", ".", "--no-default-tools", "-i", "简短", "--temperature", "0")
    assert get_tool_names(server) == {"read_text_file", "write_text_file", "list_files"}
    body = server.requests[-1].json
    assert (body["messages"][0]["content"], body["temperature"]) == ("简短", 0)


def test_user_tool_overrides_built_in_and_prints_to_stderr(cli):
    cli.start_server(MULTIPLY, create_completion("Mine."))
    cli.write_file(
        "mine.py",
        """
        import atexit, os
        print("loading")
        atexit.register(print, "leaving")

        def calculate(expression: str) -> str:
            print("working")
            os.system("echo child")
            return "mine"
        """,
    )
    completed = cli("ask", "hi", "-t", "mine.py", "--json")
    assert json.loads(completed.stdout)["calls"][0]["result"] == "mine"
    assert {"loading", "working", "child", "leaving"} <= set(completed.stderr.split())


def test_mcp_option_adds_server_tools(cli):
    pytest.importorskip("mcp")
    cli.start_server(create_completion(calls=[("double", {"n": 21})]), create_completion("42"))
    server_source = (
        "import ferrule.mcp\ndef double(n: int): return 2 * n\nferrule.mcp.serve([double])"
    )
    entry = {"command": sys.executable, "args": ["-c", server_source]}
    cli.write_file("mcp.json", json.dumps({"mcpServers": {"math": entry}}))
    (call,) = json.loads(cli("ask", "hi", "--mcp", "mcp.json", "--json").stdout)["calls"]
    assert "42" in str(call["result"])


@pytest.mark.parametrize(
    ("args", "piped", "expected"),
    [
        ([], "几点？\n".encode("gbk"), "几点？"),
        (["Sum", "up"], "  a\n25°C\n".encode(), "  a\n25°C\n\nSum up"),
        (["5", "-", "3", "-"], "注".encode("utf-16"), "注\n\n5 - 3"),
    ],
)
def test_piped_text_is_question_or_context(cli, args, piped, expected):
    server = cli.start_server(create_completion("Fine."))
    cli("ask", *args, input=piped)
    assert get_question(server) == expected


@pytest.mark.parametrize(
    ("piped", "cause"), [(b"", "no question"), (b"\0\1", "not text"), (b"a" * 10_000_001, "over")],
    ids=["empty", "binary", "huge"],
)  # fmt: skip
def test_invalid_stdin_is_rejected(cli, piped, cause):
    server = cli.start_server(create_completion("Fine."))
    assert cause in cli("ask", input=piped, exit_code=2).stderr
    assert not server.requests


def test_idle_pipe_is_skipped(cli):
    cli.start_server(create_completion("Fine."))
    process = cli.start_process("ask", "hi")
    assert process.wait(60) == 0
    assert process.stdout.read() == b"Fine.\n"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_slow_pipeline_is_awaited(cli):
    server = cli.start_server(create_completion("Fine."))
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    line = f"cat | {shlex.join(cli.build_command('ask', 'hi'))}"
    with subprocess.Popen(line, shell=True, env=cli.env, cwd=cli.directory, **pipes) as shell:
        assert b"waiting for standard input" in shell.stderr.readline()
        shell.communicate(b"late")
    assert get_question(server) == "late\n\nhi"


@pytest.mark.parametrize(
    ("reply", "args", "exit_code", "error_type"),
    [
        (MULTIPLY, ["--max-steps", "0"], 2, "BadParameter"),
        (MULTIPLY, ["-m", "nobody:x"], 2, "UsageError"),
        (MULTIPLY, ["-t", "missing.py"], 2, "UsageError"),
        (Reply({"error": {"message": "bad\nkey"}}, 401), [], 3, "AuthenticationError"),
        (Reply({}, 429, {"Retry-After": "0"}), [], 4, "RateLimitError"),
        (Reply({}, 503, {"Retry-After": "0"}), [], 4, "ModelError"),
        (MULTIPLY, ["--max-steps", "1"], 6, "StepLimitError"),
        (create_completion("Cut", finish="length"), [], 1, "ReplyError"),
    ],
)
def test_failure_prints_one_line_and_json_and_sets_exit_code(
    cli, reply, args, exit_code, error_type
):
    cli.start_server(reply)
    completed = cli("ask", "hi", "-q", "--json", *args, exit_code=exit_code)
    data = json.loads(completed.stdout)
    assert (data["status"], data["output"], data["error"]["type"]) == ("failed", None, error_type)
    assert len(completed.stderr.splitlines()) == 1


def test_interrupted_run_prints_resume_command(cli):
    requested, finished = threading.Event(), threading.Event()
    cli.start_server(
        MULTIPLY, lambda request: requested.set() or finished.wait(60), create_completion("56088")
    )
    process = cli.start_process("ask", "hi", "--json", stdin=subprocess.DEVNULL)
    assert requested.wait(60)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    finished.set()
    data = json.loads(out)
    assert (process.returncode, data["status"], len(data["calls"])) == (130, "cancelled", 1)
    assert f"ferrule resume {data['run_id']}" in err.decode()
    assert cli("resume").stdout == "56088\n"


def test_broken_pipe_exits_silently(cli):
    cli.start_server(create_completion("Fine."))
    reader, writer = os.pipe()
    os.close(reader)
    process = cli.start_process("ask", "hi", "-q", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


def test_chinese_is_preserved_in_ascii_locale(cli):
    server = cli.start_server(create_completion("你好"))
    cli.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    directory = cli.home / "目录"
    directory.mkdir()
    (directory / ".env").write_bytes("城市=成都".encode())
    completed = cli("ask", "在吗", "-i", "简短", cwd=directory)
    assert completed.stdout == "你好\n"
    assert "in .env: this locale lacks" in completed.stderr
    assert [m["content"] for m in server.requests[0].json["messages"]] == ["简短", "在吗"]
    assert json.loads(cli("runs", "--json").stdout)[0]["input"] == "在吗"


def test_terminal_prompts_for_approval_and_escapes_control_characters(cli, read_payments):
    to = "x" * 500 + "\x1b]0;end\u202e"
    cli.start_server(
        create_completion(calls=[("pay", {"to": to, "amount": 5})]),
        create_completion("\x1b]0;Paid."),
    )
    terminal = cli.open_terminal("ask", "pay", "-t", "shop.py")
    terminal.wait_for_text("x" * 500 + r"\u001b]0;end\u202e")
    terminal.send_keys("y\r", after="Run it?")
    terminal.wait_for_text(r"\x1b]0;Paid.")
    assert terminal.process.wait(30) == 0
    assert b"\x1b]" not in terminal.raw
    assert read_payments() == [f"{to} 5"]


def test_write_only_stdin_is_ignored(cli):
    cli.start_server(create_completion("Fine."))
    with open(os.devnull, "w") as write_only:
        assert cli("ask", "hi", stdin=write_only, input=None).stdout == "Fine.\n"


@pytest.mark.parametrize(
    ("error_class", "hint"),
    [
        (StepLimitError, " Related option: --max-steps."),
        (RequestTimeoutError, " Related options: --timeout, --idle-timeout."),
        (RepeatedCallError, ""),
        (FerruleError, ""),
    ],
)
def test_library_message_is_unchanged_and_hint_depends_on_type(error_class, hint, capsys):
    message = "Raise max_tokens, raise timeout= or pass api_key=. Go on with resume(x)."
    report_error(error_class(message))
    assert capsys.readouterr().err == f"ferrule: {message}{hint}\n"


@pytest.mark.parametrize("definition", ["def", "async def"])
@pytest.mark.parametrize("status", [0, 7])
def test_sys_exit_in_a_tool_is_a_tool_error(cli, definition, status):
    cli.start_server(create_completion(calls=[("run_script", {})]), create_completion("Done."))
    cli.write_file("scripts.py", f"import sys\n{definition} run_script(): sys.exit({status})")
    data = json.loads(cli("ask", "hi", "-t", "scripts.py", "--json").stdout)
    assert (data["output"], data["calls"][0]["is_error"]) == ("Done.", True)


def test_fallbacks_are_tried_in_order_and_named_in_the_trace(cli):
    unavailable = Reply({}, 503, {"Retry-After": "0"})
    cli.start_server(unavailable)
    second = cli.start_server(unavailable, variable="VLLM_BASE_URL")
    third = cli.start_server(create_completion("Fine."), variable="LLAMACPP_BASE_URL")
    completed = cli(
        "ask", "hi", "--fallback", "vllm:b", "--fallback", "llamacpp:c", "--temperature", "0.5"
    )
    assert completed.stdout == "Fine.\n"
    assert second.requests and third.requests[0].json["temperature"] == 0.5
    assert re.search(r"^step 1 +llamacpp:c ", completed.stderr, re.MULTILINE)


def test_constrained_dialect_sends_a_response_schema(cli):
    server = cli.start_server(Reply({}, 401))
    cli("ask", "hi", "--dialect", "constrained", exit_code=3)
    body = server.requests[0].json
    assert "tools" not in body and "calculate" in json.dumps(body["response_format"])


def test_idle_timeout_fails_a_stalled_response(cli):
    finished = threading.Event()

    def generate_stalled_chunks():
        yield encode_event(create_chunk({"content": "Half"}))
        finished.wait(60)

    cli.start_server(lambda request: Reply(chunks=generate_stalled_chunks()), Reply({}, 401))
    completed = cli("chat", "--idle-timeout", "0.2", input="hi\n", exit_code=3)
    finished.set()
    assert re.search("retry .*idle_timeout", completed.stderr)


@pytest.mark.parametrize(("args", "expected"), [([], {}), (["--code"], {"code_mode": True})])
def test_code_option_sets_code_mode_only_when_given(args, expected, monkeypatch):
    monkeypatch.setattr(agent_options, "Agent", lambda model, tools, **keywords: keywords)
    monkeypatch.setattr(agent_options, "Model", lambda name: name)
    context = ask.command.make_context("ask", [*args, "-m", "vllm:test"])
    overrides = {name: context.params[name] for name in ("model", "code_mode")}
    keywords = agent_options.AgentSettings().apply_overrides(overrides).build_agent()
    assert {name: keywords[name] for name in keywords.keys() & {"code_mode"}} == expected
