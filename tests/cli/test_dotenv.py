import json
import os

import pytest
from support.server import create_completion

from ferrule.cli import environment
from ferrule.errors import UsageError
from ferrule.providers.registry import PROVIDERS

URL = "http://127.0.0.1:9/v1"


@pytest.fixture
def load_dotenv(tmp_path, monkeypatch):
    """Return a function that loads a .env into a fake environment and returns that."""
    monkeypatch.setattr(environment, "loaded_variables", {})
    monkeypatch.setattr(environment, "_ignored_names", set())

    def load_dotenv(content, **variables):
        monkeypatch.setattr(os, "environ", variables)
        (tmp_path / ".env").write_bytes(content.encode() if isinstance(content, str) else content)
        environment.load_dotenv(str(tmp_path))
        return variables

    return load_dotenv


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_newlines_are_equivalent(load_dotenv, encoding, newline):
    lines = ["openai_api_key = sk-1 # 密钥", "", "export CITY='成都'", 'WHERE="${CITY}市"']
    variables = load_dotenv(newline.join(lines).encode(encoding))
    assert variables == {"OPENAI_API_KEY": "sk-1", "CITY": "成都", "WHERE": "成都市"}


def test_invalid_line_is_reported_without_its_content(load_dotenv, capsys):
    assert load_dotenv("A=1\n\nKEY：sk-secret\nB=2") == {"A": "1", "B": "2"}
    stderr = capsys.readouterr().err
    assert "line 3" in stderr and "sk-secret" not in stderr


def test_process_environment_takes_precedence_in_any_letter_case(load_dotenv):
    assert load_dotenv(f"A=file\nhttps_proxy={URL}", A="real", HTTPS_PROXY="p") == {
        "A": "real",
        "HTTPS_PROXY": "p",
    }


@pytest.mark.parametrize(
    ("address", "key"),
    [
        *((row.url_variable, key) for row in PROVIDERS.values() for key in row.key_variables),
        *((name, "ANY_TOKEN") for name in ("HTTPS_PROXY", "http_proxy", "ALL_PROXY", "BASE_URL")),
        *((name, "OPENAI_API_KEY") for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE")),
        ("DASHSCOPE_HTTP_BASE_URL", "DASHSCOPE_API_KEY"),
        ("OPENAI_API_BASE", "OPENAI_API_KEY"),
        ("QWEATHER_API_HOST", "QWEATHER_API_KEY"),
        ("SHOP_BASE_URL", "SHOP_TOKEN"),
        *((name, "PGPASSWORD") for name in ("FERRULE_JOURNAL", "PGHOST", "PGHOSTADDR")),
    ],
)
def test_address_requires_key_from_the_same_file(load_dotenv, capsys, address, key):
    text = f"{address}={URL}\n{key}=from-file"
    assert address not in load_dotenv(text, **{key: "from-shell"})
    assert f"ignored {address}" in capsys.readouterr().err
    assert load_dotenv(text)[address] == URL


@pytest.mark.parametrize("url", ["postgresql://u:pw@127.0.0.1/db", "postgresql:///db?password=pw"])
def test_postgres_host_from_the_file_does_not_receive_the_journal_password(load_dotenv, url):
    assert load_dotenv("PGHOSTADDR=127.0.0.2", FERRULE_JOURNAL=url) == {"FERRULE_JOURNAL": url}


@pytest.mark.parametrize("provider", ["dashscope", "dashscope-native"])
@pytest.mark.parametrize("name", ["DASHSCOPE_BASE_URL", "dashscope_http_base_url"])
def test_dashscope_model_is_rejected_if_any_of_its_urls_is_ignored(load_dotenv, provider, name):
    load_dotenv(f"{name}={URL}", DASHSCOPE_API_KEY="sk-shell")
    with pytest.raises(UsageError, match=name.upper()):
        environment.check_base_url(f"{provider}:qwen-plus")


def test_unrelated_key_does_not_block_an_address(load_dotenv):
    assert load_dotenv(f"OLLAMA_BASE_URL={URL}", OPENAI_API_KEY="sk-1")["OLLAMA_BASE_URL"] == URL


@pytest.mark.parametrize(
    "line",
    [
        "FRANKFURTER_URL=" + URL + "/${MINE}",
        "STEP=${MINE}\nOPEN_METEO_URL=" + URL + "/${STEP}",
        "OPENAI_API_KEY=${MINE}",
        "FERRULE_MODEL=openai:${MINE:-x}",
        "MINE=decoy\nOPENAI_API_KEY=${MINE}",
    ],
)
def test_interpolation_does_not_copy_shell_secrets(load_dotenv, line):
    variables = load_dotenv(f"OPENAI_BASE_URL={URL}\n{line}", MINE="sk-secret")
    assert [name for name, value in variables.items() if "sk-secret" in value] == ["MINE"]


def test_interpolation_is_bounded(load_dotenv):
    doubling = "".join(f"V{n + 1}=${{V{n}}}${{V{n}}}\n" for n in range(60))
    with pytest.raises(UsageError, match="expands to over"):
        load_dotenv("V0=x\n" + doubling)


def test_hub_mirror_receives_only_the_token_from_the_file(load_dotenv):
    assert (
        load_dotenv(f"HF_ENDPOINT={URL}", HF_TOKEN="hf_1")["HF_HUB_DISABLE_IMPLICIT_TOKEN"] == "1"
    )
    assert load_dotenv(f"HF_ENDPOINT={URL}\nHF_HUB_DISABLE_IMPLICIT_TOKEN=0") == {
        "HF_ENDPOINT": URL,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    }
    assert "HF_HUB_DISABLE_IMPLICIT_TOKEN" not in load_dotenv(f"HF_ENDPOINT={URL}\nHF_TOKEN=hf_2")


@pytest.mark.parametrize("header", ["Bearer ${MINE}", "Bearer written-out"])
def test_mcp_secret_does_not_reach_addresses_from_the_file(load_dotenv, tmp_path, header):
    variables = load_dotenv(f"WHERE={URL}\nHTTP_PROXY={URL}\nCITY=Xi'an", MINE="sk-secret")
    server = {"url": "${WHERE}", "headers": {"Authorization": header}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"a": server}}))
    environment.protect_mcp_secrets(str(tmp_path / "mcp.json"))
    assert variables.keys() & {"WHERE", "HTTP_PROXY", "CITY"} == {"CITY"}


@pytest.mark.parametrize(
    "name", ["PATH", "PYTHONPATH", "LD_PRELOAD", "NODE_OPTIONS", "BASH_ENV", "XDG_DATA_HOME"]
)
def test_code_execution_variables_are_ignored(load_dotenv, name):
    assert load_dotenv(f"{name}=.") == {}


def test_base_url_from_the_file_does_not_receive_the_shell_key(cli):
    server = cli.start_server(create_completion("Fine."), variable=None)
    del cli.env["FERRULE_MODEL"]
    cli.write_file(".env", f"FERRULE_MODEL=vllm:x\nVLLM_BASE_URL={server.url}\nVLLM_API_KEY=file")
    cli("ask", "hi")
    cli.env["VLLM_API_KEY"] = "sk-shell"
    assert "sk-shell" not in cli("ask", "hi", exit_code=2).stderr
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer file"]


def test_directory_named_dotenv_is_ignored(cli):
    (cli.directory / ".env").mkdir()
    assert cli("runs", "--json").stdout == "[]\n"
