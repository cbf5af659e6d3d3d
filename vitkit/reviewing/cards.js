// A photo's card. Its row has `labels` of null if the photo is new, and its decision is undefined until one is made.
"use strict";

const isNew = (row) => row.labels === null;
const joined = (labels) => labels.join(" + ") || "(no label)";
const sameLabels = (some, others) => some.length === others.length && some.every((name) => others.includes(name));

function stateOf(row, decision) {
  if (decision === undefined) return row.checked ? "kept" : "";
  if (decision === null) return "dropped";
  if (isNew(row)) return "labelled";
  return sameLabels(decision, row.labels) ? "kept" : "changed";
}

// The file itself, if the page is still beside it. Other formats may not look in a browser as they do to the model.
function sharperCopy(row) {
  if (!content.isBesidePage || location.protocol !== "file:" || !/\.(jpe?g|webp)$/i.test(row.file)) return row.picture;
  const image = element("img", { src: row.file.toWellFormed().split("/").map(encodeURIComponent).join("/") });
  return image.decode().then(() => image.src, () => row.picture);
}

class Card {
  #buttons = {};
  #outcome = element("span");
  looks = 0; // how many times in a row it was found on the screen

  // `onAction` gets the card, and "accept", "keep", "drop" or "choose".
  constructor(row, isInConflict, onAction) {
    const name = row.file ?? row.name;
    const button = (action, text) => {
      // The second half of a double click in the list of classes falls on whatever lies under it.
      const onclick = ({ detail }) => detail > 1 || onAction(this, action);
      this.#buttons[action] = element("button", { onclick }, text);
      this.#buttons[action].dataset.action = action;
      return this.#buttons[action];
    };
    this.row = row;
    this.photo = photo(row.picture, name, () => sharperCopy(row));
    this.node = element("figure", { className: "card", tabIndex: -1 }, this.photo);
    if (isNew(row)) {
      this.node.append(element("div", { className: "row" }, button("choose", ""), button("drop", "Drop")));
      return;
    }
    const isDisputed = !sameLabels(row.suggested, row.labels);
    const chance = element("small", {}, ` (${Math.round(100 * row.chanceWrong)}% that the label is wrong)`);
    const doubt = element("span", {}, element("br"), "Looks like ", element("b", {}, joined(row.suggested)), chance);
    const buttons = [isDisputed && button("accept", "Accept"), button("keep", "Keep"), button("drop", "Drop"), button("choose", "Other")];
    if (isInConflict) this.node.append(element("div", { className: "status error" }, "Conflict"));
    this.node.append(
      element("small", { className: "name" }, name),
      element("p", {}, "Labelled ", element("b", {}, joined(row.labels)), this.#outcome, isDisputed && doubt),
      element("div", { className: "row", hidden: row.file === null }, ...buttons),
    );
  }

  paint(decision) {
    const { row } = this;
    const state = stateOf(row, decision);
    for (const each of ["kept", "changed", "labelled", "dropped"]) this.node.classList.toggle(each, each === state);
    const isSuggested = state === "changed" && sameLabels(decision, row.suggested);
    const pressed = { accept: isSuggested, keep: state === "kept", drop: state === "dropped" };
    for (const [action, isPressed] of Object.entries(pressed)) if (this.#buttons[action]) this.#buttons[action].ariaPressed = isPressed;
    this.#outcome.replaceChildren(...(state === "changed" ? [", now ", element("b", {}, joined(decision))] : []));
    if (!isNew(row)) return;
    const unsettled = row.suggested ? `${joined(row.suggested)}?` : "Choose";
    this.#buttons.choose.textContent = printable(decision ? joined(decision) : unsettled);
  }
}
