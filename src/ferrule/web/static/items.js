// The node of each kind of item: a message, reasoning, a call's card, or the status of a turn.

import { createButton, createElement, isComposing } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { translate } from "./strings.js";

// Characters that could hide or reorder part of what a person approves.
const INVISIBLE = /[\p{Cf}\u2028\u2029\0-\x08\x0b-\x1f\x7f-\x9f]/gu;

/** Return the node for `item`, which may be `node`, the node of its previous version. */
export function renderItem(item, node, conversation) {
  switch (item.kind) {
    case "user":
      return createElement(
        "div",
        { className: "user", dir: "auto" },
        item.text,
        item.attachments && createElement("small", {}, translate("attachments", item.attachments)),
      );
    case "text":
      node ??= createElement("div", { className: "markdown" });
      renderMarkdown(node, item.text);
      return node;
    case "reasoning":
      node ??= createElement(
        "details",
        { className: "reasoning" },
        createElement("summary", {}, translate("reasoning")),
        createElement("p"),
      );
      node.lastChild.textContent = item.text.trim();
      return node;
    case "call":
      return renderCall(item, node, conversation);
    case "resumed":
      return createElement("p", { className: "resumed" }, translate("resumed", item.text));
    default:
      return renderStatus(item, conversation);
  }
}

function renderStatus(item, conversation) {
  const label = translate(item.kind === "failed" ? "retry" : "continue");
  return createElement(
    "div",
    { className: `status ${item.kind}` },
    createElement(
      "p",
      {},
      translate(`run.${item.kind}`),
      item.text && createElement("small", {}, item.text),
    ),
    createButton(label, "decision", () => conversation.startTurn({ runId: item.runId })),
  );
}

function renderCall(item, previousNode, conversation) {
  const isOpen = item.pendingId || (previousNode?.dataset.opened && previousNode.firstChild.open);
  const args = escapeInvisible(item.args);
  const preview = args
    .slice(1, -1)
    .slice(0, 300)
    .replace(/^ *"(\w+)":/gm, "$1:")
    .trim();
  const outcome = item.progress || item.result?.slice(0, 300);
  const summary = createElement(
    "summary",
    { onclick: () => (card.dataset.opened = "true") },
    createElement("span", { className: "name" }, item.name),
    createElement("span", { className: "preview" }, preview),
    item.seconds != null &&
      createElement("span", { className: "time" }, formatDuration(item.seconds)),
    createElement("span", { className: "badge" }, translate(`call.${item.status}`)),
    outcome && createElement("span", { className: "outcome" }, outcome),
  );
  const details = createElement(
    "details",
    { open: Boolean(isOpen) },
    summary,
    createElement("div", { className: "arguments" }, createArgumentFields(args)),
    item.result != null && createField(translate("result"), item.result),
    item.omittedChars &&
      createElement("p", {}, translate("omitted", item.omittedChars.toLocaleString())),
    (item.images ?? []).map((src) => createElement("img", { src, alt: translate("image") })),
  );
  const className = `call ${item.status}${item.parentId ? " nested" : ""}`;
  const card = createElement("section", { className, ariaLabel: item.name }, details);
  if (previousNode?.dataset.opened) card.dataset.opened = "true";
  if (item.pendingId) card.append(createDecisionPanel({ ...item, args }, conversation));
  return card;
}

function escapeInvisible(text) {
  const escapeUnit = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replace(INVISIBLE, (match) => match.split("").map(escapeUnit).join(""));
}

/** A script or a file's content is unreadable as a JSON string, so it gets a field of its own. */
function createArgumentFields(args) {
  // JSON.rawJSON keeps the digits of a number that a double cannot hold.
  const keepDigits = (_, value, context) =>
    typeof value === "number" ? JSON.rawJSON(context.source) : value;
  const entries = args.includes("\\n") ? Object.entries(JSON.parse(args, keepDigits)) : [];
  const isMultiline = ([, value]) => typeof value === "string" && value.includes("\n");
  if (!entries.some(isMultiline)) return [createField(translate("arguments"), args)];
  return entries.map((entry) => {
    const text = isMultiline(entry) ? entry[1] : JSON.stringify(entry[1], null, 2);
    return createField(escapeInvisible(entry[0]), escapeInvisible(text));
  });
}

function createField(label, text) {
  return createElement(
    "div",
    { className: "field" },
    createElement("h3", {}, label),
    createElement("pre", {}, text),
  );
}

function formatDuration(seconds) {
  if (seconds >= 1) return translate("seconds", seconds.toFixed(1));
  return translate("milliseconds", seconds < 0.001 ? "<1" : Math.round(seconds * 1000));
}

function createDecisionPanel(item, conversation) {
  const panel = createElement("div", { className: "panel" });
  const sendDecision = (payload) =>
    conversation.startTurn({ decisions: { [item.pendingId]: payload } });
  const createChoice = (key, onclick, className = "") =>
    createButton(translate(key), `decision ${className}`, onclick);
  const openEditor = (options) => () => {
    panel.replaceChildren(createEditor({ ...options, sendDecision, onCancel: closeEditor }));
    panel.querySelector("textarea").focus();
  };
  const closeEditor = () => {
    panel.replaceChildren(...choices);
    panel.querySelector("button").focus();
  };
  const editArguments = openEditor({
    label: "editedArguments",
    submit: "approveEdited",
    value: item.args,
    createPayload: (text) => isJsonObject(text) && { approved: true, editedArgs: text },
  });
  const addReason = openEditor({
    label: "reason",
    submit: "deny",
    createPayload: (reason) => ({ approved: false, reason }),
  });
  const enterResult = (value) =>
    openEditor({
      label: "result",
      submit: "saveResult",
      value,
      createPayload: (result) => ({ result }),
    });
  const [approve, deny] = [true, false].map((approved) => () => sendDecision({ approved }));
  const buttons = {
    approval: [
      ["approve", approve, "primary"],
      ["edit", editArguments],
      ["deny", deny],
      ["addReason", addReason, "plain"],
    ],
    unknown_outcome: [
      ["tookEffect", enterResult(translate("confirmedResult"))],
      ["runAgain", approve],
      ["doNotRepeat", deny],
    ],
    external: [
      ["enterResult", enterResult(""), "primary"],
      ["deny", deny],
    ],
  }[item.status].map((choice) => createChoice(...choice));
  const choices = [createElement("div", { className: "buttons" }, buttons)];
  if (item.status !== "approval")
    choices.unshift(createElement("p", {}, translate(`explain.${item.status}`)));
  panel.append(...choices);
  return panel;
}

function createEditor({ label, submit, value = "", createPayload, sendDecision, onCancel }) {
  const textarea = createElement("textarea", { value, spellcheck: false, rows: 3 });
  const problem = createElement("p", { className: "problem", role: "alert" });
  const submitText = () => {
    const payload = createPayload(textarea.value);
    problem.textContent = payload ? "" : translate("invalidJson");
    if (payload) sendDecision(payload);
  };
  const onkeydown = (event) => {
    if (isComposing(event)) return;
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submitText();
    if (event.key === "Escape") {
      event.stopPropagation();
      onCancel();
    }
  };
  const buttons = [
    createButton(translate(submit), "decision primary", submitText),
    createButton(translate("cancel"), "", onCancel),
  ];
  return createElement(
    "div",
    { onkeydown, className: `editor ${label}` },
    createElement("label", {}, createElement("span", {}, translate(label)), textarea),
    problem,
    createElement("div", { className: "buttons" }, buttons),
  );
}

function isJsonObject(text) {
  try {
    return text.trim().startsWith("{") && Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}
