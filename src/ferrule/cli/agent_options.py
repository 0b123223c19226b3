"""Build an agent from command-line options, which are stored with each run, without secrets."""

import json
import os
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from ferrule import toolbox
from ferrule.agent import Agent
from ferrule.cli import environment
from ferrule.cli.loading import is_openapi_source, is_url, load_tools
from ferrule.cli.stdin import decode_argument
from ferrule.errors import UsageError
from ferrule.events import RunStarted
from ferrule.model import Model
lazy from ferrule.mcp import load_servers
lazy from ferrule.redaction import Redactor

_DEFAULT_TOOL_NAMES = (
    *("get_current_time", "calculate", "get_weather", "get_location", "get_exchange_rate"),
)
_MODEL_SETTINGS = ("dialect", "temperature", "max_tokens", "timeout", "idle_timeout")
_METADATA_KEY = "ferrule.cli"


class AgentSettings(msgspec.Struct, kw_only=True):
    """The values of `shared_options.agent_options`. The encoded field names are stored data."""

    model: str = ""
    dialect: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    timeout: float | None = None
    tools: list[str] = []
    files: str = ""
    mcp: str = ""
    default_tools: bool = True
    instructions: str = ""
    max_steps: int = 20
    working_directory: str = msgspec.field(default="", name="folder")
    """Where the run started. It determines the `.env` file and the relative paths in tools."""
    url_variable: str = ""
    """The environment variable that overrode the base URL of `model`, if any."""
    idle_timeout: float | None = None
    fallbacks: list[str] = []
    fallback_url_variables: list[str] = []
    code_mode: bool = False
    openapi_url: str = ""
    openapi_headers: dict[str, str | None] = {}
    """The values are stored as None, so a resume must supply them again."""

    @classmethod
    def create_for_inspection(cls, overrides: dict[str, Any]) -> Self:
        """Return options that include the default tools only if `overrides` names no others."""
        has_tools = overrides["tools"] or overrides["files"] or overrides["mcp"]
        return cls(default_tools=not has_tools).apply_overrides(overrides)

    def apply_overrides(self, overrides: dict[str, Any]) -> Self:
        """Return a copy with the values in `overrides` that are not None."""
        return replace(self, **_omit_none(overrides))

    def load_tools(self) -> list[Any]:
        self._check_openapi_options()
        environment.protect_mcp_secrets(self.mcp)
        headers = _omit_none(self.openapi_headers)
        user_tools = {
            id(tool): tool
            for source in self.tools
            for tool in load_tools(source, base_url=self.openapi_url, headers=headers)
        }
        names = {tool.name for tool in user_tools.values()}
        built_in = [getattr(toolbox, name) for name in _DEFAULT_TOOL_NAMES if self.default_tools]
        built_in += toolbox.files(self.files) if self.files else []
        tools = [*(tool for tool in built_in if tool.name not in names), *user_tools.values()]
        if self.mcp:
            servers = load_servers(self.mcp, taken={tool.name for tool in tools})
            tools += [tool for server in servers for tool in server]
        return tools

    def build_agent(self, **agent_keywords: Any) -> Agent[Any, Any]:
        model_name = self.model or os.environ.get("FERRULE_MODEL", "").strip() or "local"
        environment.protect_mcp_secrets(self.mcp)  # Before a model reads its base URL.
        model = self._build_model(model_name)
        if self.fallbacks:
            model = model.with_fallbacks([*map(self._build_model, self.fallbacks)])
        if self.code_mode:
            agent_keywords["code_mode"] = True
        stored = replace(
            self,
            model=model_name,
            working_directory=os.getcwd(),
            url_variable=environment.get_url_variable(model_name),
            fallback_url_variables=[
                *filter(None, map(environment.get_url_variable, self.fallbacks))
            ],
            openapi_headers=dict.fromkeys(self.openapi_headers),
        )
        return Agent(
            model,
            self.load_tools(),
            instructions=decode_argument(self.instructions),
            max_steps=self.max_steps,
            # An ASCII string, because a path need not be valid UTF-8.
            metadata={_METADATA_KEY: json.dumps(msgspec.to_builtins(stored))},
            **agent_keywords,
        )

    def _build_model(self, name: str) -> Model:
        environment.check_base_url(name)
        return Model(name, **_omit_none({key: getattr(self, key) for key in _MODEL_SETTINGS}))

    def _check_openapi_options(self) -> None:
        for url in filter(is_url, (*self.tools, self.openapi_url)):
            if (redacted_url := Redactor().redact_error(url)) != url:
                raise UsageError(
                    f"{redacted_url} contains a credential, which would be stored with the run. "
                    "Remove it, and use --openapi-header."
                )
        count = sum(map(is_openapi_source, self.tools))
        if (self.openapi_url or self.openapi_headers) and count != 1:
            raise UsageError(
                f"--openapi-url and --openapi-header need exactly one OpenAPI document, not {count}"
                ". For several, call ferrule.openapi.load_tools for each in a Python file."
            )


def restore_options(started: RunStarted, overrides: dict[str, Any]) -> AgentSettings:
    """Return the options of a stored run with `overrides`, and enter its working directory."""
    if not has_stored_options(started):
        if not (overrides["model"] or os.environ.get("FERRULE_MODEL")):
            raise UsageError(
                f"Run {started.run_id} was started by a program, on {started.model}. Specify its "
                "model with -m, and the file that defines its tools with -t."
            )
        options = AgentSettings(default_tools=False, instructions=started.instructions)
        return options.apply_overrides(overrides)
    stored = msgspec.convert(json.loads(started.metadata[_METADATA_KEY]), AgentSettings)
    directory = stored.working_directory
    if os.path.isdir(directory) and not os.path.samefile(directory, "."):
        os.chdir(directory)
        environment.load_dotenv()
    # Without its base URL, a model would send the conversation to the provider's default host.
    required_variables = {} if overrides["model"] else {stored.url_variable: "-m"}
    if not overrides["fallbacks"]:
        required_variables |= dict.fromkeys(stored.fallback_url_variables, "--fallback")
    for variable, option in required_variables.items():
        if variable and not os.environ.get(variable):
            raise UsageError(
                f"Run {started.run_id} reached a model through {variable}, which is not set now. "
                f"Set it again, or choose a model with {option}."
            )
    if overrides["tools"] and not any(map(is_openapi_source, overrides["tools"])):
        stored = replace(stored, openapi_url="", openapi_headers={})
    options = stored.apply_overrides(overrides)
    if missing := [name for name, value in options.openapi_headers.items() if value is None]:
        raise UsageError(
            f"Run {started.run_id} used the header {missing[0]}, whose value is not stored. "
            f"Add: --openapi-header '{missing[0]}: VALUE'"
        )
    return options


def has_stored_options(started: RunStarted) -> bool:
    return _METADATA_KEY in started.metadata


def _omit_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
