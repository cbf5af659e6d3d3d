// The keys. They are the photos' wherever the focus is, unless a dialog is open.
"use strict";

const ACTION_KEYS = { a: "accept", k: "keep", d: "drop", c: "choose" };
const PAGE_KEYS = /^([akdcesux1-9]|arrowleft|arrowright|escape)$/;
const STEPS = { arrowleft: -1, arrowright: 1 };
let isSteppingThroughFilter = false; // with the keys ↑ and ↓, which need the focus to stay there

function onFilter() {
  showList(list);
  if (!isSteppingThroughFilter) marked?.node.focus({ preventScroll: true });
}

function decideByKey(targets, key) {
  if (Object.hasOwn(ACTION_KEYS, key)) act(targets, ACTION_KEYS[key], true);
  else if (digits[key - 1]) pick(targets, digits[key - 1], true);
}

function onCardKey(key) {
  if (key in STEPS) move(STEPS[key], list !== listOfNew || isScreenfulDone());
  else if (key === "e") marked.photo.click();
  else if (key === "x") select(marked);
  else if (marked.row.file !== null) decideByKey([marked], key);
}

function onKey(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault(); // It would press a button again and again.
  const key = event.key.toLowerCase();
  const isInFilter = filter.node.contains(event.target);
  isSteppingThroughFilter = isInFilter && !event.altKey && /^arrow(up|down)$/.test(key);
  const isShifted = event.shiftKey && !/^\d$/.test(key); // Some keyboards need Shift for their digits.
  const isModified = event.ctrlKey || event.metaKey || event.altKey || isShifted;
  const isInDialog = chooser.isOpen || isEnlarged() || event.target.closest("dialog");
  if (isModified || isInDialog || !PAGE_KEYS.test(key)) return;
  event.preventDefault();
  if (isInFilter) marked?.node.focus({ preventScroll: true });
  if (event.repeat && !(key in STEPS)) return;
  if (key === "u") undo();
  else if (key === "s") finishScreenful();
  else if (key === "escape") clearSelection();
  else if (selected.size && /^[akdc1-9]$/.test(key)) decideByKey(selectedCards(), key);
  else if (marked === undefined) return;
  else if (!isOnScreen(marked)) goTo(marked);
  else onCardKey(key);
}
