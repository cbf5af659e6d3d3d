// Several cards of the page that is shown, to be given one decision.
"use strict";

const selected = new Set();
let lastSelected; // where a range starts

const selectedCards = () => cards.filter((card) => selected.has(card));

function select(card, isRange = false) {
  const ends = [selected.has(lastSelected) ? lastSelected : card, card].map((each) => cards.indexOf(each));
  const range = isRange ? cards.slice(Math.min(...ends), Math.max(...ends) + 1) : [card];
  if (!isRange && selected.has(card)) selected.delete(card);
  else for (const each of range) if (each.row.file !== null) selected.add(each);
  lastSelected = card;
  paint();
}

function clearSelection() {
  selected.clear();
  paint();
}

// Once there is a selection, or with Shift or Ctrl, the whole photo does as its box does, and is not enlarged.
function selectByClick(event) {
  const isModified = event.shiftKey || event.ctrlKey || event.metaKey;
  const isOnPhoto = event.detail > 0 && event.target.closest(".photo"); // The key E enlarges with a click of no detail.
  if (!event.target.matches(".tick input") && !(isOnPhoto && (selected.size || isModified))) return;
  event.stopPropagation();
  select(cardOf(event.target), event.shiftKey);
}

function paintSelection() {
  byId("selection").hidden = selected.size === 0;
  if (selected.size === 0) return;
  const targets = selectedCards();
  const button = (name) => {
    const ariaPressed = multiLabel ? sharedLabels(targets).includes(name) : null;
    const onclick = onSingleClick(() => pick(targets, name, false));
    return element("button", { ariaPressed, onclick }, digitOf(name), " ", name);
  };
  byId("selected").textContent = `${selected.size} selected`;
  byId("selection").querySelector(".choices").replaceChildren(...classes().map(button));
}
