// Downloads the model, and answers one photo after another.

const MULTI_LABEL = "multi_label_classification";
let plan, ort, model, statusRule;

async function load(given) {
  plan = given;
  requireTrueCanvas();
  const [files, runtime] = await Promise.all([downloadAll(), import(new URL(plan.script, plan.base))]);
  postMessage("Starting the model…");
  ort = runtime;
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

async function download({ file, bytes }, count) {
  try {
    // A copy in the browser's cache may be that of an earlier model, with other labels, so the host is asked first.
    const reply = await fetch(new URL(file, plan.base), { cache: "no-cache" });
    if (!reply.ok) throw new Error(`the host answered ${reply.status}`);
    const counter = new TransformStream({ transform: (chunk, next) => (count(chunk.length), next.enqueue(chunk)) });
    const content = new Uint8Array(await new Response(reply.body.pipeThrough(counter)).arrayBuffer());
    if (content.length !== bytes) throw new Error(`it has ${content.length} bytes, not ${bytes}`);
    return content;
  } catch (error) {
    throw new Error(`${file} did not load (${error.message}); reload the page, or copy the whole site again`);
  }
}

// A line of `vitkit predict --json`, without its path.
async function answer(file) {
  const { output, offset, gain } = plan.framing;
  const area = output[0] * output[1];
  const pixels = await pixelsOf(file, plan.framing);
  const values = Float32Array.from(pixels, (value, i) => value * gain[Math.floor(i / area)] + offset[Math.floor(i / area)]);
  const outputs = await model.run({ pixel_values: new ort.Tensor(values, [1, 3, ...output]) });
  const record = { predictions: ranked([...outputs.logits.data]) };
  if (statusRule) record.status = plan.statuses[(await statusRule.run(outputs)).status.data[0]];
  return record;
}

// As in support/answers.py.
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
