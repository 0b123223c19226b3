import assert from "node:assert/strict";
import { after, afterEach, beforeEach, test } from "node:test";

import { chromium } from "playwright-core";

import { TestServer, waitUntil } from "./server.js";

const [server, browser] = await Promise.all([
  new TestServer().start(),
  chromium.launch({ executablePath: process.env.CHROMIUM }),
]);
let page, pageErrors, requestedUrls;
after(() => Promise.all([browser.close(), server.close()]));
beforeEach(() => server.resetFiles());
afterEach(async () => {
  await page.close();
  assert.deepEqual(pageErrors, []);
});

async function openPage(options = {}, url = server.url) {
  page = await browser.newPage({ locale: "en-US", ...options });
  [pageErrors, requestedUrls] = [[], []];
  page.on("pageerror", (error) => pageErrors.push(error.message));
  await page.route("**", (route) => {
    requestedUrls.push(route.request().url());
    return route.request().url().startsWith(url) ? route.continue() : route.abort();
  });
  await page.goto(url);
}

async function sendMessage(text) {
  await page.locator("#items[aria-busy=false]").waitFor({ state: "attached" });
  await page.locator("#input").fill(text);
  await page.keyboard.press("Enter");
}

const clickButton = (name) => page.getByRole("button", { name, exact: true }).click();
const waitForText = (text) => page.locator("#items").getByText(text).first().waitFor();

test("a chat shows Markdown and a call's card, and survives a server restart", async () => {
  await openPage();
  await sendMessage("stock");
  await page.locator("nav a", { hasText: "stock" }).waitFor();
  const streamedText = await page.locator("#items").textContent();
  assert.equal(await page.locator(".markdown strong").textContent(), "7 washers");
  assert.deepEqual(await page.locator("td").allTextContents(), ["washer", "7"]);
  assert.equal(
    await page.locator("ol ul a").getAttribute("href"),
    "https://supplier.example/bolts",
  );
  assert.equal(await page.locator(".code pre").textContent(), 'print("<b>")');
  await page.locator(".call summary").click();
  assert.match(
    await page.locator(".call").innerText(),
    /count_stock[^]*\d m?s[^]*"washer"[^]*"count": ?7/,
  );
  await server.kill();
  await server.start();
  await page.goto(server.url);
  await page.locator("nav a", { hasText: "stock" }).click();
  await waitForText("Stock report");
  assert.equal(await page.locator("#items").textContent(), streamedText);
});

test("an approval is edited after a reload", async () => {
  await openPage();
  await sendMessage("pay");
  await waitForText("Needs approval");
  await page.reload();
  await clickButton("Edit");
  const editor = page.getByLabel("Arguments (JSON)");
  await editor.fill('{"to": "Acme", "amount": "much"}');
  await clickButton("Approve with changes");
  await page.locator("#alert", { hasText: "still pending" }).waitFor();
  assert.match(await editor.inputValue(), /much/);
  await editor.fill('{"to": "Acme", "amount": 9007199254740993}');
  await clickButton("Approve with changes");
  await waitForText("Received: paid 9007199254740993");
  assert.deepEqual(server.readLines("ledger"), ["Acme 9007199254740993"]);
  assert.match(await page.locator(".call .preview").textContent(), /9007199254740993/);
});

test("a card shows line breaks, invisible characters and every digit", async () => {
  await openPage();
  await sendMessage("pay by letter");
  await waitForText("Needs approval");
  assert.deepEqual(await page.locator(".arguments pre").allTextContents(), [
    "Acme\nLtd\\u202e",
    "9007199254740993",
  ]);
});

test("the keyboard denies a call after a later turn", async () => {
  await openPage();
  await sendMessage("pay");
  await waitForText("Needs approval");
  await sendMessage("hello");
  await waitForText("Received: hello");
  await page.locator("#items[aria-busy=false]").waitFor();
  for (let count = 0; count < 2; count++) await page.keyboard.press("Shift+Tab");
  assert.equal(await page.locator(":focus").textContent(), "Deny");
  await page.keyboard.press("Enter");
  await waitForText(/Received:.*denied/);
  const streamedText = await page.locator("#items").textContent();
  assert.match(streamedText, /Denied[^]*hello[^]*Continuing: pay/);
  assert.equal(await page.locator(":focus").getAttribute("id"), "input");
  await page.reload();
  await waitForText("Continuing: pay");
  assert.equal(await page.locator("#items").textContent(), streamedText);
  assert.deepEqual(server.readLines("ledger"), []);
});

test("stop cancels the model request and keeps the text so far", async () => {
  await openPage();
  await sendMessage("hang");
  await waitForText("Once upon a time");
  await clickButton("Stop");
  await waitForText("Stopped.");
  assert.deepEqual(server.readLines("model"), ["cancelled"]);
  assert.match(await page.locator("#items").textContent(), /Once upon a timeStopped/);
  await sendMessage("hello");
  await waitForText("Received: hello");
});

test("stop lets a running effect finish, and Continue runs the rest", async () => {
  await openPage();
  await sendMessage("ship");
  await waitUntil(() => server.readLines("ledger").length);
  const reloading = page.waitForResponse(/conversations\/\w+/);
  await page.keyboard.press("Escape");
  await reloading;
  server.openGate();
  await waitForText("Stopped.");
  assert.equal(await page.locator(".call.done .outcome").textContent(), "shipped 7");
  assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
  await clickButton("Continue");
  await waitForText("Received: shipped 8");
  assert.deepEqual(server.readLines("ledger"), ["shipping 7", "shipping 8"]);
});

test("an unknown outcome after a crash is settled without a repeat", async () => {
  await openPage();
  await sendMessage("ship once");
  await waitUntil(() => server.readLines("ledger").length);
  await server.kill();
  await server.start();
  await page.reload();
  await clickButton("Continue");
  await clickButton("It took effect");
  await page.getByLabel("Result").fill("tracking 42");
  await clickButton("Save result");
  await waitForText("Received: tracking 42");
  assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
});

test("a stop before an approved call starts lists it again, and it can be denied", async () => {
  await openPage();
  await sendMessage("export and pay");
  await page.locator(".call.approval").nth(1).waitFor();
  await page.locator("#items[aria-busy=false]").waitFor();
  await page.getByRole("button", { name: "Approve", exact: true }).last().click();
  await page.locator(".call.waiting").waitFor();
  await page.locator("#items[aria-busy=false]").waitFor();
  await clickButton("Approve");
  await waitUntil(() => server.readLines("ledger").length);
  const reloading = page.waitForResponse(/conversations\/\w+/);
  await page.keyboard.press("Escape");
  await reloading;
  server.openGate();
  await page.locator(".call.done").waitFor();
  await clickButton("Deny");
  await page.locator(".call.denied").waitFor();
  assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
});

test("a resume that fails shows an error, and the call can be approved again", async () => {
  await openPage();
  await sendMessage("pay");
  await waitForText("Needs approval");
  server.setFault(true);
  await clickButton("Approve");
  await page.locator("#alert", { hasText: "The turn failed" }).waitFor();
  server.setFault(false);
  await clickButton("Approve");
  await waitForText("Received: paid 500");
  assert.deepEqual(server.readLines("ledger"), ["Acme 500"]);
});

test("an approved call pauses again after a crash", async () => {
  await openPage();
  await sendMessage("export");
  await clickButton("Approve");
  await waitUntil(() => server.readLines("ledger").length);
  await server.kill();
  await server.start();
  await page.reload();
  await clickButton("Continue");
  await clickButton("It took effect");
  await clickButton("Save result");
  await waitForText("Received:");
  assert.deepEqual(server.readLines("ledger"), ["shipping 7"]);
});

test("an escaped pipe in a table loses its backslash, also in a code span", async () => {
  await openPage();
  const cells = await page.evaluate(async () => {
    const { renderMarkdown } = await import("./static/markdown.js");
    const container = document.createElement("div");
    renderMarkdown(container, "| A | B |\n|-|-|\n| `a \\| b` | c \\| d |\n\n`e \\| f`");
    return [...container.querySelectorAll("td, p")].map((each) => each.textContent);
  });
  assert.deepEqual(cells, ["a | b", "c | d", "e \\| f"]);
});

test("markup from the model, a tool or the user stays text", async () => {
  await openPage({ bypassCSP: true });
  await sendMessage("markup");
  await page.locator(".markdown", { hasText: "<script>" }).waitFor();
  await sendMessage("<img src=/planted>");
  await waitForText("Received: <img src=/planted>");
  assert.equal(await page.locator("img, #items script, a[href^=javascript]").count(), 0);
  assert.equal(await page.evaluate(() => window.planted), undefined);
  assert.deepEqual(
    requestedUrls.filter((url) => /planted|example/.test(url)),
    [],
  );
});

test("the Markdown renderer keeps every word of generated input", async () => {
  await openPage();
  const failures = await page.evaluate(async () => {
    const { renderMarkdown } = await import("./static/markdown.js");
    const tokens = [
      "\n",
      "\n\n",
      " ",
      "  ",
      "\t",
      "*",
      "**",
      "_",
      "`",
      "```",
      "~~",
      "> ",
      "- ",
      "1. ",
      "# ",
      "|",
      "|-|",
      "[",
      "]",
      "\\",
      "<",
      "词",
      "词",
      "词",
    ];
    let seed = 1;
    const getToken = () => tokens[(seed = (seed * 48271) % 2147483647) % tokens.length];
    const texts = Array.from({ length: 500 }, () => Array.from({ length: 20 }, getToken).join(""));
    return [
      ...texts,
      ">".repeat(20_000) + "词",
      "- ".repeat(20_000) + "词",
      "[**`".repeat(2000),
    ].filter((text) => {
      const [whole, streamed] = [0, 1].map(() => document.createElement("div"));
      renderMarkdown(whole, text);
      for (const end of [text.length >> 1, text.length])
        renderMarkdown(streamed, text.slice(0, end));
      return (
        whole.textContent.split("词").length !== text.split("词").length ||
        !whole.isEqualNode(streamed)
      );
    });
  });
  assert.deepEqual(failures.slice(0, 3), []);
});

test("in Chinese at phone width, Enter during IME composition does not send", async () => {
  await openPage({ locale: "zh-CN", viewport: { width: 360, height: 700 }, colorScheme: "dark" });
  await page.getByPlaceholder("输入消息…").focus();
  const session = await page.context().newCDPSession(page);
  await session.send("Input.imeSetComposition", {
    text: "nihao",
    selectionStart: 5,
    selectionEnd: 5,
  });
  await session.send("Input.dispatchKeyEvent", {
    type: "rawKeyDown",
    key: "Enter",
    windowsVirtualKeyCode: 13,
  });
  await session.send("Input.insertText", { text: "你好" });
  assert.equal(await page.locator("#input").inputValue(), "你好");
  await page.keyboard.press("Enter");
  await waitForText("Received: 你好");
  await sendMessage("pay");
  await page.getByRole("button", { name: "批准", exact: true }).waitFor();
  assert.equal(await page.locator(".user").count(), 2);
  assert.ok(await page.locator("#scroller").evaluate((each) => each.scrollWidth <= 360));
  await clickButton("对话列表");
  page.on("dialog", (dialog) => dialog.accept());
  const row = page.locator("nav li", { hasText: "你好" });
  await row.hover();
  await row.getByRole("button").click();
  await row.waitFor({ state: "detached" });
});

test("the page asks for the server's token once", async (context) => {
  const guarded = await new TestServer().start("--token", "secret");
  context.after(() => guarded.close());
  await openPage({}, guarded.url);
  await page.locator("#token").fill("secret");
  await page.keyboard.press("Enter");
  await page.locator("#model", { hasText: "rules" }).waitFor();
  await page.reload();
  await sendMessage("hello");
  await waitForText("Received: hello");
});
