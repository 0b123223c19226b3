"""The plain functions that every contestant turns into tools. The model calls the first four."""

import time
from typing import Literal


def add(a: int, b: int) -> str:
    """Add two integers.

    Args:
        a: The first number.
        b: The second number.
    """
    return f"result {b} is {a + b}."


def fetch(a: int, b: int) -> str:
    """Fetch a page of a document.

    Args:
        a: The document's number.
        b: The page's number.
    """
    return add(a, b) + " Washers are in aisle nine, by the bolts." * 50


def save(a: int, b: int, text: str, length: int) -> str:
    """Save a page of a document.

    Args:
        a: The document's number.
        b: The page's number.
        text: What the page says.
        length: How many characters that is.
    """
    return add(a + len(text) - length, b)


def wait(a: int, b: int, seconds: float) -> str:
    """Look up a slow record.

    Args:
        a: The table's number.
        b: The row's number.
        seconds: How long to look.
    """
    time.sleep(seconds)
    return add(a, b)


def get_weather(city: str, unit: Literal["C", "F"] = "C") -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
        unit: The temperature scale.
    """


def search_orders(query: str, limit: int = 10, status: str | None = None) -> str:
    """Search the shop's orders.

    Args:
        query: Words to look for.
        limit: How many orders to return.
        status: Only orders in this state.
    """


def send_email(to: list[str], subject: str, body: str, urgent: bool = False) -> str:
    """Send an email.

    Args:
        to: The addresses.
        subject: The subject line.
        body: The message.
        urgent: Whether to flag it.
    """


def convert(amount: float, source: str, target: str) -> str:
    """Convert money between currencies.

    Args:
        amount: How much to convert.
        source: The currency to convert from.
        target: The currency to convert to.
    """


def list_events(day: str, calendar: str = "work") -> str:
    """List a day's appointments.

    Args:
        day: The date, as YYYY-MM-DD.
        calendar: Which calendar to read.
    """


def open_ticket(title: str, priority: Literal["low", "high"], labels: list[str]) -> str:
    """Open a support ticket.

    Args:
        title: A summary of the problem.
        priority: How soon it matters.
        labels: Topics to file it under.
    """


THREE_FUNCTIONS = [add, get_weather, search_orders]
TEN_FUNCTIONS = [*THREE_FUNCTIONS, fetch, save, wait, send_email, convert, list_events, open_ticket]
