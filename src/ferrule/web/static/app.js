// The page: the list of conversations, the current one's items, and the composer.

import { getJson, sendRequest } from "./api.js";
import { Conversation, createId } from "./conversation.js";
import { createButton, createElement, createIcon, isComposing, setChildren } from "./dom.js";
import { renderItem } from "./items.js";
import { language, toggleLanguage, translate } from "./strings.js";

const elements = Object.fromEntries(
  [...document.querySelectorAll("[id]")].map((each) => [each.id, each]),
);
const conversations = new Map();
let current;
let listing = { conversations: [], hasMore: false, agent: {} };
let listLimit = 50;
/** The item and the node that were last rendered, by item id. */
let renderedItems = new Map();
let isRenderScheduled = false;
let wasBusy = false;

function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  requestAnimationFrame(() => {
    isRenderScheduled = false;
    renderConversation();
  });
}

function renderConversation() {
  const { scroller, input } = elements;
  const isAtBottom = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 80;
  const focused = document.activeElement;
  const previous = renderedItems;
  renderedItems = new Map();
  for (const [id, item] of current.items) {
    const old = previous.get(id);
    renderedItems.set(
      id,
      old?.item === item ? old : { item, node: renderItem(item, old?.node, current) },
    );
  }
  setChildren(
    elements.items,
    [...renderedItems.values()].map(({ node }) => node),
  );
  for (const button of elements.items.querySelectorAll(".decision"))
    button.ariaDisabled = current.isBusy;
  elements.items.ariaBusy = current.isBusy;
  elements.welcome.hidden = current.items.size > 0 || !current.isLoaded;
  elements.earlier.hidden = !current.hasEarlier;
  elements.working.hidden = !current.isBusy;
  elements.stop.hidden = !current.isStreaming;
  elements.send.hidden = current.isStreaming;
  elements.send.disabled = current.isBusy || !input.value.trim();
  elements.alert.hidden = !current.error;
  if (elements.alert.textContent !== current.error) elements.alert.textContent = current.error;
  const firstItem = current.items.values().next().value;
  const listed = listing.conversations.find(({ id }) => id === current.id);
  elements.title.textContent =
    listed?.title ?? firstItem?.text?.slice(0, 100) ?? translate("newConversation");
  const hasLostFocus = !focused.isConnected || focused.hidden || focused.disabled;
  if (hasLostFocus && matchMedia("(pointer: fine)").matches) input.focus();
  if (isAtBottom) scroller.scrollTop = scroller.scrollHeight;
  if (wasBusy && !current.isBusy) loadListing();
  wasBusy = current.isBusy;
}

async function loadListing() {
  try {
    listing = await getJson(`conversations?limit=${listLimit}`);
  } catch (error) {
    current.error ||= error.message;
  }
  renderListing();
  scheduleRender();
}

function renderListing() {
  const focusedLink = elements.conversations.querySelector("a:focus")?.hash;
  const rows = listing.conversations.map(({ id, title }) => {
    const link = createElement(
      "a",
      { href: `#${encodeURIComponent(id)}`, title },
      title.trim() || "…",
    );
    link.ariaCurrent = id === current.id ? "page" : null;
    link.onclick = () => setSidebarOpen(false);
    const button = createButton(createIcon("delete"), "plain icon", () => deleteConversation(id));
    button.ariaLabel = button.title = translate("deleteConversation");
    return createElement("li", {}, link, button);
  });
  const showMore = () => {
    listLimit *= 2;
    loadListing();
  };
  if (listing.hasMore)
    rows.push(createElement("li", {}, createButton(translate("showMore"), "plain", showMore)));
  setChildren(elements.conversations, rows);
  rows.find((row) => focusedLink && row.firstChild.hash === focusedLink)?.firstChild.focus();
  document.title = elements["agent-name"].textContent = listing.agent.name ?? "Ferrule";
  elements.model.textContent = listing.agent.model ?? "";
}

function renderLabels() {
  document.documentElement.lang = language === "zh" ? "zh-CN" : "en";
  for (const element of document.querySelectorAll("[data-text], [data-label]")) {
    const { text, label, placeholder } = element.dataset;
    if (text) element.textContent = translate(text);
    if (label) element.ariaLabel = translate(label);
    if (label && element.matches("button")) element.title = translate(label);
    if (placeholder) element.placeholder = translate(placeholder);
  }
  elements.language.textContent = translate("otherLanguage");
}

async function deleteConversation(id) {
  if (!confirm(translate("confirmDelete"))) return;
  try {
    await sendRequest(`conversations/${encodeURIComponent(id)}`, { method: "DELETE" });
    conversations.delete(id);
    if (id === current.id) location.replace("#");
  } catch (error) {
    current.error = error.message;
  }
  await loadListing();
}

function openConversation() {
  const storedId = new URLSearchParams(`id=${location.hash.slice(1)}`).get("id");
  const id = storedId || createId();
  if (current) current.draft = elements.input.value;
  if (!conversations.has(id)) conversations.set(id, new Conversation(id, scheduleRender));
  current = conversations.get(id);
  elements.input.value = current.draft;
  renderedItems.clear();
  elements.items.replaceChildren();
  if (storedId) current.loadItems();
  else current.isLoaded = true;
  renderListing();
  scheduleRender();
}

async function submitMessage(event) {
  event.preventDefault();
  const [conversation, text] = [current, elements.input.value];
  if (!text.trim() || conversation.isBusy) return;
  elements.input.value = "";
  history.replaceState(null, "", `#${encodeURIComponent(conversation.id)}`);
  elements.scroller.scrollTop = elements.scroller.scrollHeight;
  if (await conversation.sendMessage(text)) return;
  if (conversation !== current) conversation.draft ||= text;
  else elements.input.value = [text, elements.input.value].filter(Boolean).join("\n");
  scheduleRender();
}

function setSidebarOpen(isOpen) {
  document.body.classList.toggle("sidebar-open", isOpen);
  elements.menu.ariaExpanded = isOpen;
  document.querySelector("main").inert = isOpen;
  if (isOpen) elements["new-conversation"].focus();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("ferrule.theme") ?? "";
}

elements.composer.onsubmit = submitMessage;
elements.input.oninput = scheduleRender;
elements.input.onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !isComposing(event)) submitMessage(event);
};
elements.stop.onclick = () => current.stopTurn();
elements.earlier.onclick = () => current.loadEarlierItems();
elements.menu.onclick = () => setSidebarOpen(true);
elements.backdrop.onclick = () => setSidebarOpen(false);
elements["new-conversation"].onclick = () => {
  location.hash = "";
  setSidebarOpen(false);
  elements.input.focus();
};
elements.language.onclick = () => {
  toggleLanguage();
  renderedItems.clear();
  renderLabels();
  renderListing();
  scheduleRender();
};
elements.theme.onclick = () => {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  if (localStorage.getItem("ferrule.theme")) localStorage.removeItem("ferrule.theme");
  else localStorage.setItem("ferrule.theme", prefersDark ? "light" : "dark");
  applyTheme();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || isComposing(event)) return;
  if (!document.body.classList.contains("sidebar-open")) return current.stopTurn();
  setSidebarOpen(false);
  elements.menu.focus();
};
window.onhashchange = openConversation;

applyTheme();
renderLabels();
openConversation();
loadListing();
