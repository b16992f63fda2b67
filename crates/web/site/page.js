// The page's controls and charts. All that trains is in `src/bin/page.rs`.

import init, { maxSide, Trainer } from "./wasm/page.js";

/** Above the largest checkpoint that the page writes, which has under 1 MiB. */
const MAX_CHECKPOINT_BYTES = 16 << 20;
/** The most points of the loss curve. */
const MAX_POINTS = 2000;

/** @type {Trainer} */
let trainer;
/** @type {{ width: number, rgba: Uint8Array }} */
let target;
/** @type {{ step: number, loss: number }[]} */
let curve = [];
let isRunning = false;
/** The end of the line of tasks. The trainer takes one call at a time. */
let queue = Promise.resolve();

/** @param {string} id */
function element(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} id @param {string} text */
function say(id, text) {
  element(id).textContent = text;
}

/** @param {boolean} runs */
function setRunning(runs) {
  isRunning = runs;
  say("run", runs ? "Pause" : "Start");
}

/** Runs `task` in its turn. If it fails, the page says `failure`, and why.
 * @param {string} failure @param {() => Promise<void>} task */
function enqueue(failure, task) {
  queue = queue.then(task).catch((error) => {
    setRunning(false);
    say("message", `${failure} (${error instanceof Error ? error.message : error})`);
  });
  return queue;
}

/** @param {string} id @param {number} width @param {Uint8Array} rgba */
function paint(id, width, rgba) {
  const image = new ImageData(new Uint8ClampedArray(rgba), width);
  const canvas = /** @type {HTMLCanvasElement} */ (element(id));
  Object.assign(canvas, { width, height: image.height });
  canvas.getContext("2d")?.putImageData(image, 0, 0);
}

function drawCurve() {
  const logs = curve.map(({ loss }) => Math.log10(Math.max(loss, 1e-10)));
  const least = Math.floor(Math.min(...logs));
  const most = Math.floor(Math.max(...logs)) + 1;
  const [first, last] = [curve[0].step, curve[curve.length - 1].step];
  const points = curve.map(({ step }, i) => [(step - first) / (last - first || 1), (most - logs[i]) / (most - least)]);
  element("curve").setAttribute("points", points.join(" "));
  say("most", `1e${most}`);
  say("least", `1e${least}`);
  say("span", `Mean squared error, on a logarithmic scale, from step ${first} to step ${last}`);
}

/** Takes `steps` steps, and shows the result. @param {number} steps */
async function advance(steps) {
  const frame = await trainer.advance(steps);
  target = { width: frame.width, rgba: frame.target };
  paint("target", frame.width, target.rgba);
  paint("fit", frame.width, frame.fit);
  say("steps", frame.steps.toLocaleString("en"));
  say("splats", frame.splats.toLocaleString("en"));
  say("loss", frame.loss.toExponential(2));
  if (curve.length >= MAX_POINTS) curve = curve.filter((_, index) => index % 2 === 0);
  curve.push({ step: frame.steps, loss: frame.loss });
  frame.free();
  drawCurve();
}

/** @param {Trainer} next */
async function replaceTrainer(next) {
  trainer?.free();
  trainer = next;
  curve = [];
  say("message", "");
  say("rate", "–");
  await advance(0);
}

let isLooping = false;

/** Trains until it is paused, in batches of about a tenth of a second. */
async function train() {
  isLooping = true;
  for (let steps = 1; isRunning; ) {
    await enqueue("Training has stopped.", async () => {
      const start = performance.now();
      await advance(steps);
      const rate = (1000 * steps) / (performance.now() - start);
      say("rate", rate.toFixed(rate < 10 ? 1 : 0));
      steps = Math.min(Math.ceil(rate / 10), 2 * steps, 50);
    });
  }
  isLooping = false;
}

/** The file's picture, upright and shrunk to fit. @param {File} file */
async function decode(file) {
  const image = await createImageBitmap(file);
  const scale = Math.min(1, maxSide() / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (
    new OffscreenCanvas(width, height).getContext("2d")
  );
  context.imageSmoothingQuality = "high";
  context.drawImage(image, 0, 0, width, height);
  image.close();
  return { width, rgba: new Uint8Array(context.getImageData(0, 0, width, height).data.buffer) };
}

/** Lets the user choose a file of this `kind`, from which `open` makes a trainer.
 * @param {string} kind @param {string} failure @param {(file: File) => Promise<Trainer>} open */
function onFile(kind, failure, open) {
  const input = /** @type {HTMLInputElement} */ (element(kind));
  element(`choose-${kind}`).onclick = () => input.click();
  input.onchange = () => {
    const file = input.files?.[0];
    input.value = "";
    if (file) enqueue(`${file.name} ${failure}`, async () => replaceTrainer(await open(file)));
  };
}

element("run").onclick = () => {
  setRunning(!isRunning);
  say("message", "");
  if (!isLooping) train();
};

element("reset").onclick = () => {
  setRunning(false);
  enqueue("The fit could not be reset.", async () => replaceTrainer(await Trainer.start(target.width, target.rgba)));
};

element("download").onclick = () =>
  enqueue("The checkpoint could not be written.", async () => {
    const href = URL.createObjectURL(new Blob([await trainer.checkpoint()]));
    Object.assign(document.createElement("a"), { href, download: "splats.safetensors" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  });

onFile("picture", "is not a picture that this browser can read. Try a PNG or a JPEG.", async (file) => {
  const { width, rgba } = await decode(file);
  return Trainer.start(width, rgba);
});

onFile("checkpoint", "is not a checkpoint of this page.", async (file) => {
  if (file.size > MAX_CHECKPOINT_BYTES) throw new Error("it is too large");
  return Trainer.resume(new Uint8Array(await file.arrayBuffer()));
});

enqueue("This page needs WebGPU, which this browser lacks or has turned off.", async () => {
  if (!("gpu" in navigator)) throw new Error("there is no navigator.gpu");
  await init();
  await replaceTrainer(await Trainer.start(0));
  element("trainer").hidden = false;
});
