// The page's backend: the server that sent it.
"use strict";

const ANOTHER_MODEL =
  "Another model now answers at this address. To use it, save the answers so far and reload the page. " +
  "Or serve the earlier model again, and go on.";

class Refusal extends Error {}

// A busy server is asked again. What is wrong with the file is a Refusal, and any other error pauses the page.
async function post(path, file) {
  if (file.size > content.most_bytes) throw new Refusal(content.too_large);
  const body = await file.arrayBuffer().catch(() => {
    throw new Refusal("the file has moved or changed since it was chosen; choose it again");
  });
  while (true) {
    const reply = await fetch(path, { method: "POST", body: new Blob([body]) }).catch(() => {
      throw new Error("The server does not answer. Start it again and go on; the answers so far are kept.");
    });
    const fingerprint = reply.headers.get("Model-Fingerprint"); // A proxy's own refusal has none.
    if (fingerprint !== content.fingerprint && (fingerprint || reply.ok)) throw new Error(ANOTHER_MODEL);
    if (reply.ok) return reply;
    if (reply.status !== 429) throw await failureOf(reply);
    await new Promise((resolve) => setTimeout(resolve, 1000 * (Number(reply.headers.get("Retry-After")) || 1)));
  }
}

async function failureOf(reply) {
  const { error = `The server answered with status ${reply.status}.` } = await reply.json().catch(() => ({}));
  return [400, 413, 500].includes(reply.status) ? new Refusal(error) : new Error(error);
}

async function pictureFrom(path, file) {
  return URL.createObjectURL(await (await post(path, file)).blob());
}

startPage({
  concurrency: 5, // A browser opens six connections, and one is left for pictures.
  async answer(file) {
    try {
      const predictions = await (await post(`predict?top_k=${content.labels.length}`, file)).json();
      return { predictions, status: predictions[0].status };
    } catch (error) {
      if (error instanceof Refusal) return { error: error.message };
      throw error;
    }
  },
  preview: (file) => pictureFrom("preview", file),
  explain: (file, label) => pictureFrom(`heat-map?label=${encodeURIComponent(label)}`, file),
});
