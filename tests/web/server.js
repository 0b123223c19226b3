// Serve tests/support/web_agent.py with `ferrule web`, in a subprocess.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";

const AGENT_FILE = join(import.meta.dirname, "../support/web_agent.py");

export class TestServer {
  directory = mkdtempSync(join(tmpdir(), "ferrule-web-"));
  url = "";
  #process;

  async start(...options) {
    const port = this.url ? new URL(this.url).port : "0";
    const args = [
      "-m",
      "ferrule",
      "web",
      AGENT_FILE,
      "--port",
      port,
      "--journal",
      "runs.db",
      ...options,
    ];
    const env = { ...process.env, WEB_TEST_DIRECTORY: this.directory };
    this.#process = spawn(process.env.PYTHON, args, {
      cwd: this.directory,
      env,
      stdio: ["ignore", "ignore", "pipe"],
    });
    this.log = "";
    this.#process.stderr.on("data", (data) => (this.log += data));
    await waitUntil(() => this.log.includes("Ctrl-C") || this.#process.exitCode !== null);
    if (this.#process.exitCode !== null) throw new Error(this.log);
    this.url = this.log.match(/http:\S+/)[0];
    return this;
  }

  async kill() {
    this.#process.kill("SIGKILL");
    await once(this.#process, "exit");
  }

  async close() {
    await this.kill();
    rmSync(this.directory, { recursive: true });
  }

  readLines(name) {
    const path = join(this.directory, name);
    return existsSync(path) ? readFileSync(path, "utf8").split("\n").slice(0, -1) : [];
  }

  openGate() {
    writeFileSync(join(this.directory, "gate"), "");
  }

  /** Make each resume fail before it starts a call. */
  setFault(isActive) {
    const path = join(this.directory, "fault");
    if (isActive) writeFileSync(path, "");
    else rmSync(path);
  }

  resetFiles() {
    for (const name of ["ledger", "model", "gate", "fault"])
      rmSync(join(this.directory, name), { force: true });
  }
}

export async function waitUntil(predicate) {
  const deadline = Date.now() + 60_000;
  while (!(await predicate())) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${predicate}`);
    await setTimeout(10);
  }
}
