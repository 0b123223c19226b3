"""The tools of the whole-task benchmark. Their data is fixed, so each task has one answer."""

from typing import Literal

from ferrule import ToolError, tool
from ferrule.toolbox import calculate

WEATHER = {
    ("beijing", "北京"): (7, "sunny"),
    ("shanghai", "上海"): (16, "cloudy"),
    ("xi'an", "xian", "西安"): (11, "rain"),
    ("dublin",): (9, "rain"),
    ("madrid",): (27, "sunny"),
}
RATES = {"USD": 1.0, "EUR": 0.8, "CNY": 7.0, "JPY": 150.0}
STOCK = {("K310",): 58, ("M720",): 203}
ORDERS = {("6604",): "SF-55120", ("9172",): "SF-80437"}
PARCELS = {("SF-55120",): "Leipzig", ("SF-80437",): "郑州"}
EMPLOYEES = {("priya",): "E308", ("孙丽",): "E771"}
LEAVE_DAYS = {("E308",): 14, ("E771",): 9}
MEETING_ROOMS = {("A3",): 12, ("B5",): 30}
ACCOUNTS = {("savings", "储蓄"): 8420, ("checking", "活期"): 1365}
ROOMS = {("kitchen", "厨房"): 24, ("bedroom", "卧室"): 19, ("study", "书房"): 22}
BOOKS = {("dune",): "9780441013593", ("三体",): "9787536692930"}
SHELVES = {("9780441013593",): "F-31", ("9787536692930",): "K-58"}
FLIGHTS = {("LH729",): "delayed by 45 minutes", ("MU583",): "delayed by 20 minutes"}

read_only = tool(read_only=True)


def look_up(table, key, label):
    for aliases, value in table.items():
        if any(alias.lower() in str(key).lower() for alias in aliases):
            return value
    raise ToolError(f"{label} {key} was not found.")


@read_only
def get_weather(city: str) -> dict:
    """Get the current weather in a city."""
    return dict(zip(("celsius", "sky"), look_up(WEATHER, city, "City"), strict=True))


@read_only
def convert_currency(
    amount: float,
    source: Literal["USD", "EUR", "CNY", "JPY"],
    target: Literal["USD", "EUR", "CNY", "JPY"],
) -> str:
    """Convert an amount of money from one currency to another."""
    return f"{amount / RATES[source] * RATES[target]:g} {target}"


@read_only
def get_stock(sku: str) -> int:
    """Count the units of a product in the warehouse."""
    return look_up(STOCK, sku, "Product")


@read_only
def get_order(order_id: str) -> dict:
    """Look up an order, with its tracking number."""
    return {"tracking_number": look_up(ORDERS, order_id, "Order")}


@read_only
def track_parcel(tracking_number: str) -> dict:
    """Find where a parcel is now, by its tracking number."""
    return {"location": look_up(PARCELS, tracking_number, "Tracking number")}


def refund_order(order_id: str, amount: float) -> str:
    """Refund an amount of money for an order."""
    return f"Refunded {amount:g} for order {order_id}."


@read_only
def find_employee(name: str) -> dict:
    """根据姓名查询员工编号。"""
    return {"employee_id": look_up(EMPLOYEES, name, "Employee")}


@read_only
def get_leave_balance(employee_id: str) -> dict:
    """根据员工编号查询剩余年假天数。"""
    return {"days_left": look_up(LEAVE_DAYS, employee_id, "Employee id")}


@read_only
def get_room_capacity(room: str) -> dict:
    """查询会议室能容纳的人数。"""
    return {"capacity": look_up(MEETING_ROOMS, room, "Room")}


@read_only
def get_balance(account: str) -> dict:
    """Get the balance of one of the user's accounts."""
    return {"balance": look_up(ACCOUNTS, account, "Account")}


def transfer_money(recipient: str, amount: float) -> str:
    """Transfer money to a person."""
    return f"Sent {amount:g} to {recipient}."


@read_only
def get_room_temperature(room: str) -> dict:
    """Read the temperature in a room of the house."""
    return {"celsius": look_up(ROOMS, room, "Room")}


def set_timer(minutes: int) -> str:
    """Start a countdown timer."""
    return f"Timer set for {minutes} minutes."


def send_message(recipient: str, text: str) -> str:
    """Send a text message to a person."""
    return f"Delivered to {recipient}."


@read_only
def find_book(title: str) -> dict:
    """Find a book's ISBN by its title."""
    return {"isbn": look_up(BOOKS, title, "Book")}


@read_only
def find_shelf(isbn: str) -> dict:
    """Find the library shelf that holds a book, by its ISBN."""
    return {"shelf": look_up(SHELVES, isbn, "ISBN")}


@read_only
def get_flight_status(flight_number: str) -> str:
    """Get the status of a flight."""
    return look_up(FLIGHTS, flight_number, "Flight")


def book_table(restaurant: str, guests: int) -> str:
    """Book a table at a restaurant."""
    return f"Booked a table for {guests} at {restaurant}."


TOOLSETS = {
    "travel": [get_weather, convert_currency, calculate],
    "shop": [get_stock, get_order, track_parcel, refund_order],
    "office": [find_employee, get_leave_balance, get_room_capacity],
    "bank": [get_balance, transfer_money, calculate],
    "home": [get_room_temperature, set_timer, send_message],
    # Only the tuning tasks use this one.
    "concierge": [find_book, find_shelf, get_flight_status, book_table, calculate],
}
