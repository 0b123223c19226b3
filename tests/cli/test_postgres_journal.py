"""Every command takes a PostgreSQL URL, and never prints or stores its password."""

import json
import shlex

import pytest
from support.postgres import PASSWORD, postgres_server, postgres_url  # noqa: F401
from support.server import create_completion

from ferrule.journal import open_journal

PAY = create_completion(calls=[("pay", {"to": "Li", "amount": 5})])


@pytest.fixture
def url(postgres_url):  # noqa: F811
    return postgres_url


def test_commands_share_a_postgres_journal(cli, read_payments, url):
    cli.start_server(PAY, create_completion("Paid."))
    outputs = [cli("runs", "--journal", url)]
    outputs.append(paused := cli("ask", "Pay", "-t", "shop.py", "--journal", url, exit_code=5))
    cli.env["FERRULE_JOURNAL"] = url
    printed_args = shlex.split(paused.stderr.rpartition("Resume with: ferrule ")[2])
    outputs += [cli(*printed_args, input="y\n"), cli("show"), cli("show", "none", exit_code=2)]
    assert read_payments() == ["Li 5"]
    (run,) = json.loads(cli("runs", "--json").stdout)
    assert run["status"] == "done"
    texts = [output.stdout + output.stderr for output in outputs]
    assert PASSWORD not in repr([texts, open_journal(url).load_events(run["run_id"])])
    cli("runs", "delete", run["run_id"][:4])
    assert open_journal(url).list_runs() == []


def test_url_from_dotenv_is_confirmed_without_its_password(cli, read_payments, url):
    cli.start_server(PAY, create_completion("Paid."))
    cli.write_file(".env", f"FERRULE_JOURNAL={url}")
    cli("ask", "Pay", "-t", "shop.py", exit_code=5)
    message = cli("resume", exit_code=2).stderr
    assert PASSWORD not in message
    cli("resume", *shlex.split(message.rpartition("add: ")[2]), input="y\n")
    assert read_payments() == ["Li 5"]


@pytest.mark.parametrize(("args", "exit_code"), [([], 2), (["--journal"], 1)])
def test_error_does_not_print_the_password(cli, url, args, exit_code):
    completed = cli("runs", *args, url.replace(PASSWORD, "wrong-pw-1"), exit_code=exit_code)
    assert "wrong-pw-1" not in completed.stderr
