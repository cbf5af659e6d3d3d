// The page's way to the model, which runs in a worker so that the page stays quick.
"use strict";

const FROM_A_FILE =
  "A browser lets no page that is opened as a file load a model. " +
  "In its folder, run `python -m http.server --bind 127.0.0.1`, and open http://127.0.0.1:8000";

const planOf = (page) => page.getElementById("plan")?.textContent;

// A browser may show its own copy of this page, from before the latest export, without asking the host.
async function reloadIfOutdated() {
  const reply = await fetch(location.href, { cache: "reload" }).catch(() => null);
  if (!reply?.ok) return; // The files are checked in any case.
  const latest = new DOMParser().parseFromString(await reply.text(), "text/html");
  const wasReloaded = performance.getEntriesByType("navigation")[0].type === "reload"; // It must not go on for ever.
  if (planOf(latest) !== planOf(document) && !wasReloaded) location.reload();
}

function inBrowser() {
  // A worker that is made from a blob is bound by the page's policy. One from a file of its own would not be.
  const code = new Blob([document.getElementById("worker").textContent], { type: "text/javascript" });
  const worker = new Worker(URL.createObjectURL(code));
  const call = (job, input) =>
    new Promise((resolve, reject) => {
      const { port1, port2 } = new MessageChannel();
      worker.onerror = ({ message }) => reject(new Error(`The model cannot run here (${message}); try a newer browser.`));
      port1.onmessage = ({ data }) => {
        port1.close();
        "failure" in data ? reject(new Error(data.failure)) : resolve(data.result);
      };
      worker.postMessage({ job, input }, [port2]);
    });
  const plan = { ...JSON.parse(planOf(document)), base: document.baseURI };
  const load = () => reloadIfOutdated().then(() => call("load", plan));
  return {
    ready: location.protocol === "file:" ? Promise.reject(new Error(FROM_A_FILE)) : load(),
    onProgress: (callback) => (worker.onmessage = ({ data }) => callback(data)),
    concurrency: 1,
    answer: (file) => call("answer", file).catch((error) => ({ error: error.message })),
  };
}

startPage(inBrowser());
