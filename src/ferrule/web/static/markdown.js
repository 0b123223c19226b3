// Render the Markdown that models write as DOM nodes. HTML stays text, and an image becomes a link.
// Every inline pattern has a bounded length, so time is linear in the length of the text.

import { createButton, createElement, setChildren } from "./dom.js";
import { translate } from "./strings.js";

const MAX_DEPTH = 12;
const MAX_COLUMNS = 100;
const FENCE = /^( *)(`{3,20}|~{3,20})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const LIST_ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]{1,1000}?)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<href>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<enclosed>https?:\/\/[^\s<>]{1,2000})>/,
    /(?<url>https?:\/\/[\w\-.~:/?#@!$&+,;=%]{0,2000}[\w/#=])/,
    /\*\*\*(?<both>[^\s*][^*]{0,1000})\*\*\*/,
    /\*\*(?!\*\*)(?<strong>\S[^]{0,1000}?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*])\*(?<emphasis>[^\s*][^*\n]{0,1000}?)(?<!\s)\*(?![\w*])/,
    /(?<!\w)_(?<underscored>[^\s_][^_\n]{0,1000}?)(?<!\s)_(?!\w)/,
    /~~(?<deleted>[^\s~][^~]{0,1000})~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

const renderedBlocks = new WeakMap();

/** Render `text` into `container`, keeping the nodes of the blocks that have not changed. */
export function renderMarkdown(container, text) {
  const previous = renderedBlocks.get(container) ?? [];
  const blocks = splitBlocks(text.replaceAll("\r\n", "\n").split("\n")).map((block, index) => {
    const source = block.lines.join("\n");
    if (previous[index]?.source === source) return previous[index];
    return { source, node: block.render(block.lines, 0) };
  });
  renderedBlocks.set(container, blocks);
  setChildren(
    container,
    blocks.map((block) => block.node),
  );
}

function splitBlocks(lines) {
  const blocks = [];
  for (let start = 0, end; start < lines.length; start = end) {
    end = start + 1;
    if (!lines[start].trim()) continue;
    const render = findRenderer(lines, start);
    const extendWhile = (predicate) => {
      while (end < lines.length && predicate(lines[end])) end++;
    };
    if (render === renderCode) {
      const marker = lines[start].match(FENCE)[2];
      extendWhile((line) => !closesFence(line, marker));
      end++;
    } else if (render === renderQuote) {
      extendWhile((line) => QUOTE.test(line));
    } else if (render === renderList) {
      const isOrdered = (line) => /^\d/.test(line.trimStart());
      const isSibling = (line) =>
        LIST_ITEM.test(line) && isOrdered(line) === isOrdered(lines[start]);
      extendWhile((line) => !line.trim() || /^( {2}|\t)/.test(line) || isSibling(line));
    } else if (render === renderTable) {
      extendWhile((line) => line.includes("|"));
    } else if (render === renderParagraph) {
      extendWhile((line) => line.trim() && findRenderer(lines, end) === renderParagraph);
    }
    blocks.push({ render, lines: lines.slice(start, end) });
  }
  return blocks;
}

function findRenderer(lines, index) {
  const [line, next = ""] = [lines[index], lines[index + 1]];
  if (FENCE.test(line)) return renderCode;
  if (HEADING.test(line)) return renderHeading;
  if (RULE.test(line)) return () => createElement("hr");
  if (QUOTE.test(line)) return renderQuote;
  if (LIST_ITEM.test(line)) return renderList;
  if (line.includes("|") && next.includes("|")) {
    const cells = splitCells(next);
    if (cells.length <= MAX_COLUMNS && cells.every((cell) => /^:?-+:?$/.test(cell)))
      return renderTable;
  }
  return renderParagraph;
}

function closesFence(line, marker) {
  return line.trim().startsWith(marker) && !line.trim().replaceAll(marker[0], "");
}

function renderNested(lines, depth) {
  if (depth >= MAX_DEPTH) return [lines.join("\n")];
  return splitBlocks(lines).map((block) => block.render(block.lines, depth + 1));
}

function removeIndent(line, width) {
  return line.replace(/^[ \t]+/, (indent) => indent.replaceAll("\t", "    ").slice(width));
}

function renderCode([opening, ...lines]) {
  const [, indent, marker, language] = opening.match(FENCE);
  if (lines.length && closesFence(lines.at(-1), marker)) lines.pop();
  const code = lines.map((line) => (indent ? removeIndent(line, indent.length) : line)).join("\n");
  const copyButton = createButton(translate("copy"), "plain", async () => {
    await navigator.clipboard.writeText(code);
    copyButton.textContent = translate("copied");
  });
  const label = createElement("span", {}, language.trim());
  return createElement(
    "figure",
    { className: "code" },
    createElement("figcaption", {}, label, navigator.clipboard && copyButton),
    createElement("pre", {}, createElement("code", {}, code)),
  );
}

function renderHeading([line]) {
  const [, hashes, text] = line.match(HEADING);
  return createElement(`h${Math.min(hashes.length + 1, 6)}`, {}, renderInline(text));
}

function renderQuote(lines, depth) {
  const content = lines.map((line) => line.replace(QUOTE, ""));
  return createElement("blockquote", {}, renderNested(content, depth));
}

function renderList(lines, depth) {
  const [, indent, marker] = lines[0].match(LIST_ITEM);
  const items = [];
  let width = 0;
  for (const line of lines) {
    const match = line.match(LIST_ITEM);
    if (match && match[1].length < indent.length + 2) {
      width = match[0].length;
      const text = line.slice(width);
      items.push([text.replace(/^\[([ xX])\] /, (_, mark) => (mark === " " ? "☐ " : "☑ "))]);
    } else items.at(-1).push(removeIndent(line, width));
  }
  const children = items.map((item) => createElement("li", {}, renderNested(item, depth)));
  const start = parseInt(marker);
  return isNaN(start)
    ? createElement("ul", {}, children)
    : createElement("ol", { start }, children);
}

function splitCells(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  // The escape belongs to the table, so it is also removed inside a code span.
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function renderTable(lines) {
  const [header, delimiters, ...rows] = lines.map(splitCells);
  const alignments = delimiters.map((cell) =>
    cell.endsWith(":") ? (cell.startsWith(":") ? "center" : "right") : "",
  );
  const renderRow = (cells, tag) =>
    createElement(
      "tr",
      {},
      cells.map((cell, index) =>
        createElement(tag, { className: alignments[index] ?? "" }, renderInline(cell)),
      ),
    );
  const head = createElement("thead", {}, renderRow(header, "th"));
  const body = createElement(
    "tbody",
    {},
    rows.map((row) => renderRow(row, "td")),
  );
  return createElement("div", { className: "table" }, createElement("table", {}, head, body));
}

function renderParagraph(lines) {
  return createElement(
    "p",
    { dir: "auto" },
    renderInline(lines.map((line) => line.trim()).join("\n")),
  );
}

function renderInline(text, depth = 0) {
  if (depth >= MAX_DEPTH) return [text];
  const nodes = [];
  let index = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(index, match.index), renderSpan(match, depth + 1));
    index = match.index + match[0].length;
  }
  return [...nodes, text.slice(index)];
}

function renderSpan({ 0: source, groups }, depth) {
  const wrap = (tag, text) => createElement(tag, {}, renderInline(text, depth));
  if (groups.escaped) return groups.escaped;
  if (groups.code) return createElement("code", {}, groups.code);
  if (groups.both) return createElement("strong", {}, wrap("em", groups.both));
  if (groups.strong) return wrap("strong", groups.strong);
  if (groups.deleted) return wrap("del", groups.deleted);
  const href = groups.href ?? groups.enclosed ?? groups.url;
  if (!href) return wrap("em", groups.emphasis ?? groups.underscored);
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return source;
  let label =
    groups.label && !groups.label.includes("://") ? renderInline(groups.label, depth) : href;
  if (groups.image) label = `${translate("image")}: ${groups.label || href}`;
  return createElement(
    "a",
    { href, title: href, target: "_blank", rel: "noopener noreferrer" },
    label,
  );
}
