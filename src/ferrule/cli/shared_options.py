"""Options that several commands share. An absent option is None, so a stored value can apply."""

import os
from collections.abc import Callable
from typing import Any

import click

from ferrule.completion.interfaces import DIALECT_NAMES
lazy from ferrule.cli.loading import is_url

DIALECT_CHOICE = click.Choice(list(DIALECT_NAMES), case_sensitive=False)
_POSITIVE_INTEGER = click.IntRange(min=1)


def _combine_options[F: Callable[..., Any]](*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def _resolve_paths(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    if isinstance(value, tuple):
        return [_resolve_paths(context, parameter, path) for path in value] or None
    return os.path.abspath(os.path.expanduser(value)) if value and not is_url(value) else value


def _convert_to_list(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    return list(value) or None


def _parse_headers(context: click.Context, parameter: click.Parameter, lines: Any) -> Any:
    headers = {}
    for line in lines:
        name, separator, value = map(str.strip, line.partition(":"))
        if not separator or len(name.split()) != 1:
            raise click.BadParameter("write it as 'Name: value'.")
        headers[name] = value
    return headers or None


# fmt: off
model_options = _combine_options(
    click.option("-m", "--model", metavar="PROVIDER:MODEL",
                 help="The model. Default: FERRULE_MODEL, else local."),
    click.option("--dialect", type=DIALECT_CHOICE, help="The tool calling format."),
    click.option("--temperature", type=click.FloatRange(min=0), metavar="X",
                 help="The sampling temperature."),
    click.option("--max-tokens", type=_POSITIVE_INTEGER, metavar="N",
                 help="The token limit of each response."),
    click.option("--timeout", type=float, metavar="SECONDS", help="The timeout of each request."),
    click.option("--idle-timeout", type=float, metavar="SECONDS",
                 help="Fail a request that receives no data for this long."),
    click.option("-i", "--instructions", metavar="TEXT", help="The system prompt."),
)

tool_options = _combine_options(
    click.option("-t", "--tools", multiple=True, metavar="FILE", callback=_resolve_paths,
                 help="Add the tools of a Python file, or of an OpenAPI file or URL. Repeatable."),
    click.option("--openapi-url", metavar="URL",
                 help="The base URL of the OpenAPI service. Default: the document's server."),
    click.option("--openapi-header", "openapi_headers", multiple=True, metavar="'NAME: VALUE'",
                 callback=_parse_headers, help="A header for the OpenAPI service. Repeatable."),
    click.option("--files", metavar="DIR", callback=_resolve_paths,
                 help="Let the model read and write files in a directory."),
    click.option("--mcp", metavar="FILE", callback=_resolve_paths,
                 help="Add the servers of an mcpServers JSON file."),
    click.option("--default-tools/--no-default-tools", default=None,
                 help="Offer the time, calculator, weather, location and exchange tools, or not."),
)

agent_options = _combine_options(
    model_options,
    click.option("--fallback", "fallbacks", multiple=True, metavar="PROVIDER:MODEL",
                 callback=_convert_to_list,
                 help="A model to use if the previous ones are unavailable. Repeatable."),
    tool_options,
    click.option("--code/--no-code", "code_mode", default=None,
                 help="Let the model call tools from a Python script, or not."),
    click.option("--max-steps", type=_POSITIVE_INTEGER, metavar="N",
                 help="The maximum number of model responses. Default: 20."),
)
"""Adds the options that `AgentSettings.apply_overrides` takes."""

journal_option = click.option(
    "--journal", "journal_location", metavar="PATH|URL",
    help="A SQLite file or a postgresql:// URL. Default: FERRULE_JOURNAL, else runs.db in your "
    "data directory.",
)
no_journal_option = click.option("--no-journal", is_flag=True, help="Store nothing.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print no trace.")
# fmt: on
