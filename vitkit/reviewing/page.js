// Showing a list, and deciding. Only one page of cards exists at a time, so the size of the set hardly matters.
"use strict";

const PAGE_SIZE = 48;
const SCREENFUL = 20;

const byId = (id) => document.getElementById(id);
const photos = (count) => `${count} photo${count === 1 ? "" : "s"}`;
const chooser = new Chooser();
const filter = new ClassFilter(onFilter);
let list;
let pages = []; // of entries
let page = 0;
let cards = [];
let marked; // the card that the keys act on
let isSaved = true;

const cardOf = (node) => cards.find((card) => card.node.contains(node));
const classesOf = (row) => row.labels ?? row.suggested ?? [];

// A screenful has the next most useful photos, class by class, with the least likely of each last.
function paged(entries) {
  const size = list === listOfNew ? SCREENFUL : PAGE_SIZE;
  const parts = Array.from({ length: Math.ceil(entries.length / size) || 1 }, (_, n) => entries.slice(n * size, (n + 1) * size));
  const byClass = (one, other) => one.heading.localeCompare(other.heading) || (other.row.score ?? 0) - (one.row.score ?? 0);
  return list === listOfNew ? parts.map((part) => part.sort(byClass)) : parts;
}

// It opens where the work stopped, or else at the `wanted` row.
function showList(chosen, wanted) {
  list = chosen;
  const counts = new Map(content.classes.map((name) => [name, 0]));
  for (const { row } of list.entries) for (const name of classesOf(row)) counts.set(name, counts.get(name) + 1);
  filter.show(new Map([...counts].filter(([, count]) => count > 0)));
  if (wanted && !classesOf(wanted).includes(filter.chosen)) filter.chosen = null;
  const only = filter.chosen;
  pages = paged(list.entries.filter(({ row }) => only === null || classesOf(row).includes(only)));
  const isWanted = ({ row }) => (wanted ? row === wanted : isLeft(row));
  for (const each of lists) each.button.ariaPressed = each === list;
  byId("advice").hidden = list !== listOfNew;
  byId("cards").className = list === listOfNew ? "new" : "";
  showPage(Math.max(0, pages.findIndex((entries) => entries.some(isWanted))));
  mark(cards.find(isWanted) ?? cards[0]);
}

function showPage(number) {
  page = number;
  cards = pages[page].map(({ row }) => new Card(row, onButton));
  selected.clear();
  const sections = [];
  pages[page].forEach(({ row, heading }, place) => {
    if (place === 0 || heading !== pages[page][place - 1].heading) {
      const className = heading && conflictOf.has(row) ? "conflict" : "";
      sections.push(element("section", { className }, heading && element("h2", {}, heading), element("div", { className: "cards" })));
    }
    sections.at(-1).lastChild.append(cards[place].node);
  });
  byId("cards").replaceChildren(...(cards.length ? sections : [element("p", {}, "None were found.")]));
  byId("place").textContent = `${page + 1} of ${pages.length}`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = page === pages.length - 1;
  paint();
}

function turn(step) {
  if (!pages[page + step]) return;
  showPage(page + step);
  scrollTo(0, Math.min(scrollY, byId("cards").offsetTop - byId("toolbar").offsetHeight));
  goTo(cards[0]);
}

function paint() {
  for (const card of cards) card.paint(selected.has(card));
  const states = rows.filter((row) => !isUndecided(row)).map(stateOf);
  const counts = ["labelled", "changed", "dropped", "kept"].map((state) => [states.filter((each) => each === state).length, state]);
  byId("tally").textContent = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
  byId("left").textContent = `${pages.flat().filter(({ row }) => isLeft(row)).length} left`;
  byId("undo").disabled = !decisions.canUndo;
  byId("unstored").hidden = decisions.areStored;
  const digit = (name) => element("span", {}, digitOf(name), " ", name);
  byId("digits").replaceChildren(...digits.filter(Boolean).map(digit));
  paintCarried();
  paintSelection();
  paintScreenful();
}

function paintCarried() {
  const carried = rows.filter((row) => row.carried && decisionOf(row));
  const text = `The manifest also keeps ${photos(carried.length)} that you labelled before, such as ${carried[0]?.file}.`;
  byId("carried").hidden = carried.length === 0;
  byId("carried").textContent = printable(text);
}

// The marked card

// The heights between the bars.
function viewport() {
  return [byId("toolbar").getBoundingClientRect().bottom, innerHeight - byId("footer").offsetHeight];
}

function isOnScreen(card) {
  const [top, bottom] = viewport();
  const box = card.photo.getBoundingClientRect();
  return Math.min(box.bottom, bottom) - Math.max(box.top, top) >= 0.7 * Math.min(box.height, bottom - top);
}

function mark(card) {
  marked?.node.classList.remove("marked");
  marked = card;
  marked?.node.classList.add("marked");
}

function goTo(card) {
  const [top, bottom] = viewport();
  const box = card.node.getBoundingClientRect();
  if (box.top < top || box.bottom > bottom) card.photo.scrollIntoView({ block: "center" });
  mark(card);
  card.node.focus({ preventScroll: true });
}

function move(step, mayTurn) {
  const neighbour = cards[cards.indexOf(marked) + step];
  if (neighbour) return goTo(neighbour);
  if (!mayTurn || !pages[page + step]) return;
  turn(step);
  if (step < 0) goTo(cards.at(-1));
}

function keepMarkOnScreen() {
  const visible = cards.find(isOnScreen);
  if (!visible || isOnScreen(marked)) return;
  if (marked.node.contains(document.activeElement)) visible.node.focus({ preventScroll: true });
  mark(visible);
}

// Deciding. It is for the selected cards, or else for one.

// A list of [row, decision], each with its time if it was made before.
function decide(decided) {
  decisions.make(decided.filter(([row]) => row.file !== null).map(([row, labels, at]) => [row.key, recordOf(row, labels, at)]));
  isSaved = false;
  giveFreeDigits();
  paint();
}

const labelsOf = ({ row }) => decisionOf(row) ?? classesOf(row);
const sharedLabels = (targets) => labelsOf(targets[0]).filter((name) => targets.every((card) => labelsOf(card).includes(name)));

// A screenful is never turned by a decision: the S that was meant for it would accept the next.
function moveOn(targets, byKeyboard) {
  if (selected.has(targets[0])) clearSelection();
  else if (byKeyboard) move(1, list !== listOfNew);
}

// With several labels a photo, this turns one on for all, or off if all have it.
function pick(targets, name, byKeyboard) {
  const isOn = sharedLabels(targets).includes(name);
  const toggled = (labels) => (isOn ? labels.filter((each) => each !== name) : [...new Set([...labels, name])]);
  decide(targets.map((card) => [card.row, multiLabel ? toggled(labelsOf(card)) : [name]]));
  if (!multiLabel) moveOn(targets, byKeyboard);
}

// Not every photo has every choice: a new one has no label to keep, and may have no suggestion.
function act(targets, action, byKeyboard) {
  if (action === "choose") {
    const subject = { classes, labels: () => sharedLabels(targets), pick: (name) => pick(targets, name, byKeyboard) };
    return chooser.open(subject, byKeyboard);
  }
  const choices = (row) => ({ accept: row.suggested, keep: row.labels ?? undefined, drop: null });
  const decided = targets.map(({ row }) => [row, choices(row)[action]]).filter(([, decision]) => decision !== undefined);
  if (!decided.length) return;
  decide(decided);
  moveOn(targets, byKeyboard);
}

function onButton(card, action) {
  mark(card);
  const targets = selected.has(card) ? selectedCards() : [card];
  if (action === "alternative") pick(targets, card.alternative, false);
  else act(targets, action, false);
}

function undo() {
  const [key] = decisions.undo();
  const holds = ({ row }) => row.key === key;
  const itsList = [list, ...lists].find(({ entries }) => entries.some(holds));
  if (itsList && !cards.some(holds)) showList(itsList, itsList.entries.find(holds).row);
  if (itsList) goTo(cards.find(holds));
  isSaved = false;
  paint();
}

function save() {
  decisions.refresh();
  paint();
  download(content.manifest, manifestText());
  isSaved = true;
}

for (const each of lists) {
  each.button = element("button", { onclick: () => showList(each) }, `${each.title} (${each.entries.length})`);
}
byId("lists").append(...lists.map(({ button }) => button), filter.node);
byId("cards").addEventListener("focusin", ({ target }) => mark(cardOf(target)));
byId("cards").addEventListener("click", selectByClick, { capture: true });
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("accept-seen").onclick = onSingleClick(finishScreenful);
byId("unselect").onclick = clearSelection;
for (const button of byId("selection").querySelectorAll("[data-action]")) {
  button.onclick = onSingleClick(() => act(selectedCards(), button.dataset.action, false));
}
addEventListener("keydown", onKey);
addEventListener("pointerdown", () => (isSteppingThroughFilter = false));
addEventListener("scroll", keepMarkOnScreen);
addEventListener("beforeunload", (event) => {
  if (!isSaved && !decisions.areStored) event.preventDefault();
});
setInterval(noteWhatIsSeen, LOOK_MILLISECONDS);
applyRevisions();
giveFreeDigits();
showList(lists.find(({ entries }) => entries.length));
offerEarlierDecisions();
warnOfLabelsLeftOut();
