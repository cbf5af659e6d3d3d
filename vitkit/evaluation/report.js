// The report's tables, and the photos behind their numbers. Classes are known by their ids.
"use strict";

const { classes, multiLabel, isCompared, perClass, matrix, photos, finds, training } = content;
const NO_LABEL = classes.length;
const CARDS_AT_ONCE = 500;
const COMMONEST_CELLS = 5;
const KINDS = {
  wrong: { title: "Wrong", has: (each) => each.change <= 0 },
  mended: { title: "Mended", has: (each) => each.change > 0 },
  broke: { title: "Broke", has: (each) => each.change < 0 },
};

const byId = (id) => document.getElementById(id);
const button = (text, onclick) => element("button", { type: "button", onclick }, text);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const named = (ids) => ids.map((id) => classes[id]);
const missed = ({ truth, said }) => truth.filter((id) => !said.includes(id));
const extra = ({ truth, said }) => said.filter((id) => !truth.includes(id));

// The classes that a photo is listed under. A mistake counts against the class that it missed, and against the extra one.
function classesOf(each, kind) {
  return kind === "wrong" || (multiLabel && kind === "broke") ? [...missed(each), ...extra(each)] : each.truth;
}

// Those of the matrix that a wrong photo counts in.
function cellsOf(each) {
  const orNone = (ids) => (ids.length ? ids : [NO_LABEL]);
  return orNone(missed(each)).flatMap((truth) => orNone(extra(each)).map((said) => [truth, said]));
}

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return counts;
}

// A choice has a `kind`, and may have a class's `id`, and a `title` and test `has` of its own.
// The cells of the matrix that pass its `offers` get buttons, to narrow it down.

function classChoice(id, kind = "wrong") {
  const has = (each) => classesOf(each, kind).includes(id);
  const offers = (cell) => kind === "wrong" && cell.includes(id);
  return { kind, id, title: `${KINDS[kind].title}: ${classes[id]}`, has, offers };
}

function missedChoice(id) {
  const has = (each) => missed(each).includes(id);
  return { kind: "wrong", id, title: `${classes[id]} missed`, has, offers: ([truth]) => truth === id };
}

function extraChoice(id) {
  const has = (each) => extra(each).includes(id);
  return { kind: "wrong", id, title: `${classes[id]} extra`, has, offers: ([, said]) => said === id };
}

// It keeps the class and the buttons of the choice that it narrows, which by default is its row.
function cellChoice(truth, said, wider = truth === NO_LABEL ? extraChoice(said) : missedChoice(truth)) {
  const has = (each) => cellsOf(each).some(([i, j]) => i === truth && j === said);
  return { ...wider, title: cellTitle(truth, said), has };
}

function cellTitle(truth, said) {
  if (!multiLabel) return `${classes[truth]} taken for ${classes[said]}`;
  if (truth === NO_LABEL) return `${classes[said]} extra`;
  return said === NO_LABEL ? `${classes[truth]} missed` : `${classes[truth]} missed, ${classes[said]} extra`;
}

// The photos

let kindShown = "wrong";
let waiting = [];
let origin = null;
const filter = new ClassFilter((name) => {
  show(name === null ? { kind: kindShown } : classChoice(classes.indexOf(name), kindShown));
  if (byId("chosen").getBoundingClientRect().top < 0) byId("chosen").scrollIntoView();
});

function show(choice) {
  const { kind, id, title = KINDS[kind].title, has = () => true, offers = () => false } = choice;
  const ofKind = photos.filter(KINDS[kind].has);
  const counts = tally(ofKind.flatMap((each) => classesOf(each, kind)));
  kindShown = kind;
  waiting = ofKind.filter(has);
  filter.show(new Map(perClass.map((each) => [classes[each.id], counts.get(each.id) ?? 0])));
  filter.chosen = classes[id];
  for (const each of byId("tools").querySelectorAll("[data-kind]")) each.ariaPressed = each.dataset.kind === kind;
  byId("chosen").textContent = printable(`${title} (${waiting.length} ${waiting.length === 1 ? "photo" : "photos"})`);
  byId("advice").hidden = kind === "mended" || !waiting.length;
  byId("within").replaceChildren(...cellButtons(ofKind.flatMap(cellsOf).filter(offers), choice));
  byId("within").hidden = byId("within").children.length < 2;
  byId("mistakes").replaceChildren();
  showMore();
}

function showMore() {
  const cards = waiting.splice(0, CARDS_AT_ONCE).map(card);
  byId("mistakes").append(...cards);
  byId("more").hidden = !waiting.length;
  byId("more").textContent = `Show more (${waiting.length} left)`;
  return cards;
}

// A button that shows a choice and goes there. Back returns to it, if it is above the photos.
function choiceButton(text, choice) {
  return button(text, (event) => goTo(choice, event.currentTarget));
}

function goTo(choice, from) {
  if (!byId("photos").contains(from)) origin = from;
  show(choice);
  byId("back").hidden = origin === null;
  byId("chosen").scrollIntoView();
  byId("chosen").focus({ preventScroll: true });
}

// One for each cell, the commonest first.
function cellButtons(cells, wider) {
  const counts = [...tally(cells.map(String))].sort((a, b) => b[1] - a[1]);
  return counts.map(([cell, count]) => {
    const choice = cellChoice(...cell.split(",").map(Number), wider);
    return choiceButton(`${choice.title} (${count})`, choice);
  });
}

// An unknown photo's score means nothing.
function certainty({ score, status }) {
  if (status === "unknown") return "unlike the training photos";
  return status ? `${percent(score)}, ${status}` : percent(score);
}

function card(each) {
  const line = (title, names, more) => element("div", {}, `${title} `, element("b", {}, names.join(" + ") || "nothing"), more);
  const lines = [line("Labelled", named(each.truth))];
  if (!multiLabel) lines.push(line("Said", named(each.said), ` (${certainty(each)})`));
  if (multiLabel && missed(each).length) lines.push(line("Missed", named(missed(each))));
  if (multiLabel && extra(each).length) lines.push(line("Extra", named(extra(each))));
  if (isCompared) lines.push(each.change < 0 ? element("div", {}, "The old model was right") : line("The old model said", each.oldSaid));
  const caption = element("figcaption", {}, ...lines, element("small", {}, each.name));
  const similar = each.similar?.map((place) => trainingPhoto(training[place], named(each.truth)));
  const picture = each.picture && photo(each.picture, each.name);
  return element("figure", { className: "card" }, picture, each.map && photo(each.map, `Patch scores of ${each.name}`), caption, similar && element("div", { className: "similar" }, ...similar));
}

function trainingPhoto({ name, labels, picture }, ownLabels) {
  const isAlike = labels.length === ownLabels.length && labels.every((label) => ownLabels.includes(label));
  const text = labels.join(" + ") || "nothing";
  const caption = element("figcaption", { className: isAlike ? "alike" : "" }, isAlike && "✓ ", text);
  return element("figure", {}, photo(picture, `Similar photo of ${text}: ${name}`), caption);
}

// The tables

function classRows() {
  const [misses, extras] = [missed, extra].map((ids) => tally(photos.flatMap(ids)));
  const cell = (text, className = "number") => element("td", { className }, text);
  const counted = (count, choice) => cell(count ? labelled(choiceButton(count, choice), `${choice.title}: ${count}`) : 0);
  return perClass.map(({ id, count, precision, recall, f1 }) => element(
    "tr",
    {},
    element("th", { scope: "row" }, choiceButton(classes[id], classChoice(id))),
    cell(count),
    counted(misses.get(id), missedChoice(id)),
    counted(extras.get(id), extraChoice(id)),
    cell(percent(precision), "number wide"),
    cell(count ? percent(recall) : "–", "number wide"),
    cell(count ? percent(f1) : "–"),
  ));
}

function labelled(node, text) {
  node.title = node.ariaLabel = printable(text);
  return node;
}

function matrixHeading(scope, text) {
  return element("th", { scope }, element("span", {}, text));
}

function matrixRow(truth, counts) {
  const total = counts.reduce((sum, count) => sum + count);
  const cells = matrix.ids.map((said, column) => {
    const [count, choice, cell] = [counts[column], cellChoice(truth, said), element("td")];
    if (!count) return cell;
    cell.className = truth === said ? "right" : "wrong";
    cell.style.setProperty("--share", count / total);
    cell.append(truth === said ? count : labelled(choiceButton(count, choice), `${choice.title}: ${count}`));
    return cell;
  });
  return element("tr", {}, matrixHeading("row", classes[truth] ?? "(extra)"), ...cells);
}

// A table is one stop for Tab, and the arrow keys move among its buttons.
function moveByArrows(table) {
  const buttons = [...table.querySelectorAll("button")];
  const row = (each) => each.closest("tr").rowIndex;
  const column = (each) => each.parentElement.cellIndex;
  const nearestIn = (other, here) => {
    const apart = (each) => Math.abs(column(each) - column(here));
    return other && buttons.filter((each) => row(each) === row(other)).sort((a, b) => apart(a) - apart(b))[0];
  };
  const moves = {
    ArrowLeft: (here) => buttons[buttons.indexOf(here) - 1],
    ArrowRight: (here) => buttons[buttons.indexOf(here) + 1],
    ArrowUp: (here) => nearestIn(buttons.findLast((each) => row(each) < row(here)), here),
    ArrowDown: (here) => nearestIn(buttons.find((each) => row(each) > row(here)), here),
  };
  const stopAt = (here) => buttons.forEach((each) => (each.tabIndex = each === here ? 0 : -1));
  stopAt(buttons[0]);
  table.addEventListener("focusin", ({ target }) => stopAt(target));
  table.onkeydown = (event) => {
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    moves[event.key](event.target)?.focus();
  };
}

byId("classes").tBodies[0].append(...classRows());
byId("matrix").classList.toggle("large", matrix.ids.length > 10);
byId("matrix").tHead.append(element("tr", {}, element("td"), ...matrix.ids.map((id) => matrixHeading("col", classes[id] ?? "(missed)"))));
byId("matrix").tBodies[0].append(...matrix.ids.map((id, row) => matrixRow(id, matrix.counts[row])));
[byId("classes"), byId("matrix")].forEach(moveByArrows);
byId("commonest").append(...cellButtons(photos.filter(KINDS.wrong.has).flatMap(cellsOf)).slice(0, COMMONEST_CELLS));
byId("tools").prepend(filter.node);
for (const each of document.querySelectorAll("[data-kind]")) each.onclick = () => goTo({ kind: each.dataset.kind }, each);
byId("more").onclick = () => showMore()[0].querySelector("button")?.focus();
byId("back").onclick = () => {
  origin.focus({ preventScroll: true });
  origin.scrollIntoView({ block: "center", inline: "nearest" });
};
byId("finds")?.append(...finds.map(({ name, map }) => element("figure", { className: "card" }, photo(map, name), element("small", {}, name))));
show({ kind: "wrong" });
