// Takes jobs from the host, one at a time, and sends back each answer.

import init, { isSpoiled, run } from "./wasm/suite.js";

// A panic prints its message, and then traps with none.
let printed = "";
console.error = (text) => {
  printed += `${String(text).split("\n\nStack:")[0]}\n`;
};

await init();
for (let isUsable = true; isUsable; ) {
  const job = await fetch("next");
  let body = "";
  try {
    body = await run(job.headers.get("job") ?? "", new Uint8Array(await job.arrayBuffer()));
    const spoiled = await isSpoiled();
    await fetch("passed", { method: "POST", body });
    isUsable = !spoiled;
  } catch (error) {
    await fetch("failed", { method: "POST", body: printed + (error instanceof Error ? error.message : error) });
    isUsable = false;
  }
}
location.reload();
