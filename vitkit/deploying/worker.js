// Downloads the model, and answers one photo after another.

const MULTI_LABEL = "multi_label_classification";
let plan, ort, model, statusRule;

async function load(given) {
  plan = given;
  requireTrueCanvas();
  const files = await downloadAll();
  postMessage("Starting the model…");
  ort = await import(urlOf(plan.downloads.script));
  ort.env.wasm.numThreads = 1; // More would need headers that a plain host does not send.
  ort.env.wasm.wasmBinary = await inflated(files.runtime, "gzip");
  model = await ort.InferenceSession.create(files.model);
  statusRule = files.status && (await ort.InferenceSession.create(files.status));
}

async function downloadAll() {
  const parts = Object.entries(plan.downloads);
  const megabytes = (bytes) => Math.round(bytes / 1e6);
  const total = parts.reduce((sum, [, { bytes }]) => sum + bytes, 0);
  let received = 0;
  const count = (bytes) => postMessage(`Loading the model: ${megabytes((received += bytes))} of ${megabytes(total)} MB`);
  return Object.fromEntries(await Promise.all(parts.map(async ([part, wanted]) => [part, await download(wanted, count)])));
}

// With the checksum in the address, no cache on the way takes one export's file for another's.
function urlOf({ file, checksum }) {
  return new URL(`${file}?v=${checksum}`, plan.base);
}

// Another export's weights would answer under this page's class names, and may well have the same length.
async function download(wanted, count) {
  try {
    // A visit in the middle of an upload leaves the wrong file in the browser's cache, so the second try passes that by.
    for (const cache of ["default", "reload"]) {
      const reply = await fetch(urlOf(wanted), { cache });
      if (!reply.ok) throw new Error(`the host answered ${reply.status}`);
      const counter = new TransformStream({ transform: (chunk, next) => (count(chunk.length), next.enqueue(chunk)) });
      const content = new Uint8Array(await new Response(reply.body.pipeThrough(counter)).arrayBuffer());
      if (crc32(content) === wanted.checksum) return content;
      count(-content.length);
    }
    throw new Error("it is not the file that was exported with this page");
  } catch (error) {
    throw new Error(`${wanted.file} did not load (${error.message}); reload the page, or copy the whole site again`);
  }
}

// As zlib's. A page on plain HTTP has no crypto.subtle, and fetch's own `integrity` would hide the progress.
function crc32(bytes) {
  const table = Int32Array.from({ length: 256 }, (_, value) => {
    for (let bit = 0; bit < 8; bit++) value = (value >>> 1) ^ (value & 1 ? 0xedb88320 : 0);
    return value;
  });
  let crc = -1;
  for (let i = 0; i < bytes.length; i++) crc = table[(crc ^ bytes[i]) & 255] ^ (crc >>> 8);
  return ~crc >>> 0;
}

// A line of `vitkit predict --json`, without its path.
async function answer(file) {
  const { output, offset, gain } = plan.processor;
  const area = output[0] * output[1];
  const pixels = await pixelsOf(file, plan.processor);
  const values = Float32Array.from(pixels, (value, i) => value * gain[Math.floor(i / area)] + offset[Math.floor(i / area)]);
  const outputs = await model.run({ pixel_values: new ort.Tensor(values, [1, 3, ...output]) });
  const logits = [...outputs.logits.data];
  const record = plan.quantity ? measured(logits[0]) : { predictions: ranked(logits) };
  if (statusRule) record.status = plan.statuses[(await statusRule.run(outputs)).status.data[0]];
  return record;
}

// As in quantity.py.
function measured(value) {
  const { root, margin, least, most } = plan.quantity;
  const unscaled = (end) => (root === 1 ? end : Math.max(end, 0) ** root);
  const clipped = (end) => Math.min(Math.max(end, least ?? -Infinity), most ?? Infinity);
  const interval = [-margin, margin].map((step) => clipped(unscaled(value ** (1 / root) + step)));
  return { value, interval, predictions: [{ label: plan.labels[0], score: value, value, interval }] };
}

// As in heads/predictions.py.
function ranked(logits) {
  const scores = toScores(logits);
  const order = [...logits.keys()].sort((a, b) => logits[b] - logits[a]);
  const predictions = order.map((index) => ({ label: plan.labels[index], score: scores[index] }));
  return plan.problemType === MULTI_LABEL ? predictions.map((each) => ({ ...each, applies: each.score > 0.5 })) : predictions;
}

function toScores(logits) {
  if (plan.problemType === "regression") return logits;
  if (plan.problemType === MULTI_LABEL || logits.length === 1) {
    return logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  }
  const highest = logits.reduce((a, b) => Math.max(a, b));
  const odds = logits.map((logit) => Math.exp(logit - highest));
  const sum = odds.reduce((a, b) => a + b);
  return odds.map((each) => each / sum);
}

onmessage = ({ data: { job, input }, ports: [port] }) =>
  ({ load, answer })[job](input).then(
    (result) => port.postMessage({ result }),
    (error) => port.postMessage({ failure: error.message ?? String(error) }),
  );
