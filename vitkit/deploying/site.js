// The page's way to the model, which runs in a worker so that the page stays quick.
"use strict";

const FROM_A_FILE =
  "A browser lets no page that is opened as a file load a model. " +
  "In its folder, run `python -m http.server --bind 127.0.0.1`, and open http://127.0.0.1:8000";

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
  const plan = { ...JSON.parse(document.getElementById("plan").textContent), base: document.baseURI };
  return {
    ready: location.protocol === "file:" ? Promise.reject(new Error(FROM_A_FILE)) : call("load", plan),
    onProgress: (callback) => (worker.onmessage = ({ data }) => callback(data)),
    concurrency: 1,
    answer: (file) => call("answer", file).catch((error) => ({ error: error.message })),
  };
}

startPage(inBrowser());
