"""Base classes that let web frameworks encode messages, events and results."""

from typing import Any

from msgspec import Struct
lazy from pydantic_core import core_schema


class FieldMapping:
    """Makes `dict(value)` work, which is how FastAPI encodes a class that it does not know."""

    __slots__ = ()

    def keys(self) -> tuple[str, ...]:
        raise NotImplementedError

    def __getitem__(self, key: str) -> Any:
        if key not in self.keys():
            raise KeyError(key)
        return getattr(self, key)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        serializer = core_schema.plain_serializer_function_ser_schema(_convert_to_builtins)
        return core_schema.json_or_python_schema(
            core_schema.dict_schema(), core_schema.is_instance_schema(cls), serialization=serializer
        )


class DataStruct(Struct, FieldMapping):
    def keys(self) -> tuple[str, ...]:
        return self.__struct_fields__


def _convert_to_builtins(value: Any) -> Any:
    if isinstance(value, FieldMapping):
        return {key: _convert_to_builtins(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtins(item) for item in value]
    return value
