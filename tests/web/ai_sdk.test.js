import assert from "node:assert/strict";
import { after, beforeEach, test } from "node:test";

import {
  AbstractChat,
  DefaultChatTransport,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses as hasAllApprovals,
  lastAssistantMessageIsCompleteWithToolCalls as hasAllOutputs,
  validateUIMessages,
} from "ai";

import { TestServer, waitUntil } from "./server.js";

const server = await new TestServer().start();
after(() => server.close());
beforeEach(() => server.resetFiles());

/** The class behind `useChat`, with its state in plain arrays. */
class TestChat extends AbstractChat {
  responseCount = 0;
  clientCalls = [];

  constructor(clientResult = { output: "Hangzhou" }) {
    super({
      state: {
        status: "ready",
        messages: [],
        pushMessage(message) {
          this.messages = [...this.messages, message];
        },
        popMessage() {
          this.messages = this.messages.slice(0, -1);
        },
        replaceMessage(index, message) {
          this.messages = this.messages.with(index, message);
        },
        snapshot: structuredClone,
      },
      transport: new DefaultChatTransport({ api: `${server.url}ai-sdk` }),
      sendAutomaticallyWhen: (options) => hasAllApprovals(options) || hasAllOutputs(options),
      onFinish: () => this.responseCount++,
      onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
        this.clientCalls.push(toolName);
        this.addToolOutput({ tool: toolName, toolCallId, ...clientResult });
      },
    });
  }

  get toolParts() {
    return this.messages.flatMap((message) => message.parts.filter(isToolUIPart));
  }

  get lastText() {
    return this.lastMessage.parts.findLast((part) => part.type === "text")?.text;
  }

  approveCall(index, payload) {
    const { id } = this.toolParts[index].approval;
    return this.addToolApprovalResponse({ id, approved: true, reason: JSON.stringify(payload) });
  }

  async waitForResponses(expectedCount) {
    await waitUntil(() => this.responseCount >= expectedCount || this.error);
    assert.equal(this.error, undefined);
    assert.equal(
      hasAllApprovals(this) || hasAllOutputs(this),
      false,
      "the client would send again",
    );
    assert.equal(this.responseCount, expectedCount);
    await validateUIMessages({ messages: this.messages });
  }
}

async function startChat(text, clientResult) {
  const chat = new TestChat(clientResult);
  await chat.sendMessage({ text });
  return chat;
}

test("streams reasoning, text, a call, its progress and its result", async () => {
  const chat = await startChat("stock");
  await chat.waitForResponses(1);
  const { parts } = chat.lastMessage;
  assert.deepEqual(
    parts.map((part) => part.type),
    ["step-start", "reasoning", "text", "tool-count_stock", "data-progress", "step-start", "text"],
  );
  assert.equal(parts[1].text, "Check the shelf.");
  assert.deepEqual(
    [parts[3].input, parts[3].output],
    [{ item: "washer" }, { item: "washer", count: 7 }],
  );
  assert.equal(parts[4].data.text, "shelf 1 of 2");
  assert.deepEqual(chat.clientCalls, []);
  await chat.sendMessage({ text: "你好" });
  assert.equal(chat.lastText, "Received: 你好");
});

test("approves one call and denies another", async () => {
  const chat = await startChat("pay twice");
  const [first, second] = chat.toolParts;
  await chat.addToolApprovalResponse({ id: first.approval.id, approved: true });
  await chat.addToolApprovalResponse({
    id: second.approval.id,
    approved: false,
    reason: "Too late.",
  });
  await chat.waitForResponses(2);
  assert.deepEqual(
    chat.toolParts.map((part) => part.state),
    ["output-available", "output-denied"],
  );
  assert.deepEqual(server.readLines("ledger"), ["Acme 1"]);
  assert.match(chat.lastText, /Too late/);
  assert.equal(chat.messages.length, 2);
});

test("each of two pending calls runs with its own edit", async () => {
  const chat = await startChat("pay twice");
  await chat.approveCall(0, { editedArgs: { to: "Acme", amount: 7 } });
  await chat.approveCall(1, { editedArgs: { to: "Bolt", amount: 8 } });
  await chat.waitForResponses(2);
  assert.deepEqual(server.readLines("ledger"), ["Acme 7", "Bolt 8"]);
  assert.deepEqual(
    chat.toolParts.map((part) => [part.input.amount, part.output]),
    [
      [7, "paid 7"],
      [8, "paid 8"],
    ],
  );
});

test("an invalid edit runs nothing, and requests the approval again", async () => {
  const chat = await startChat("pay");
  for (const [index, payload] of [{ editedArgs: { amount: "much" } }, { amount: 7 }].entries()) {
    await chat.approveCall(0, payload);
    await waitUntil(() => chat.responseCount === index + 2);
    assert.match(chat.error.message, /amount/);
    assert.equal(chat.toolParts[0].state, "approval-requested");
  }
  await chat.approveCall(0, { editedArgs: { to: "Acme", amount: 7 } });
  await waitUntil(() => chat.responseCount === 4);
  await chat.waitForResponses(4);
  assert.deepEqual(server.readLines("ledger"), ["Acme 7"]);
});

for (const [name, answer] of [
  ["an edit", { approved: true, reason: '{"editedArgs": {"to": "Acme", "amount": 7}}' }],
  ["a denial", { approved: false }],
]) {
  test(`${name} of a call that another client has approved shows what ran`, async () => {
    const chat = await startChat("pay");
    const { id } = chat.toolParts[0].approval;
    const resume = [{ interruptId: id, status: "resolved", payload: true }];
    const body = JSON.stringify({ threadId: chat.id, resume });
    await (await fetch(`${server.url}ag-ui`, { method: "POST", body })).text();
    await chat.addToolApprovalResponse({ id, ...answer });
    await waitUntil(() => chat.responseCount === 2);
    assert.match(chat.error.message, /already/);
    assert.equal(chat.toolParts[0].output, "paid 500");
    await validateUIMessages({ messages: chat.messages });
    assert.deepEqual(server.readLines("ledger"), ["Acme 500"]);
  });
}

test("a resume that fails before the call starts requests the approval again", async () => {
  const chat = await startChat("pay");
  server.setFault(true);
  await chat.approveCall(0, { editedArgs: { to: "Acme", amount: 7 } });
  await waitUntil(() => chat.error);
  assert.doesNotMatch(chat.error.message, /flags.internal/);
  assert.equal(chat.toolParts[0].state, "approval-requested");
  server.setFault(false);
  await chat.approveCall(0);
  await waitUntil(() => chat.responseCount === 3);
  await chat.waitForResponses(3);
  assert.deepEqual(server.readLines("ledger"), ["Acme 7"]);
});

for (const [answer, expectedState, expectedText] of [
  [{ approved: true, reason: '{"result": "tracking 42"}' }, "output-available", /tracking 42/],
  [{ approved: false }, "output-denied", /denied a repeat/],
]) {
  test(`an approved call pauses again after a crash, and ends as ${expectedState}`, async () => {
    const chat = await startChat("export");
    await chat.approveCall(0);
    await waitUntil(() => server.readLines("ledger").length);
    await server.kill();
    await server.start();
    await waitUntil(() => chat.responseCount === 2);
    await chat.sendMessage();
    const { id, descriptor } = chat.toolParts[0].approval;
    assert.equal(descriptor.reason, "unknown_outcome");
    await chat.addToolApprovalResponse({ id, ...answer });
    await chat.waitForResponses(4);
    assert.equal(chat.toolParts[0].state, expectedState);
    assert.match(chat.lastText, expectedText);
    assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
  });
}

test("an approval after a later turn takes effect once, with the next message", async () => {
  const chat = await startChat("pay");
  await chat.sendMessage({ text: "hello" });
  await chat.approveCall(0, { editedArgs: { to: "Acme", amount: 7 } });
  await chat.sendMessage({ text: "again" });
  assert.deepEqual([chat.toolParts[1].output, chat.lastText], ["paid 7", "Received: again"]);
  await chat.sendMessage({ text: "bye" });
  await chat.waitForResponses(4);
  assert.equal(chat.toolParts.length, 2);
  assert.deepEqual(server.readLines("ledger"), ["Acme 7"]);
});

test("an invalid edit in an earlier message does not block later messages", async () => {
  const chat = await startChat("pay");
  await chat.sendMessage({ text: "hello" });
  await chat.approveCall(0, { editedArgs: {} });
  await chat.sendMessage({ text: "again" });
  assert.deepEqual([chat.error, chat.lastText], [undefined, "Received: again"]);
  await chat.sendMessage();
  assert.equal(chat.toolParts[0].state, "approval-requested");
  assert.deepEqual(server.readLines("ledger"), []);
});

test("a message with half of an emoji is answered", async () => {
  const chat = await startChat("hi 😀".slice(0, 4));
  assert.equal(chat.lastText, "Received: hi \ufffd");
});

test("arguments changed in the history are ignored", async () => {
  const chat = await startChat("pay");
  chat.toolParts[0].input.amount = 9999;
  await chat.addToolApprovalResponse({ id: chat.toolParts[0].approval.id, approved: true });
  await chat.waitForResponses(2);
  assert.deepEqual(server.readLines("ledger"), ["Acme 500"]);
});

test("an approval after a later turn updates its own message", async () => {
  const chat = await startChat("pay");
  await chat.sendMessage({ text: "hello" });
  await chat.addToolApprovalResponse({ id: chat.toolParts[0].approval.id, approved: true });
  if (chat.status === "ready") await chat.sendMessage();
  await chat.waitForResponses(3);
  assert.deepEqual(
    chat.toolParts.map((part) => part.output),
    ["paid 500"],
  );
});

test("a sub-agent's call can be approved", async () => {
  const chat = await startChat("delegate");
  await chat.addToolApprovalResponse({ id: chat.toolParts[1].approval.id, approved: true });
  await chat.waitForResponses(2);
  assert.deepEqual(
    chat.toolParts.map((part) => part.output),
    ["Received: paid 500", "paid 500"],
  );
});

test("the client executes a tool that has no function, in two turns", async () => {
  const chat = await startChat("locate");
  await chat.waitForResponses(2);
  await chat.sendMessage({ text: "locate" });
  await chat.waitForResponses(4);
  assert.deepEqual(chat.clientCalls, ["get_location", "get_location"]);
  assert.equal(chat.lastText, "Received: Hangzhou");
});

test("a client-side result is sent once while an approval is pending", async () => {
  const chat = await startChat("locate and pay");
  await chat.waitForResponses(2);
  await chat.addToolApprovalResponse({ id: chat.toolParts[1].approval.id, approved: true });
  await chat.waitForResponses(3);
  assert.deepEqual(
    chat.toolParts.map((part) => part.output),
    ["Hangzhou", "paid 500"],
  );
  assert.deepEqual(chat.clientCalls, ["get_location"]);
});

test("the model reads the error of a client-side tool", async () => {
  const chat = await startChat("locate", { state: "output-error", errorText: "No permission." });
  await chat.waitForResponses(2);
  assert.match(chat.lastText, /Error.*No permission/);
  assert.equal(chat.toolParts[0].state, "output-error");
});

test("a client-side tool with approval is executed after it", async () => {
  const chat = await startChat("sign", { output: "signed" });
  assert.deepEqual(chat.clientCalls, []);
  await chat.addToolApprovalResponse({ id: chat.toolParts[0].approval.id, approved: true });
  await chat.waitForResponses(3);
  assert.equal(chat.lastText, "Received: signed");
});

test("a retry withdraws only the text of the failed attempt", async () => {
  const chat = await startChat("retry");
  const texts = chat.lastMessage.parts
    .filter((part) => part.type === "text")
    .map((part) => part.text);
  assert.deepEqual(texts, ["Draft final"]);
  assert.equal(chat.toolParts[0].state, "output-available");
});

test("regenerate replays a turn that had an effect", async () => {
  server.openGate();
  const chat = await startChat("ship once");
  await chat.regenerate();
  await chat.waitForResponses(2);
  assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
  assert.deepEqual([chat.toolParts[0].output, chat.lastText], ["shipped 7", "Received: shipped 7"]);
});

test("a model error sets the chat's error", async () => {
  const chat = await startChat("fail");
  assert.equal(chat.status, "error");
  assert.equal(chat.error.message, "The model request failed. See the server's log.");
  await waitUntil(() => server.log.includes("models.internal:8080 is overloaded."));
});

test("stop cancels the model request, and the conversation continues", async () => {
  const chat = new TestChat();
  const sending = chat.sendMessage({ text: "hang" });
  await waitUntil(() => chat.lastMessage && chat.lastText === "Once upon a time");
  await chat.stop();
  await sending;
  await chat.sendMessage({ text: "hello" });
  assert.deepEqual(server.readLines("model"), ["cancelled"]);
  assert.equal(chat.lastText, "Received: hello");
});
