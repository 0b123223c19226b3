import assert from "node:assert/strict";
import { after, afterEach, beforeEach, mock, test } from "node:test";

import { HttpAgent } from "@ag-ui/client";

import { TestServer, waitUntil } from "./server.js";

const server = await new TestServer().start();
const warn = mock.method(console, "warn");
after(() => server.close());
beforeEach(() => server.resetFiles());
// The client warns about each field or event that is not in the protocol.
afterEach(() =>
  assert.deepEqual(
    warn.mock.calls.map((call) => call.arguments),
    [],
  ),
);

const createAgent = () => new HttpAgent({ url: `${server.url}ag-ui` });
const getRoles = (agent) => agent.messages.map((message) => message.role);
const getCalls = (agent) => agent.messages.flatMap((message) => message.toolCalls ?? []);

async function runAgent(agent, text, parameters = {}) {
  if (text) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: text });
  const events = [];
  await agent.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  return events;
}

function resolveInterrupts(agent, ...payloads) {
  const resume = agent.pendingInterrupts.map(({ id }, index) => ({
    interruptId: id,
    status: "resolved",
    payload: payloads[index],
  }));
  return runAgent(agent, "", { resume });
}

test("streams reasoning, text, a call, its progress and its result", async () => {
  const agent = createAgent();
  await runAgent(agent, "stock");
  assert.deepEqual(getRoles(agent), [
    "user",
    "reasoning",
    "assistant",
    "activity",
    "tool",
    "assistant",
  ]);
  const [, reasoning, caller, progress, result, answer] = agent.messages;
  assert.equal(reasoning.content, "Check the shelf.");
  assert.equal(caller.content, "Checking.");
  assert.deepEqual(caller.toolCalls[0].function, {
    name: "count_stock",
    arguments: '{"item":"washer"}',
  });
  assert.equal(progress.content.text, "shelf 1 of 2");
  assert.deepEqual(JSON.parse(result.content), { item: "washer", count: 7 });
  assert.match(answer.content, /^## Stock report[^]*```$/);
  await runAgent(agent, "你好");
  assert.equal(agent.messages.at(-1).content, "Received: 你好");
});

test("an approval with edited arguments replaces those of the call", async () => {
  const agent = createAgent();
  await runAgent(agent, "pay");
  assert.equal(agent.pendingInterrupts[0].toolCallId, getCalls(agent)[0].id);
  assert.deepEqual(server.readLines("ledger"), []);
  await resolveInterrupts(agent, { approved: true, editedArgs: { to: "Acme", amount: 300 } });
  assert.deepEqual(server.readLines("ledger"), ["Acme 300"]);
  assert.deepEqual(
    getCalls(agent).map((call) => JSON.parse(call.function.arguments).amount),
    [300],
  );
  assert.match(agent.messages.at(-1).content, /^Received: paid 300/);
});

test("one request approves one call and denies another", async () => {
  const agent = createAgent();
  await runAgent(agent, "pay twice");
  await resolveInterrupts(agent, { approved: true }, { approved: false, reason: "Too late." });
  assert.deepEqual(server.readLines("ledger"), ["Acme 1"]);
  assert.match(agent.messages.at(-1).content, /denied it. Reason: Too late./);
});

test("a cancelled interrupt with a new message denies the call and answers the message", async () => {
  const agent = createAgent();
  await runAgent(agent, "pay");
  const resume = [{ interruptId: agent.pendingInterrupts[0].id, status: "cancelled" }];
  await runAgent(agent, "hello", { resume });
  assert.deepEqual(server.readLines("ledger"), []);
  assert.equal(agent.messages.at(-1).content, "Received: hello");
});

test("a sub-agent's call can be approved", async () => {
  const agent = createAgent();
  await runAgent(agent, "delegate");
  await resolveInterrupts(agent, true);
  const [parent, nested] = getCalls(agent);
  assert.equal(nested.metadata.parentToolCallId, parent.id);
  assert.equal(agent.messages.at(-1).content, "Received: Received: paid 500");
});

test("the client executes a tool that it declared, in two turns", async () => {
  const agent = createAgent();
  const parameters = { type: "object", properties: { color: { type: "string" } } };
  const tools = [{ name: "set_theme", description: "Set the theme.", parameters }];
  for (const content of ["first", "second"]) {
    const [toolCallId] = (await runAgent(agent, "theme", { tools })).at(-1).outcome
      .pendingToolCallIds;
    agent.addMessage({ id: content, role: "tool", toolCallId, content });
    await runAgent(agent, "", { tools });
    assert.equal(agent.messages.at(-1).content, `Received: ${content}`);
  }
  assert.equal(getRoles(agent).filter((role) => role === "tool").length, 2);
});

test("a client-side tool with approval is executed after it", async () => {
  const agent = createAgent();
  await runAgent(agent, "sign");
  const [toolCallId] = (await resolveInterrupts(agent, true)).at(-1).outcome.pendingToolCallIds;
  agent.addMessage({ id: "result", role: "tool", toolCallId, content: "signed" });
  await runAgent(agent);
  assert.equal(agent.messages.at(-1).content, "Received: signed");
});

test("a retry withdraws only the text of the failed attempt", async () => {
  const agent = createAgent();
  await runAgent(agent, "hello");
  await runAgent(agent, "retry");
  const texts = agent.messages
    .filter((each) => each.role === "assistant")
    .map((each) => each.content);
  assert.deepEqual(texts.filter(Boolean), ["Received: hello", "Draft final"]);
  assert.equal(getCalls(agent).length, 1);
  assert.ok(getRoles(agent).includes("tool"));
});

test("a model error is a RUN_ERROR", async () => {
  const { type, code, message } = (await runAgent(createAgent(), "fail")).at(-1);
  assert.deepEqual([type, code], ["RUN_ERROR", "ModelError"]);
  assert.equal(message, "The model request failed. See the server's log.");
});

test("abortRun cancels the model request, and the conversation continues", async () => {
  const agent = createAgent();
  const running = runAgent(agent, "hang");
  await waitUntil(() => agent.messages.at(-1).content === "Once upon a time");
  agent.abortRun();
  await running;
  await runAgent(agent, "hello");
  assert.deepEqual(server.readLines("model"), ["cancelled"]);
  assert.equal(agent.messages.at(-1).content, "Received: hello");
});

for (const [approved, expectedLedger] of [
  [true, ["Acme 500"]],
  [false, []],
]) {
  test(`an interrupt can be answered with ${approved} after its resume has failed`, async () => {
    const agent = createAgent();
    await runAgent(agent, "pay");
    server.setFault(true);
    assert.equal((await resolveInterrupts(agent, { approved: true })).at(-1).type, "RUN_ERROR");
    server.setFault(false);
    await resolveInterrupts(agent, { approved });
    assert.deepEqual(agent.pendingInterrupts, []);
    assert.deepEqual(server.readLines("ledger"), expectedLedger);
    assert.match(agent.messages.at(-1).content, approved ? /paid 500/ : /denied/);
  });
}
