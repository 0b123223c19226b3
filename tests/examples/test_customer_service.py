import runpy
from decimal import Decimal
from pathlib import Path

from support.scripted import script_all_models

from ferrule import QuotaError
from ferrule.testing import call

EXAMPLE = Path(__file__).parents[2] / "examples/customer_service.py"


def test_the_refund_is_guarded_masked_edited_and_survives_an_outage(monkeypatch, tmp_path, capsys):
    script = script_all_models(
        monkeypatch,
        [
            call("get_order", order_id="A17"),
            call("get_order", order_id="B1"),
            call("export_orders"),
        ],
        QuotaError("no credit"),
        call("refund", order_id="A17", amount=480),
        call("Resolution", summary="Partly refunded.", refunded="300.00"),
    )
    monkeypatch.setenv("FALLBACK_MODEL", "deepseek:deepseek-chat")
    monkeypatch.chdir(tmp_path)

    result = runpy.run_path(str(EXAMPLE))["result"]

    order, foreign_order, export, refund = (
        message.content for message in script.requests[-1].messages if message.role == "tool"
    )
    assert "[phone]" in order and "no such order" in foreign_order and "no tool named" in export
    assert refund.startswith("Refunded 300.00 for A17.")
    assert result.output.refunded == Decimal("300.00")
    assert "Looking up A17" in capsys.readouterr().out
