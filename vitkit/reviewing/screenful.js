// A screenful of new photos. A suggestion is accepted with the others only once its photo has been on the screen.
"use strict";

const LOOK_MILLISECONDS = 200;
const LOOKS_TO_SEE = 3;

const isScreenfulDone = () => cards.every(({ row }) => !isUndecided(row));
const acceptable = () => cards.filter(({ row, looks }) => looks >= LOOKS_TO_SEE && row.suggested && isUndecided(row));

// Photos are selected since their suggestions are wrong, so a selection must be settled first.
const canFinishScreenful = () => list === listOfNew && selected.size === 0;

function noteWhatIsSeen() {
  if (list !== listOfNew || document.hidden || chooser.isOpen || isEnlarged()) return;
  for (const card of cards) if (card.looks < LOOKS_TO_SEE) card.looks = isOnScreen(card) ? card.looks + 1 : 0;
  paintScreenful();
}

function paintScreenful() {
  const count = acceptable().length;
  const canTurn = isScreenfulDone() && page < pages.length - 1;
  const accepting = count ? `Accept the ${count} that you have seen` : "Accept those that you have seen";
  byId("screenful").hidden = !canFinishScreenful() || !(canTurn || cards[0].row.suggested);
  byId("accept-seen").disabled = !canTurn && count === 0;
  byId("accept-seen").textContent = canTurn ? "Next screenful" : accepting;
}

function finishScreenful() {
  if (!canFinishScreenful() || !(acceptable().length || isScreenfulDone())) return;
  decide(acceptable().map(({ row }) => [row, row.suggested]));
  const unseen = cards.find(({ row }) => isUndecided(row));
  if (unseen) goTo(unseen);
  else turn(1);
}
