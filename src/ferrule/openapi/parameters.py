"""Validate the arguments of an operation, including whether a request can carry them."""

from functools import cached_property
from typing import Any

from ferrule.dialects.exact_numbers import ExactParameters
from ferrule.openapi.operations import Operation
from ferrule.openapi.requests import RequestFactory, UnsafeArgumentError
from ferrule.tools.coercion import Problem
from ferrule.tools.schemas import EXACT, Schema, map_children


class OperationParameters(ExactParameters):
    """Rejects an argument that would alter the request's structure before approval is asked."""

    takes_exact_numbers = False  # A run stores its calls as plain JSON data.

    def __init__(self, name: str, operation: Operation, request_factory: RequestFactory) -> None:
        super().__init__(name, operation.schema, fill_defaults=False)
        self._operation = operation
        self._request_factory = request_factory

    @cached_property
    def decimal_schema(self) -> Schema:
        return _mark_numbers(self.schema)

    def validate(self, args: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        values, problems = super().validate(args)
        if not problems:
            try:
                self._request_factory.build_request(self._operation, values)
            except UnsafeArgumentError as error:
                problems.append(((error.key,), error.reason))
        return values, problems


def _mark_numbers(schema: Schema) -> Schema:
    result = map_children(schema, _mark_numbers)
    return result | {EXACT: True} if "number" in schema.get("type", ()) else result
