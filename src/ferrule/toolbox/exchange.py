"""Exchange rates from Frankfurter."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from unicodedata import normalize

from ferrule.errors import ToolError
from ferrule.toolbox.clock import parse_date_or_time
from ferrule.toolbox.service import fetch_json, get_origin, validate_response
from ferrule.tools import tool

# No $ or ¥: each denotes several currencies.
_CURRENCY_ALIASES = {
    "CNY": "RMB YUAN RENMINBI 人民币",
    "USD": "US$ 美元 美金",
    "EUR": "€ EURO EUROS 欧元",
    "JPY": "YEN 日元 日币",
    "GBP": "£ 英镑",
    "HKD": "港币 港元",
    "TWD": "NTD 新台币 台币",
    "KRW": "WON 韩元 韩币",
    "AUD": "澳元 澳币",
    "CAD": "加元 加币",
    "SGD": "新加坡元",
    "CHF": "瑞士法郎",
    "THB": "泰铢",
    "RUB": "卢布",
}


@tool(read_only=True)
def get_exchange_rate(
    from_currency: str, to_currency: str, amount: float = 1, date: str = ""
) -> dict[str, str | float]:
    """Get an exchange rate, or convert money.

    Args:
        from_currency: Code such as USD.
        to_currency: Code such as CNY.
        date: YYYY-MM-DD. Omit for the latest.
    """
    base, quote = _parse_currency(from_currency), _parse_currency(to_currency)
    now = datetime.now(UTC).astimezone()
    day = f"{parse_date_or_time(date, now) or now:%Y-%m-%d}"
    if day > f"{now:%Y-%m-%d}":
        raise ToolError(f"There is no rate for {day} yet. Omit the date for the latest rate.")
    url = f"{get_origin('FRANKFURTER_URL', 'api.frankfurter.dev')}/v2/rate/{base}/{quote}"
    response = fetch_json("Frankfurter", url, {} if day == f"{now:%Y-%m-%d}" else {"date": day})
    with validate_response("Frankfurter"):
        converted = float(Decimal(str(amount)) * Decimal(str(response["rate"])))
        return {
            "from": base,
            "to": quote,
            "rate": response["rate"],
            **({} if amount == 1 else {"amount": amount, "converted": converted}),
            "date": response["date"],
            "source": "Frankfurter",
        }


def _parse_currency(currency: str) -> str:
    name = normalize("NFKC", currency).strip().upper()
    code = next((code for code, names in _CURRENCY_ALIASES.items() if name in names.split()), name)
    if not re.fullmatch("[A-Z]{3}", code):
        raise ToolError(f"Unknown currency {currency[:40]!r}. Use a code such as USD, CNY or EUR.")
    return code
