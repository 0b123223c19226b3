// The state of one conversation. Its stream continues while the page shows another.

import { getJson, readOperations, RequestError, sendRequest } from "./api.js";
import { translate } from "./strings.js";

const PAGE_RUN_COUNT = 30;
const POLL_MILLISECONDS = 700;

export function createId() {
  // crypto.randomUUID is absent on plain HTTP, except on loopback.
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Conversation {
  /** The items by id, in display order. An item is replaced when it changes. */
  items = new Map();
  error = "";
  draft = "";
  hasEarlier = false;
  isLoaded = false;
  /** Whether a turn that this page is not streaming holds the conversation. */
  isRunningElsewhere = false;
  #runLimit = PAGE_RUN_COUNT;
  #abortController = null;
  #requestCount = 0;
  #pollTimer;
  #unconfirmedMessage = null;

  constructor(id, onChange) {
    this.id = id;
    this.path = `conversations/${encodeURIComponent(id)}`;
    this.onChange = onChange;
  }

  get isStreaming() {
    return this.#abortController !== null;
  }

  get isBusy() {
    return this.isStreaming || this.isRunningElsewhere;
  }

  async loadItems() {
    if (this.isStreaming) return;
    const requestNumber = ++this.#requestCount;
    clearTimeout(this.#pollTimer);
    let stored = { items: [], hasEarlier: false, isRunning: false };
    try {
      stored = await getJson(`${this.path}?limit=${this.#runLimit}`);
    } catch (error) {
      if (error.status !== 404) {
        [this.error, this.isRunningElsewhere] = [error.message, false];
        return this.onChange();
      }
    }
    if (requestNumber !== this.#requestCount) return;
    this.#replaceItems(stored.items);
    [this.hasEarlier, this.isRunningElsewhere, this.isLoaded] = [
      stored.hasEarlier,
      stored.isRunning,
      true,
    ];
    if (stored.isRunning) this.#pollTimer = setTimeout(() => this.loadItems(), POLL_MILLISECONDS);
    this.onChange();
  }

  loadEarlierItems() {
    this.#runLimit *= 2;
    return this.loadItems();
  }

  /** Return whether the server accepted the message. */
  async sendMessage(text) {
    // A message whose response was lost keeps its id, so sending it again cannot run it twice.
    if (this.#unconfirmedMessage?.text !== text)
      this.#unconfirmedMessage = { text, messageId: createId() };
    this.items.set("outgoing", { id: "outgoing", kind: "user", text });
    this.#runLimit++;
    const isAccepted = await this.startTurn(this.#unconfirmedMessage);
    if (isAccepted) this.#unconfirmedMessage = null;
    return isAccepted;
  }

  async startTurn(fields) {
    if (this.isBusy) return false;
    const { signal } = (this.#abortController = new AbortController());
    let [isAccepted, isFinished, status] = [false, false, 0];
    this.#requestCount++;
    this.error = "";
    this.onChange();
    try {
      const body = JSON.stringify({ id: this.id, ...fields });
      const response = await sendRequest("turns", { method: "POST", body, signal });
      isAccepted = true;
      for await (const operations of readOperations(response)) {
        this.items.delete("outgoing");
        for (const operation of operations) this.#applyOperation(operation);
        isFinished ||= operations.at(-1)?.type === "finish";
        this.onChange();
      }
      if (!isFinished) this.error = translate("offline");
    } catch (error) {
      status = error.status;
      if (!signal.aborted)
        this.error = error instanceof RequestError ? error.message : translate("offline");
    }
    this.#abortController = null;
    this.items.delete("outgoing");
    if (!isFinished) {
      this.isRunningElsewhere = true;
      await this.loadItems();
      if (status === 409 && this.isRunningElsewhere) this.error = translate("busy");
    }
    this.onChange();
    return isAccepted;
  }

  stopTurn() {
    this.#abortController?.abort();
  }

  #applyOperation({ type, item, id, text, error }) {
    if (type === "put") this.items.set(item.id, item);
    else if (type === "remove") this.items.delete(id);
    else if (type === "finish") this.error = error;
    else this.items.set(id, { ...this.items.get(id), text: this.items.get(id).text + text });
  }

  #replaceItems(storedItems) {
    const previous = this.items;
    this.items = new Map();
    for (const item of storedItems) {
      const isUnchanged = JSON.stringify(previous.get(item.id)) === JSON.stringify(item);
      this.items.set(item.id, isUnchanged ? previous.get(item.id) : item);
    }
    // The journal stores only complete responses. Keep what the user has read of a stopped one.
    const last = storedItems.at(-1);
    const runPrefix = `${last?.id.split(":")[0]}:`;
    for (const item of previous.values()) {
      const isText = item.kind === "text" || item.kind === "reasoning";
      if (isText && item.id.startsWith(runPrefix) && !this.items.has(item.id))
        this.items.set(item.id, item);
    }
    const status = this.items.get(last?.id);
    if (status?.runId && this.items.delete(status.id)) this.items.set(status.id, status);
  }
}
