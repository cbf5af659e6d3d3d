// The parts that every page shares. Names are always put in as text.
"use strict";

const content = JSON.parse(document.getElementById("content").textContent);

// Control characters and direction overrides are spelled out, as in the terminal.
function printable(text) {
  const spelled = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replace(/[\p{Cc}\p{Cs}\p{Bidi_Control}]/gu, spelled);
}

// Children are nodes or text. Those that are null or false are left out.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  const present = children.filter((child) => child !== null && child !== undefined && child !== false);
  made.append(...present.map((child) => (child instanceof Node ? child : printable(child))));
  return made;
}

// A photo that enlarges when it is chosen. `larger` is the URL of a sharper copy, or a function that gives one.
function photo(url, name, larger = url) {
  const image = element("img", { src: url, alt: printable(name), loading: "lazy" });
  const onclick = async () => enlarge(typeof larger === "function" ? await larger() : larger, name);
  return element("button", { type: "button", className: "photo", title: "Enlarge", onclick }, image);
}

// While this is open, a page's own keys should rest: see `isEnlarged`.
function enlarge(url, name) {
  const caption = element("p", {}, element("span", {}, name), element("button", { type: "button" }, "Close"));
  const dialog = element("dialog", { className: "enlarged" }, element("img", { src: url, alt: "" }), caption);
  dialog.onclick = () => dialog.close();
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
}

function isEnlarged() {
  return document.querySelector(".enlarged[open]") !== null;
}

// A list to choose one class from, or all. `onChoice` gets its name, or null for all.
class ClassFilter {
  #names = [];
  #list = element("select", { ariaLabel: "Class" });
  node = element("label", { className: "class-filter" }, "Class", this.#list);

  constructor(onChoice) {
    this.#list.onchange = () => onChoice(this.chosen);
  }

  get chosen() {
    return this.#names[this.#list.selectedIndex - 1] ?? null;
  }

  set chosen(name) {
    this.#list.selectedIndex = this.#names.indexOf(name) + 1;
  }

  // `counts` is a Map from each class to its number of photos. The choice stays if its class does.
  show(counts) {
    const chosen = this.chosen;
    const options = [...counts].map(([name, count]) => element("option", {}, `${name} (${count})`));
    this.#names = [...counts.keys()];
    this.#list.replaceChildren(element("option", {}, "All"), ...options);
    this.chosen = chosen;
  }
}

const STATUSES = {
  sure: "Sure",
  unsure: "Unsure: check this one",
  unknown: "Unknown: unlike the training photos",
};
const USUAL_GUESSES = 3;

// The labels that a line of `vitkit predict --json` gives its photo.
function labelsThatApply({ predictions = [], status }, multiLabel) {
  const applying = multiLabel ? predictions.filter(({ score }) => score > 0.5) : predictions.slice(0, 1);
  return status === "unknown" ? [] : applying.map(({ label }) => label);
}

// Such a line, to look at. An unknown photo's scores mean nothing, so it shows none.
function answer(record, multiLabel = false) {
  const status = (kind, text) => element("div", { className: `status ${kind}` }, text);
  const made = element("div", { className: "answer" });
  if (record.error) made.append(status("error", record.error));
  if (record.status) made.append(status(record.status, STATUSES[record.status]));
  if (record.error || record.status === "unknown") return made;
  if (record.predictions[0].interval) return estimate(record.predictions[0]);

  const applying = labelsThatApply(record, multiLabel);
  const guesses = record.predictions.map(({ label, score }) => {
    const applies = applying.includes(label);
    const name = element("span", {}, multiLabel && applies && "✓ ", label);
    const guess = element("div", { className: "guess" }, name, element("span", { className: "number" }, score.toFixed(3)));
    guess.classList.toggle("applies", applies);
    guess.style.setProperty("--score", `${100 * Math.min(Math.max(score, 0), 1)}%`);
    return guess;
  });
  const others = guesses.splice(Math.max(USUAL_GUESSES, applying.length));
  if (multiLabel && !applying.length) made.append(element("div", { className: "note" }, "No label applies"));
  made.append(...guesses);
  if (others.length) made.append(element("details", {}, element("summary", {}, `${others.length} more`), ...others));
  return made;
}

function estimate({ label, value, interval }) {
  const figure = (number) => (Math.abs(number) < 1000 ? Number(number.toPrecision(4)) : Math.round(number));
  const said = element("div", { className: "guess applies" }, element("span", {}, label), element("span", { className: "number" }, figure(value)));
  said.style.setProperty("--score", "0%"); // A value has no bar.
  return element("div", { className: "answer" }, said, element("div", { className: "note" }, `90% interval ${interval.map(figure).join(" to ")}`));
}

// Rows of cells, as a CSV file. Spreadsheets run a cell that starts like a formula, unless an apostrophe leads.
function csvText(rows) {
  const safe = (cell) => (typeof cell === "string" && /^\s*[=+\-@]/.test(cell) ? `'${cell}` : String(cell ?? ""));
  const quoted = (text) => (/[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  return rows.map((row) => `${row.map(safe).map(quoted).join(",")}\r\n`).join("");
}

function download(name, text) {
  const url = URL.createObjectURL(new Blob([text]));
  element("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
