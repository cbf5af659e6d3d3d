// Only one page of cards exists at a time, so the size of the set hardly matters. Names are set as text, never as HTML.
"use strict";

const PAGE_SIZE = 48;
const KEYS = { a: "accept", k: "keep", d: "drop" };
const byId = (id) => document.getElementById(id);
const { rows, classes, multiLabel, groupColumn, suspects, duplicates, outliers } = JSON.parse(byId("content").text);

const entries = (indices, heading) => indices.filter((index) => rows[index].picture).map((index) => ({ index, heading }));
const lists = [
  { title: "Labels to check", entries: entries(suspects) },
  { title: "Near-duplicates", entries: duplicates.flatMap((group, number) => entries(group, `Group ${number + 1}`)) },
  { title: "Outliers", entries: entries(outliers) },
  { title: "All images", entries: entries([...rows.keys()]) },
];
const decisions = new Map(); // row -> its labels, or null if it is dropped
let list = lists.find((each) => each.entries.length);
let page = 0;
let isSaved = true;

const sameLabels = (some, others) => some.length === others.length && some.every((name) => others.includes(name));
const labelsOf = (index) => (decisions.has(index) ? decisions.get(index) : rows[index].labels);
const pageCount = () => Math.max(1, Math.ceil(list.entries.length / PAGE_SIZE));
const cards = () => [...document.querySelectorAll("#cards figure")];

function stateOf(index) {
  if (!decisions.has(index)) return "";
  if (labelsOf(index) === null) return "dropped";
  return sameLabels(labelsOf(index), rows[index].labels) ? "kept" : "changed";
}

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function makeCard(index) {
  const row = rows[index];
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  card.dataset.index = index;
  part("img").src = row.picture;
  part(".name").textContent = row.name;
  part(".label").textContent = row.labels.join(" + ") || "(none)";
  part(".suggested").textContent = row.suggested.join(" + ") || "(none)";
  part(".chance").textContent = `(${Math.round(100 * row.chanceWrong)}% that the label is wrong)`;
  part(".doubt").hidden = part("[data-choice=accept]").hidden = sameLabels(row.suggested, row.labels);
  part("select").multiple = multiLabel;
  part("select").append(...classes.map((name) => new Option(name, name)));
  paint(card);
  return card;
}

function paint(card) {
  const index = Number(card.dataset.index);
  const labels = labelsOf(index);
  card.className = stateOf(index);
  const isSuggested = card.className === "changed" && sameLabels(labels, rows[index].suggested);
  const pressed = { accept: isSuggested, keep: card.className === "kept", drop: labels === null };
  for (const button of card.querySelectorAll("button")) button.ariaPressed = pressed[button.dataset.choice];
  for (const option of card.querySelectorAll("option")) option.selected = (labels ?? rows[index].labels).includes(option.value);
}

function showPage() {
  const shown = list.entries.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  const parts = shown.flatMap(({ index, heading }, place) => {
    const startsGroup = heading !== shown[place - 1]?.heading;
    return startsGroup ? [element("h2", heading), makeCard(index)] : [makeCard(index)];
  });
  byId("cards").replaceChildren(...(parts.length ? parts : [element("p", "None were found.")]));
  byId("place").textContent = `${page + 1} of ${pageCount()}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === pageCount() - 1;
  for (const each of lists) each.button.ariaPressed = each === list;
  cards()[0]?.focus({ preventScroll: true });
}

function turn(step) {
  if (page + step < 0 || page + step >= pageCount()) return;
  page += step;
  showPage();
  cards().at(step > 0 ? 0 : -1).focus();
}

function move(card, step) {
  const neighbour = cards()[cards().indexOf(card) + step];
  if (neighbour) neighbour.focus();
  else turn(step);
}

function decide(card, labels) {
  decisions.set(Number(card.dataset.index), labels);
  isSaved = false;
  paint(card);
  const states = [...decisions.keys()].map(stateOf);
  const counted = (state) => `${states.filter((each) => each === state).length} ${state}`;
  byId("tally").textContent = ["changed", "dropped", "kept"].map(counted).join(", ");
}

function choose(card, choice) {
  const row = rows[card.dataset.index];
  decide(card, { accept: row.suggested, keep: row.labels, drop: null }[choice]);
}

// JSON Lines, with each label in a list: no name can then be taken for a formula, or for several labels.
function save() {
  const hasSplits = rows.some((row) => row.split !== "train");
  const lines = rows.flatMap((row, index) => {
    const line = { file: row.file, label: labelsOf(index) };
    if (hasSplits) line.split = row.split;
    if (groupColumn) line[groupColumn] = row.group;
    return line.label === null ? [] : [`${JSON.stringify(line)}\n`];
  });
  const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "reviewed.jsonl" }).click();
  isSaved = true;
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const card = event.target.closest("figure") ?? cards()[0];
  const key = event.key.toLowerCase();
  if (!card) return;
  if (event.target.matches("select")) {
    if (key !== "enter" && key !== "escape") return;
    card.focus();
  } else if (Object.hasOwn(KEYS, key)) {
    choose(card, KEYS[key]);
    move(card, 1);
  } else if (key === "c") card.querySelector("select").focus();
  else if (key === "arrowright") move(card, 1);
  else if (key === "arrowleft") move(card, -1);
  else return;
  event.preventDefault();
}

for (const each of lists) {
  each.button = element("button", `${each.title} (${each.entries.length})`);
  each.button.onclick = () => {
    list = each;
    page = 0;
    showPage();
  };
  byId("lists").append(each.button);
}
byId("cards").onclick = ({ target }) => {
  if (target.dataset.choice) choose(target.closest("figure"), target.dataset.choice);
};
byId("cards").onchange = ({ target }) => {
  decide(target.closest("figure"), [...target.selectedOptions].map((option) => option.value));
};
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
byId("save").onclick = save;
document.addEventListener("keydown", onKey);
window.addEventListener("beforeunload", (event) => {
  if (!isSaved) event.preventDefault();
});
showPage();
