// Requests to the server. URLs are relative, so the page works at any mount path.

import { translate } from "./strings.js";

const TOKEN_KEY = `ferrule.token:${location.pathname}`;
let tokenPrompt = null;

export class RequestError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function sendRequest(path, options = {}) {
  const token = localStorage.getItem(TOKEN_KEY);
  // X-Api-Key leaves Authorization free for the application's or a proxy's own sign-in.
  const headers = { "content-type": "application/json", ...(token && { "x-api-key": token }) };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new RequestError(translate("offline"));
  });
  if (response.ok) return response;
  if (
    response.status === 401 &&
    response.headers.get("www-authenticate") === 'Bearer realm="ferrule"'
  ) {
    await (tokenPrompt ??= promptForToken());
    return sendRequest(path, options);
  }
  const body = await response.json().catch(() => ({}));
  throw new RequestError(String(body.error ?? `HTTP ${response.status}`), response.status);
}

export async function getJson(path) {
  return (await sendRequest(path)).json();
}

/** Yield the operations of a turn's stream, one array for each network chunk. */
export async function* readOperations(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = chunk.value.split("\n");
    lines[0] = buffer + lines[0];
    buffer = lines.pop();
    yield lines
      .filter((line) => line.startsWith("data: "))
      .map((line) => JSON.parse(line.slice(6)));
  }
}

function promptForToken() {
  const [dialog, input] = ["token-dialog", "token"].map((id) => document.getElementById(id));
  input.value = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      if (input.validity.valid) localStorage.setItem(TOKEN_KEY, input.value.trim());
      tokenPrompt = null;
      resolve();
    };
  });
}
