import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.server import Reply, Server, create_chunk, create_completion, create_stream_reply
from support.wire import (
    SAMPLES,
    build_error,
    build_history,
    build_request,
    create_backend,
    create_protocol_backend,
    get_response,
    get_response_in_new_loop,
    get_weather,
)

from ferrule import Agent, Model, errors
from ferrule.messages import Message, ToolCall
from ferrule.providers.backend import QuirkEnabledError

TEXT_RESPONSE = create_completion("Hi")


def get_error(response, name="openai:m", **options):
    with Server(response) as server, pytest.raises(errors.ModelError) as caught:
        get_response(create_backend(server, name, **options))
    return caught.value


ERROR_CASES = {
    errors.AuthenticationError: [(401, "revoked"), (403, "denied"), (400, "API key not valid.")],
    errors.RateLimitError: [(429, "slow down"), (200, "Rate limit exceeded")],
    errors.QuotaError: [
        (402, "pay up"),
        (429, "insufficient_quota"),
        (400, "Arrearage"),
        (200, "account has no credit left"),
        (429, "PrepaidBillOverdue"),
        (429, "The postpaid bill is overdue."),
        (429, "余额不足或无可用资源包"),
    ],
    errors.ContextOverflowError: [
        (400, "Your input exceeds the context window of this model"),
        (400, "prompt is too long: 9 tokens > 8 maximum"),
        (400, "Range of input length should be [1, 8]"),
        (400, "length must be less than or equal to max_seq_len"),
        (400, "This model's maximum context length is 8 tokens"),
        (400, "Your request exceeded model token limit"),
        (400, "Prompt exceeds max length"),
        (400, "prompt plus max_tokens (9) exceeds the model's context length of 8 tokens"),
        (400, "prompt too long; exceeded max context length by 1 tokens"),
        (400, "The input (9 tokens) is longer than the model's context length (8 tokens)."),
        (400, "Input length 9 exceeds the maximum allowed input length of 8 tokens."),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 8"),
        (400, "Input validation error: `inputs` must have less than 8 tokens. Given: 9"),
        (400, "Input tokens exceed the configured limit of 8 tokens."),
        (400, "Total tokens of image and text exceed max message tokens"),
        (200, "invalid params, context window exceeds limit"),
        (400, "The input token count (9) exceeds the maximum number"),
        (400, "Please reduce the length of the messages"),
        (500, "the request exceeds the available context size"),
        (400, "tokens to keep is greater than the context length"),
    ],
    errors.ContentFilterError: [(400, "DataInspectionFailed"), (400, "content_filter")],
    errors.ToolsUnsupportedError: [
        (400, "The tool call is not supported."),
        (400, "Function call is not supported for this model"),
        (400, "deepseek-reasoner does not support Function Calling"),
        (400, "Function calling is not enabled for models/gemma"),
        (404, "No endpoints found that support tool use"),
        (400, "`tool calling` is not supported with this model"),
        (400, "Unsupported parameter: 'tools'"),
        (400, "gemma:2b does not support tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        (500, "tools param requires --jinja flag"),
    ],
    errors.ModelError: [
        (400, "Thinking mode does not support this tool_choice"),
        (400, "this model does not support tool_choice"),
        (400, "parallel tool calls are not supported"),
        (400, "temperature must be at most 2"),
        (404, "no such model"),
    ],
}


@pytest.mark.parametrize(
    ("error_type", "status", "message"),
    [(error_type, *case) for error_type in ERROR_CASES for case in ERROR_CASES[error_type]],
)
def test_error_has_its_type_and_the_provider_message(error_type, status, message):
    error = get_error(build_error(message, status), params={"temperature": 3})
    assert (type(error), error.status) == (error_type, status)
    assert error.retryable == (error_type is errors.RateLimitError)
    assert message in str(error)
    assert "127.0.0.1" in str(error)


@pytest.mark.parametrize(
    "response",
    [
        Reply({"code": 20015, "message": "It broke", "data": None}),
        Reply([{"error": {"code": 503, "message": "It broke"}}]),
        Reply({"error": "It broke"}),
        Reply({"choices": None, "base_resp": {"status_code": 1000, "status_msg": "It broke"}}),
        Reply({"error": {"message": "Upstream", "metadata": {"raw": "It broke"}}}),
        Reply({"choices": [{"error": {"message": "It broke"}}]}),
        Reply("<html><h1>It broke</h1></html>", 502),
        Reply("<html><h1>It broke</h1></html>"),
        Reply({"detail": "It broke"}, 529),
        Reply("event: error\ndata: It broke\n\n"),
        Reply('data: {"choices": []}\n\n{"error": {"message": "It broke"}}'),
        create_stream_reply(
            create_chunk({"content": "Ha"}), {"error": {"message": "It broke"}}, "[DONE]"
        ),
    ],
)
def test_transient_error_is_detected_in_any_body_format(response):
    error = get_error(response)
    assert error.retryable
    assert "It broke" in str(error)


@pytest.mark.parametrize(
    ("protocol", "last"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}),
        ("responses", {"type": "error", "code": "server_error", "message": "Busy"}),
        ("responses", {"type": "response.failed", "response": {"error": {"message": "Busy"}}}),
        ("dashscope", {"code": "InternalError", "message": "Busy", "request_id": "r"}),
    ],
)
def test_error_event_in_a_stream_raises(protocol, last):
    error = get_error(create_stream_reply(*SAMPLES[protocol][1][:5], last), protocol=protocol)
    assert error.retryable
    assert "Busy" in str(error)


def test_dashscope_insufficient_quota_is_a_rate_limit():
    assert get_error(build_error("insufficient_quota", 429), "dashscope:m").retryable


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "1.5"}, 1.5),
        ({"retry-after-ms": "250", "Retry-After": "1"}, 0.25),
        (
            {
                "Retry-After": "Sat, 02 Jan 2027 10:00:07 GMT",
                "Date": "Sat, 02 Jan 2027 10:00:00 GMT",
            },
            7,
        ),
        ({"Retry-After": "Sun Nov  6 08:49:37 1994"}, 0),
        ({"Retry-After": "nan"}, None),
    ],
)
def test_retry_after_is_parsed_in_each_format(headers, seconds):
    assert get_error(Reply("", 429, headers)).retry_after == seconds


def test_x_should_retry_overrides_the_status():
    assert get_error(Reply("", 400, {"X-Should-Retry": "true"})).retryable
    assert not get_error(Reply("", 500, {"X-Should-Retry": "false"})).retryable


def test_rejected_call_is_returned_for_repair():
    with Server(build_error("Bad call", code="tool_use_failed", failed_generation="<f>")) as server:
        response = get_response(create_backend(server))
    assert (response.content, response.rejected) == ("<f>", "Bad call")


@pytest.mark.parametrize(
    "message",
    [
        "error parsing tool call: raw='{\"city\":', err=unexpected end of JSON input",
        "XML syntax error on line 3: element <parameter> closed by </function>",
        "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101]",
        "Failed to parse input at pos 12: <tool_call>",
        "The model produced output that does not match the expected peg-native format",
    ],
)
def test_a_call_that_the_server_cannot_parse_is_requested_again(message):
    with Server(build_error(message, 500), TEXT_RESPONSE, build_error(message, 500)) as server:
        model = Model("ollama:m", base_url=server.url, max_retries=0)
        assert Agent(model, [get_weather]).run("Weather?").output == "Hi"
        assert message in server.requests[1].json["messages"][-1]["content"]
        with pytest.raises(errors.ModelError, match="answered 500"):  # No tools were offered.
            model.invoke("Hello")


@pytest.mark.parametrize("key", ["sk-Live/0123456789", "sk-Ab1"])
@pytest.mark.parametrize(
    "echo",
    [
        lambda secret: build_error(f"bad key {secret}", 401),
        lambda secret: build_error("x" * 985 + f" {secret}", 500),
        lambda secret: Reply({"why": secret}, 400),
        lambda secret: Reply({"headers": secret}),
        lambda secret: create_stream_reply({"error": secret}),
        lambda secret: Reply(raw=[secret.encode()]),
    ],
)
@pytest.mark.parametrize("send_request", [get_response, get_response_in_new_loop])
def test_echoed_key_is_redacted(send_request, echo, key):
    with Server(echo(f"Bearer {key}")) as server, pytest.raises(errors.ModelError) as caught:
        send_request(create_backend(server, api_key=key))
    assert key[:6].lower() not in "".join(traceback.format_exception(caught.value)).lower()
    assert caught.value.__context__ is caught.value.__cause__ is None


def test_url_password_is_sent_as_a_header_and_redacted():
    with Server(build_error("hunter2 and tok-12345 are wrong", 401)) as server:
        url = server.url.replace("//", "//me:hunter2@") + "?key=tok-12345"
        with pytest.raises(errors.AuthenticationError, match=r"\[redacted\] and \[redacted\]"):
            get_response(create_backend(server, base_url=url))
    assert server.requests[0].headers["Authorization"] == "Basic bWU6aHVudGVyMg=="


def get_roles(body):
    return " ".join(message["role"] for message in body["messages"])


def find_call_message(body):
    return next(message for message in body["messages"] if "tool_calls" in message)


ACCEPTED_BODY_CHECKS = {
    "messages[].content must be a string, got null": lambda b: (
        find_call_message(b)["content"] is not None
    ),
    "content must not be empty": lambda b: find_call_message(b)["content"],
    "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.": (
        lambda b: len(find_call_message(b)["tool_calls"][0]["id"]) == 9
    ),
    "The reasoning_content in the thinking mode must be passed back to the API": (
        lambda b: "reasoning_content" in find_call_message(b)
    ),
    "reasoning_content is missing in assistant tool call message": (
        lambda b: find_call_message(b).get("reasoning_content")
    ),
    "Function call is missing a thought_signature": (
        lambda b: "extra_content" in find_call_message(b)["tool_calls"][0]
    ),
    "Invalid tool_choice type: 'object'": lambda b: b["tool_choice"] == "required",
    "Thinking mode does not support this tool_choice": lambda b: "tool_choice" not in b,
    "Unknown field parallel_tool_calls": lambda b: "parallel_tool_calls" not in b,
    "stream_options: Extra inputs are not permitted": lambda b: "stream_options" not in b,
    "Unsupported parameter: 'stop'": lambda b: "stop" not in b,
    "This response_format type is unavailable now": lambda b: "response_format" not in b,
    "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.": (
        lambda b: b.get("max_completion_tokens") == 9
    ),
    "Streaming is not supported with tools": lambda b: "stream" not in b,
    "System role not supported": lambda b: (
        "Be brief." in b["messages"][0]["content"] and "system" not in get_roles(b)
    ),
    "System message must be at the beginning.": lambda b: get_roles(b).rfind("system") == 0,
    "Unexpected role 'user' after role 'tool'": lambda b: "tool user" not in get_roles(b),
}


@pytest.mark.parametrize("rejection", ACCEPTED_BODY_CHECKS)
def test_detected_quirk_applies_to_later_requests(rejection):
    call = ToolCall("get_weather", {}, "call_1")
    history = [Message("system", "Be brief."), Message("assistant", "", [call]), call.answer(1)]
    options = {"stop": ("x",), "json_mode": True, "stream": True, "parallel_calls": False}
    request = build_request(*history, Message("user", "And?"), tool_choice=get_weather, **options)
    with Server(
        lambda r: (
            TEXT_RESPONSE if ACCEPTED_BODY_CHECKS[rejection](r.json) else build_error(rejection)
        )
    ) as server:
        model = create_backend(server, params={"temperature": 0, "max_tokens": 9})
        assert get_response(model, request).content == "Hi"
        assert len(server.requests) in (2, 3)
        assert next(model.stream(request))[-1].content == "Hi"


@pytest.mark.parametrize(
    "message",
    [
        "parameter.enable_thinking must be set to false for non-streaming calls",
        "This model only support stream mode, please enable the stream parameter",
        "current user api does not support http call",
    ],
)
def test_stream_only_model_switches_to_streaming(message):
    with Server(build_error(message), TEXT_RESPONSE) as server:
        get_response(create_backend(server))
    assert server.requests[1].json["stream"] is True


def test_rejected_reasoning_is_omitted():
    rejection = build_error("property 'reasoning_content' is unsupported")
    with Server(SAMPLES["chat"][0], rejection, TEXT_RESPONSE) as server:
        get_response(
            create_backend(server),
            build_request(*build_history(get_response(create_backend(server)))),
        )
    assert [b"reasoning_content" in r.body for r in server.requests[1:]] == [True, False]


def test_model_that_requires_responses_switches_protocol(run):
    message = "Function tools with reasoning_effort are not supported for m in /v1/chat/completions"
    answer = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}]}
    with Server(build_error(message), answer) as server:
        agent = Agent(Model("openai:m", base_url=server.url), tools=[get_weather])
        assert run(agent, "Weather?").output == "Hi"
    assert server.requests[1].path == "/v1/responses"


def test_unbound_thinking_is_dropped_by_the_server_and_then_by_the_encoder():
    body, bound = (
        SAMPLES["anthropic"][0],
        build_error("The block is bound to a different conversation"),
    )
    with Server(body, bound, bound, body) as server:
        model = create_protocol_backend("anthropic", server)
        get_response(model, build_request(*build_history(get_response(model)), tools=[]))
    binding_request, stripped_request = server.requests[2:]
    assert binding_request.json["thinking"]["block_binding"] == {
        "prefix_mismatch_behavior": "drop_block"
    }
    assert "thinking-binding" in binding_request.headers["anthropic-beta"]
    assert b"c2ln" in binding_request.body
    assert b"thinking" not in stripped_request.body


def test_error_is_raised_when_no_quirk_remains():
    with Server(build_error("bad tool_choice")) as server:
        with pytest.raises(errors.ModelError, match="bad tool_choice") as caught:
            get_response(create_backend(server), build_request(tool_choice="required"))
        assert type(caught.value) is errors.ModelError
        assert len(server.requests) == 2


def test_concurrent_rejections_enable_one_quirk():
    barrier = threading.Barrier(8, timeout=10)

    def build_response(request):
        if request.json.get("tool_choice") == "required":
            return TEXT_RESPONSE
        barrier.wait()
        return build_error("Invalid tool_choice type: 'object'")

    def request_twice(model):
        with pytest.raises(QuirkEnabledError):
            list(model.stream(build_request(tool_choice=get_weather)))
        return next(model.stream(build_request(tool_choice=get_weather)))[-1].content

    with Server(build_response) as server, ThreadPoolExecutor(8) as threads:
        assert set(threads.map(request_twice, [create_backend(server)] * 8)) == {"Hi"}


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (429, "PrepaidBillOverdue", "The prepaid bill is overdue."),
        (429, "PostpaidBillOverdue", "The postpaid bill is overdue."),
        (429, "CommodityNotPurchased", "Commodity has not purchased yet."),
        (429, "insufficient_quota", "Free allocated quota exceeded."),
        (429, "Throttling.AllocationQuota", "Free allocated quota exceeded."),
        (429, "insufficient_quota", "The free quota has been exhausted."),
        (400, "AccessDenied", "Access denied due to overdue payment."),
        (403, "AllocationQuota.FreeTierOnly", "The free tier of the model has been exhausted."),
    ],
)
def test_dashscope_billing_error_is_a_quota_error(status, code, message):
    error = get_error(build_error(message, status, code=code), "dashscope:m")
    assert (type(error), error.retryable) == (errors.QuotaError, False)


FIELD_ERROR = {"type": "extra_forbidden", "loc": ["body", "min_p"], "msg": "Not permitted"}


@pytest.mark.parametrize(
    "body",
    [
        {"detail": [FIELD_ERROR]},
        {"object": "error", "message": {"detail": [FIELD_ERROR]}},
        {"error": {"message": "Not permitted", "param": "min_p"}},
        {"message": "Invalid request", "errors": {"min_p": ["Not permitted"]}},
        {"message": "Invalid request", "errors": [{"field": "min_p", "message": "Not permitted"}]},
    ],
)
def test_validation_error_names_its_field(body):
    message = str(get_error(Reply(body, 422)))
    assert "min_p" in message
    assert "Not permitted" in message


@pytest.mark.parametrize(
    ("options", "rejection"),
    [
        ({"params": {"temperature": 3}}, "temperature: only values up to 2 are supported"),
        ({"params": {"max_tokens": 99}}, "max_tokens is too large: this model supports only 8"),
        ({"params": {"max_tokens": 99}}, "Unsupported value of max_tokens: the range is 1 to 8"),
        ({"params": {"top_k": 3}}, "Unknown field top_k"),
        ({"params": {"stop": "END"}}, "Unsupported parameter: 'stop'"),
        (
            {"params": {"stop": "END"}},
            "Tools are not supported in /v1/chat/completions with reasoning_effort",
        ),
        ({"extra_body": {"store": True}}, "Unknown field store"),
        ({"extra_body": {"parallel_tool_calls": True}}, "Unknown field parallel_tool_calls"),
    ],
)
def test_rejected_user_option_is_never_removed(options, rejection):
    with Server(build_error(rejection), TEXT_RESPONSE) as server:
        backend = create_backend(server, **options)
        with pytest.raises(errors.ModelError, match=rejection):
            get_response(backend)
        get_response(backend)
    assert server.requests[0].json == server.requests[1].json
    assert backend.quirks == frozenset()


def test_rejected_user_option_is_named_in_the_advice():
    error = get_error(build_error("temperature must be 1"), params={"temperature": 0})
    assert str(error).endswith("Change or remove the option temperature.")


def test_detected_quirks_are_inspectable():
    with Server(build_error("Unknown field stream_options"), TEXT_RESPONSE) as server:
        backend = create_backend(server, "vllm:m")
        assert backend.quirks == {"single_system"}
        get_response(backend, build_request(stream=True))
    backend.supports_tools = False
    assert backend.quirks == {"single_system", "no_stream_options", "no_native_tools"}


def test_invalid_response_schema_does_not_disable_later_schemas():
    with Server(build_error("Invalid schema for response_format 'response'")) as server:
        backend = create_backend(server)
        with pytest.raises(errors.ModelError, match="Invalid schema"):
            get_response(backend, build_request(response_schema={"type": "object"}))
    assert backend.quirks == frozenset()


def test_unsupported_response_schema_falls_back_to_json_mode():
    rejection = build_error("This response_format type is unavailable now")
    with Server(rejection, TEXT_RESPONSE) as server:
        request = build_request(response_schema={"type": "object"}, json_mode=True)
        get_response(create_backend(server), request)
    assert server.requests[1].json["response_format"] == {"type": "json_object"}
