// The lists, the keys and the manifest. Only one page of cards exists at a time, so the size of the set hardly matters.
"use strict";

const PAGE_SIZE = 48;
const SCREENFUL = 20;
const LOOK_MILLISECONDS = 200;
const LOOKS_TO_SEE = 3;
const ACTION_KEYS = { a: "accept", k: "keep", d: "drop", c: "choose" };

const byId = (id) => document.getElementById(id);
const { rows, multiLabel } = content;
const inConflict = new Set(content.conflicts.flat().map((index) => rows[index]));
const decisions = new Decisions(content.scope, paint);
const chooser = new Chooser();
const filter = new ClassFilter(() => showList(list));
const decisionOf = (row) => decisions.get(row.key);
const isUndecided = (row) => decisionOf(row) === undefined;

// The lists

const entriesOf = (indices, heading) => indices.map((index) => ({ row: rows[index], heading }));
const conflictHeading = (number) => `Conflict ${number + 1}: one photo under different labels`;

function labelsToCheck() {
  const others = content.toCheck.filter((index) => !inConflict.has(rows[index]));
  const isDoubtful = (index) => rows[index].chanceWrong > content.doubtful;
  return [
    ...content.conflicts.flatMap((group, number) => entriesOf(group, conflictHeading(number))),
    ...entriesOf(others.filter(isDoubtful), "Probably wrong"),
    ...entriesOf(others.filter((index) => !isDoubtful(index)), "Wrong, or only hard"),
  ];
}

function nearDuplicates() {
  const heading = (number) => (number < content.conflicts.length ? conflictHeading(number) : `Group ${number + 1}`);
  return content.duplicates.flatMap((group, number) => entriesOf(group, heading(number)));
}

function photosToLabel() {
  const heading = ({ suggested }) => (suggested ? joined(suggested) : "No suggestion");
  return content.toLabel.map((index) => ({ row: rows[index], heading: heading(rows[index]) }));
}

const listOfNew = { title: "Photos to label", entries: photosToLabel() };
const listsOfLabelled = [
  { title: "Labels to check", entries: labelsToCheck() },
  { title: "Near-duplicates", entries: nearDuplicates() },
  { title: "Outliers", entries: entriesOf(content.outliers) },
  { title: "All images", entries: entriesOf(content.labelled) },
];
const lists = [...(listOfNew.entries.length ? [listOfNew] : []), ...(content.labelled.length ? listsOfLabelled : [])];
let list;
let pages = []; // of entries
let page = 0;
let cards = [];
let marked; // the card that the keys act on
let isSaved = true;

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
  const isWanted = ({ row }) => (wanted ? row === wanted : isUndecided(row));
  for (const each of lists) each.button.ariaPressed = each === list;
  byId("advice").hidden = list !== listOfNew;
  byId("screenful").hidden = list !== listOfNew || !list.entries[0].row.suggested;
  byId("cards").className = list === listOfNew ? "new" : "";
  showPage(Math.max(0, pages.findIndex((entries) => entries.some(isWanted))));
  mark(cards.find(isWanted) ?? cards[0]);
}

function showPage(number) {
  page = number;
  cards = pages[page].map(({ row }) => new Card(row, inConflict.has(row), onButton));
  const sections = [];
  pages[page].forEach(({ row, heading }, place) => {
    if (place === 0 || heading !== pages[page][place - 1].heading) {
      const className = heading && inConflict.has(row) ? "conflict" : "";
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
  for (const card of cards) card.paint(decisionOf(card.row));
  const states = rows.filter((row) => !isUndecided(row)).map((row) => stateOf(row, decisionOf(row)));
  const counts = ["labelled", "changed", "dropped", "kept"].map((state) => [states.filter((each) => each === state).length, state]);
  byId("tally").textContent = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
  byId("undo").disabled = !decisions.canUndo;
  byId("unstored").hidden = decisions.areStored;
  const digit = (name, place) => element("span", {}, element("kbd", {}, place + 1), " ", name);
  byId("digits").replaceChildren(...classes().slice(0, 9).map(digit));
  paintScreenful();
}

// The marked card

// The heights between the bars.
function viewport() {
  const footer = byId("screenful");
  return [byId("toolbar").getBoundingClientRect().bottom, innerHeight - (footer.hidden ? 0 : footer.offsetHeight)];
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

function move(step) {
  const neighbour = cards[cards.indexOf(marked) + step];
  if (neighbour) return goTo(neighbour);
  if (!pages[page + step]) return;
  turn(step);
  if (step < 0) goTo(cards.at(-1));
}

function keepMarkOnScreen() {
  const visible = cards.find(isOnScreen);
  if (!visible || isOnScreen(marked)) return;
  if (marked.node.contains(document.activeElement)) visible.node.focus({ preventScroll: true });
  mark(visible);
}

// Deciding

// A class is added by giving it to a photo.
function classes() {
  const given = rows.flatMap((row) => decisionOf(row) ?? []);
  return [...new Set([...content.classes, ...given.sort()])];
}

function decide(decided) {
  decisions.make(decided.filter(([row]) => row.file !== null).map(([row, decision]) => [row.key, decision]));
  isSaved = false;
  paint();
}

// With several labels a photo, this turns one on or off.
function pick(row, name) {
  const labels = decisionOf(row) ?? classesOf(row);
  const toggled = labels.includes(name) ? labels.filter((each) => each !== name) : [...labels, name];
  decide([[row, multiLabel ? toggled : [name]]]);
}

function choose(row, byKeyboard) {
  const onPick = (name) => {
    pick(row, name);
    if (byKeyboard && !multiLabel) move(1);
  };
  chooser.open({ classes, labels: () => decisionOf(row) ?? classesOf(row), pick: onPick }, byKeyboard);
}

// Returns whether the photo has such a choice: a new one has no label to keep, and may have no suggestion.
function settle(row, action) {
  const decision = { accept: row.suggested, keep: row.labels ?? undefined, drop: null }[action];
  if (decision !== undefined) decide([[row, decision]]);
  return decision !== undefined;
}

function onButton(card, action) {
  mark(card);
  if (action === "choose") choose(card.row, false);
  else settle(card.row, action);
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

// Those made on a page of other data, about the same photos under the same labels. They are only ever offered.
function offerEarlierDecisions() {
  const earlier = new Map(decisions.elsewhere().filter(([, labels]) => (labels ?? []).every((name) => content.classes.includes(name))));
  const fitting = () => rows.filter((row) => earlier.has(row.key) && isUndecided(row) && !row.checked && row.file !== null);
  byId("earlier").hidden = fitting().length === 0;
  byId("earlier").firstChild.textContent = `You decided on ${fitting().length} of these photos in a review of other data.`;
  byId("earlier").lastChild.onclick = () => {
    decide(fitting().map((row) => [row, earlier.get(row.key)]));
    byId("earlier").hidden = true;
  };
}

// A screenful. A suggestion can be accepted with the others only once its photo has been on the screen for a moment.

const acceptable = () => cards.filter(({ row, looks }) => looks >= LOOKS_TO_SEE && isNew(row) && row.suggested && isUndecided(row));

function noteWhatIsSeen() {
  if (list !== listOfNew || document.hidden || chooser.isOpen || isEnlarged()) return;
  for (const card of cards) if (card.looks < LOOKS_TO_SEE) card.looks = isOnScreen(card) ? card.looks + 1 : 0;
  paintScreenful();
}

function paintScreenful() {
  const count = acceptable().length;
  byId("accept-seen").disabled = count === 0;
  byId("accept-seen").textContent = count ? `Accept the ${count} that you have seen` : "Accept those that you have seen";
}

function acceptSeen() {
  if (!acceptable().length) return;
  decide(acceptable().map(({ row }) => [row, row.suggested]));
  const unseen = cards.find(({ row }) => isUndecided(row));
  if (unseen) goTo(unseen);
  else turn(1);
}

// JSON Lines, with each label in a list: no name can then be taken for a formula, or for several labels.
function save() {
  decisions.refresh();
  paint();
  const hasSplits = rows.some((row) => row.split !== "train");
  const droppedLine = (file) => ({ file, label: null, review: "dropped" });
  const lineOf = (row) => {
    if (decisionOf(row) === null) return droppedLine(row.file);
    const line = { file: row.file, label: decisionOf(row) ?? row.labels };
    if (hasSplits) line.split = row.split;
    if (content.groupColumn) line[content.groupColumn] = row.group ?? null;
    return { ...line, review: row.checked || !isUndecided(row) ? "checked" : "unchecked" };
  };
  const listed = rows.filter((row) => row.file !== null && !(isNew(row) && isUndecided(row)));
  const lines = [...listed.map(lineOf), ...content.dropped.map(droppedLine)];
  download(content.manifest, lines.map((line) => `${JSON.stringify(line)}\n`).join(""));
  isSaved = true;
}

// The keys

function onCardKey(key) {
  const { row } = marked;
  if (key === "e") return marked.photo.click();
  if (row.file === null) return;
  if (key === "c") return choose(row, true);
  if (Object.hasOwn(ACTION_KEYS, key)) {
    if (settle(row, ACTION_KEYS[key])) move(1);
  } else if (key <= classes().length) {
    pick(row, classes()[key - 1]);
    if (!multiLabel) move(1);
  }
}

function onKey(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // It would press a button again and again.
  const key = event.key.toLowerCase();
  const isShifted = event.shiftKey && !/^\d$/.test(key); // Some keyboards need Shift for their digits.
  const isModified = event.ctrlKey || event.metaKey || event.altKey || isShifted;
  const isElsewhere = chooser.isOpen || isEnlarged() || event.target.closest("select, input, dialog");
  if (isModified || isElsewhere || !/^([akdcesu1-9]|arrowleft|arrowright)$/.test(key)) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return;
  if (key === "u") undo();
  else if (key === "s") acceptSeen();
  else if (marked === undefined) return;
  else if (!isOnScreen(marked)) goTo(marked);
  else if (key.startsWith("arrow")) move(key === "arrowright" ? 1 : -1);
  else onCardKey(key);
}

for (const each of lists) {
  each.button = element("button", { onclick: () => showList(each) }, `${each.title} (${each.entries.length})`);
}
byId("lists").append(...lists.map(({ button }) => button), filter.node);
byId("cards").addEventListener("focusin", ({ target }) => mark(cards.find(({ node }) => node.contains(target))));
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("accept-seen").onclick = acceptSeen;
addEventListener("keydown", onKey);
addEventListener("scroll", keepMarkOnScreen);
addEventListener("beforeunload", (event) => {
  if (!isSaved && !decisions.areStored) event.preventDefault();
});
setInterval(noteWhatIsSeen, LOOK_MILLISECONDS);
showList(lists.find(({ entries }) => entries.length));
offerEarlierDecisions();
