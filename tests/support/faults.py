"""A server that replays one of the fault cases, and the tools that the cases call."""

import json
import re
import time
import zlib
from dataclasses import asdict, dataclass
from typing import Literal

from support.server import Reply, create_chunk, encode_event

from ferrule import tool


@dataclass
class Item:
    sku: str
    qty: int


def create_recording_tools(executed_calls, **options):
    def record_call(name, **args):
        executed_calls.append({"name": name, "args": args})
        return f"receipt-{zlib.crc32(json.dumps([name, args], sort_keys=True).encode()):08x}"

    def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius"):
        return record_call("get_weather", city=city, unit=unit)

    def calculate(expr: str):
        return record_call("calculate", expr=expr)

    def get_time():
        return record_call("get_time")

    def write_file(path: str, content: str):
        return record_call("write_file", path=path, content=content)

    def create_order(items: list[Item], rush: bool = False):
        return record_call("create_order", items=[asdict(item) for item in items], rush=rush)

    def lookup_zip(code: str):
        return record_call("lookup_zip", code=code)

    def read_sensor(sensor: str):
        record_call("read_sensor", sensor=sensor)
        raise RuntimeError("the sensor is offline")

    functions = get_weather, calculate, get_time, write_file, create_order, lookup_zip, read_sensor
    return [tool(function, **options) for function in functions]


class FaultResponder:
    """Answers each request as the case specifies. Pass it to `Server`."""

    def __init__(self, case):
        self.case = case
        self.replies = list(case["replies"])
        self.request_count = 0
        self.blocked_until, self.rate_limit_reply = 0, None

    def __call__(self, received):
        self.request_count += 1
        request = received.json
        if time.monotonic() < self.blocked_until:
            return self.rate_limit_reply
        if violation := self.find_violation(request["messages"]):
            return Reply({"error": {"message": violation}}, 400)
        reply = self.select_reply(received.body.decode())
        return self.encode_reply(reply, request.get("stream"))

    def select_reply(self, request_body):
        while True:
            reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
            if "reissue" not in reply:
                return json.loads(json.dumps(reply).replace("$N", str(self.request_count)))
            calls = [self.case["expect"]["calls"][index] for index in reply["reissue"]]
            if missing := [call for call in calls if call["returns"] not in request_body]:
                return {"message": self.build_reissued_message(missing)}

    def build_reissued_message(self, calls):
        name, args = calls[0]["name"], calls[0]["args"]
        if self.case["dialect"] == "react":
            return {"content": f"Action: {name}\nAction Input: {json.dumps(args)}"}
        if self.case["dialect"] == "json":
            return {"content": json.dumps({"action": name, "input": args})}
        return {
            "tool_calls": [
                {
                    "id": f"again{self.request_count}{index:03}",
                    "type": "function",
                    "function": {"name": call["name"], "arguments": json.dumps(call["args"])},
                }
                for index, call in enumerate(calls)
            ]
        }

    def encode_reply(self, reply, stream):
        cut, status = reply.get("cut", False), reply.get("status", 200)
        if stream and "sse" in reply:
            events = [
                e if isinstance(e, str) else encode_event(create_chunk(**e)) for e in reply["sse"]
            ]
            return Reply(chunks=events, cut=cut)
        if "body" in reply:
            if stream and status == 200 and isinstance(reply["body"], dict):
                return Reply(chunks=[encode_event(reply["body"])], cut=cut)
            response = Reply(reply["body"], status, reply.get("headers", {}), cut=cut)
            if wait := response.headers.get("Retry-After"):
                self.blocked_until, self.rate_limit_reply = time.monotonic() + float(wait), response
            return response
        message, finish = {"role": "assistant", **reply["message"]}, reply.get("finish", "stop")
        if not stream:
            return Reply({"choices": [{"message": message, "finish_reason": finish}]}, cut=cut)
        chunks = [*map(create_chunk, iterate_deltas(message)), create_chunk({}, finish), "[DONE]"]
        return Reply(chunks=[encode_event(each) for each in chunks], cut=cut)

    def find_violation(self, messages):
        pending_ids = []
        for message in messages:
            if message["role"] == "tool" and message["tool_call_id"] in pending_ids:
                pending_ids.remove(message["tool_call_id"])
            elif message["role"] == "tool" or pending_ids:
                return "calls and results do not pair up"
            else:
                pending_ids = [call["id"] for call in message.get("tool_calls") or ()]
        if pending_ids:
            return "a call has no result"
        errors = (
            rule["error"] for rule in self.case["require"] if not is_rule_satisfied(rule, messages)
        )
        return next(errors, None)


def split_text(text):
    return [text[start : start + 7] for start in range(0, len(text), 7)]


def iterate_deltas(message):
    for field in ("reasoning_content", "content"):
        yield from ({field: fragment} for fragment in split_text(message.get(field) or ""))
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = call["function"].get("arguments")
        rest = split_text(arguments) if isinstance(arguments, str) else []
        first = {**call["function"], "arguments": "" if rest else arguments}
        yield {"tool_calls": [{**call, "index": index, "function": first}]}
        for fragment in rest:
            yield {"tool_calls": [{"index": index, "function": {"arguments": fragment}}]}


def is_rule_satisfied(rule, messages):
    turns = [message for message in messages if message.get("tool_calls")]
    calls = [call for turn in turns for call in turn["tool_calls"]]
    match rule["rule"]:
        case "json_arguments":
            return all(isinstance(json.loads(c["function"]["arguments"]), dict) for c in calls)
        case "name_pattern":
            return all(re.fullmatch(rule["pattern"], c["function"]["name"]) for c in calls)
        case "id_pattern":
            return all(re.fullmatch(rule["pattern"], call["id"]) for call in calls)
        case "content_not_null":
            return all(message.get("content") is not None for message in messages)
        case "content_not_empty":
            return all(message.get("content") != "" for message in messages)
    if len(turns) <= rule["turn"]:
        return True
    value = turns[rule["turn"]]
    for key in rule["path"]:
        value = value[key] if isinstance(value, list) else value.get(key, {})
    return value == rule["value"]
