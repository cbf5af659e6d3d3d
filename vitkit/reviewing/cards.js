// A photo's card.
"use strict";

// The second half of a double click falls on whatever has taken the place of the first one's button.
const onSingleClick = (act) => (event) => event.detail > 1 || act();

// The file itself, if the page is still beside it. Other formats may not look in a browser as they do to the model.
function sharperCopy(row) {
  if (!content.isBesidePage || location.protocol !== "file:" || !/\.(jpe?g|webp)$/i.test(row.file)) return row.picture;
  const image = element("img", { src: row.file.toWellFormed().split("/").map(encodeURIComponent).join("/") });
  return image.decode().then(() => image.src, () => row.picture);
}

class Card {
  #buttons = {};
  #outcome = element("span");
  #conflict = element("div");
  #box = element("input", { type: "checkbox", ariaLabel: "Select" });
  looks = 0; // how many times in a row it was found on the screen

  // `onAction` gets the card, and "accept", "keep", "drop", "choose" or "alternative".
  constructor(row, onAction) {
    const name = row.file ?? row.name;
    const button = (action, text) => {
      this.#buttons[action] = element("button", { onclick: onSingleClick(() => onAction(this, action)) }, text);
      this.#buttons[action].dataset.action = action;
      return this.#buttons[action];
    };
    this.row = row;
    this.photo = photo(row.picture, name, () => sharperCopy(row));
    const tick = element("label", { className: "tick", title: "Select", hidden: row.file === null }, this.#box);
    this.node = element("figure", { className: "card", tabIndex: -1 }, this.photo, tick);
    if (isNew(row)) {
      this.node.append(element("div", { className: "row" }, button("choose", ""), button("drop", "Drop")));
      if (row.runnerUp) this.node.append(button("alternative", ""));
      return;
    }
    const isDisputed = !sameLabels(row.suggested, row.labels);
    const chance = element("small", {}, ` (${Math.round(100 * row.chanceWrong)}% that the label is wrong)`);
    const doubt = element("span", {}, element("br"), "Looks like ", element("b", {}, joined(row.suggested)), chance);
    const buttons = [isDisputed && button("accept", "Accept"), button("keep", "Keep"), button("drop", "Drop"), button("choose", "Other")];
    if (conflictOf.has(row)) this.node.append(this.#conflict);
    this.node.append(
      element("small", { className: "name" }, name),
      element("p", {}, "Labelled ", element("b", {}, joined(row.labels)), this.#outcome, isDisputed && doubt),
      element("div", { className: "row", hidden: row.file === null }, ...buttons),
    );
  }

  paint(isSelected) {
    const { row } = this;
    const [decision, state] = [decisionOf(row), stateOf(row)];
    this.#box.checked = isSelected;
    this.#conflict.className = isInOpenConflict(row) ? "status error" : "status sure";
    this.#conflict.textContent = isInOpenConflict(row) ? "Conflict" : "Settled";
    for (const each of ["kept", "changed", "labelled", "dropped"]) this.node.classList.toggle(each, each === state);
    const isSuggested = state === "changed" && sameLabels(decision, row.suggested);
    const pressed = { accept: isSuggested, keep: state === "kept", drop: state === "dropped" };
    for (const [action, isPressed] of Object.entries(pressed)) if (this.#buttons[action]) this.#buttons[action].ariaPressed = isPressed;
    this.#outcome.replaceChildren(...(state === "changed" ? [", now ", element("b", {}, joined(decision))] : []));
    if (!isNew(row)) return;
    const unsettled = row.suggested ? `${joined(row.suggested)}?` : "Choose";
    this.#buttons.choose.textContent = printable(decision ? joined(decision) : unsettled);
    if (row.runnerUp) this.#buttons.alternative.textContent = printable(`or ${this.alternative}`);
  }

  // The likeliest class but for the one that the card shows.
  get alternative() {
    const { suggested, runnerUp } = this.row;
    return decisionOf(this.row)?.includes(runnerUp) ? suggested[0] : runnerUp;
  }
}
