"""Tool calling for any language model: mark a function with `@tool`, and name a model."""

from importlib import import_module
from typing import TYPE_CHECKING

# Names load on first use, so that `ferrule --help` need not import the library.
lazy from ferrule.agent import Agent
lazy from ferrule.dialects import extract_calls
lazy from ferrule.errors import (
    ArgumentError,
    AuthenticationError,
    BudgetError,
    CallbackError,
    ContentFilterError,
    ContextOverflowError,
    FerruleError,
    JournalError,
    MissingExtraError,
    ModelError,
    NetworkError,
    Paused,
    QuotaError,
    RateLimitError,
    RepeatedCallError,
    ReplyError,
    RequestTimeoutError,
    RunBusyError,
    StepLimitError,
    ToolDefinitionError,
    ToolError,
    ToolsChangedError,
    ToolsUnsupportedError,
    UnknownOutcomeError,
    UsageError,
)
lazy from ferrule.events import CallResult, Event, PendingCall
lazy from ferrule.journal.base import Journal
lazy from ferrule.media import File, Image
lazy from ferrule.messages import Message, ToolCall, Usage
lazy from ferrule.model import Model
lazy from ferrule.providers.backend import ModelRequest
lazy from ferrule.result import Result
lazy from ferrule.runtime.approvals import Approval
lazy from ferrule.runtime.hooks import Hooks
lazy from ferrule.tools import Context, Tool, tool

__version__ = "0.2.0"
__all__ = [
    "Agent",
    "Approval",
    "ArgumentError",
    "AuthenticationError",
    "BudgetError",
    "CallResult",
    "CallbackError",
    "ContentFilterError",
    "Context",
    "ContextOverflowError",
    "Event",
    "FerruleError",
    "File",
    "Hooks",
    "Image",
    "Journal",
    "JournalError",
    "Message",
    "MissingExtraError",
    "Model",
    "ModelError",
    "ModelRequest",
    "NetworkError",
    "Paused",
    "PendingCall",
    "QuotaError",
    "RateLimitError",
    "RepeatedCallError",
    "ReplyError",
    "RequestTimeoutError",
    "Result",
    "RunBusyError",
    "StepLimitError",
    "Tool",
    "ToolCall",
    "ToolDefinitionError",
    "ToolError",
    "ToolsChangedError",
    "ToolsUnsupportedError",
    "UnknownOutcomeError",
    "Usage",
    "UsageError",
    "extract_calls",
    "tool",
]
_MODULES = (
    "evaluation",
    "gateway",
    "mcp",
    "openapi",
    "search",
    "temporal",
    "testing",
    "toolbox",
    "web",
)

if not TYPE_CHECKING:  # A type checker would accept every misspelled name.

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"ferrule.{name}")
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")

    def __dir__():
        return [*__all__, *_MODULES]
