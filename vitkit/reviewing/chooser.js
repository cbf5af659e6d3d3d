// The list of classes. It is made of buttons, so moving through it chooses nothing.
"use strict";

// As `train` would take them for one class.
const folded = (name) => name.normalize("NFKC").toLowerCase().replace(/[\s_]+|(?<=[\p{L}\p{N}])-(?=[\p{L}\p{N}])/gu, " ").trim();

class Chooser {
  #dialog = document.getElementById("chooser");
  #input = this.#dialog.querySelector("input");
  #choices = this.#dialog.querySelector(".choices");
  #subject;

  constructor() {
    this.#input.oninput = () => this.#show();
    this.#dialog.onkeydown = (event) => this.#onKey(event);
    this.#dialog.querySelector(".close").onclick = () => this.#dialog.close();
  }

  get isOpen() {
    return this.#dialog.open;
  }

  // The subject has `classes()`, `labels()` and `pick(name)`. Only a keyboard starts in the field: a phone's would
  // cover the list.
  open(subject, byKeyboard) {
    this.#subject = subject;
    this.#input.value = "";
    this.#show();
    this.#dialog.querySelector(".close").autofocus = !byKeyboard;
    this.#dialog.showModal();
  }

  #matches() {
    const typed = folded(this.#input.value);
    const rank = (name) => (folded(name) === typed ? 0 : folded(name).startsWith(typed) ? 1 : 2);
    const matches = this.#subject.classes().filter((name) => folded(name).includes(typed));
    return matches.sort((first, second) => rank(first) - rank(second));
  }

  #show() {
    const [matches, labels] = [this.#matches(), this.#subject.labels()];
    const button = (name, text) => element("button", { ariaPressed: labels.includes(name), onclick: () => this.#pick(name) }, text);
    const typed = this.#input.value.normalize("NFC").replace(/\s+/g, " ").trim();
    const isNewName = folded(typed) !== "" && !matches.some((name) => folded(name) === folded(typed));
    this.#choices.replaceChildren(...matches.map((name) => button(name, name)));
    if (isNewName) this.#choices.append(button(typed, `Add the class “${typed}”`));
  }

  #pick(name) {
    if (!content.multiLabel) this.#dialog.close();
    this.#subject.pick(name);
    if (!content.multiLabel) return;
    const wasTyping = document.activeElement === this.#input;
    this.#input.value = "";
    this.#show();
    if (!wasTyping) this.#choices.children[this.#matches().indexOf(name)]?.focus();
  }

  #onKey(event) {
    const stops = [this.#input, ...this.#choices.children];
    const isTyping = event.target === this.#input;
    const step = { ArrowDown: 1, ArrowUp: -1, ArrowRight: isTyping ? 0 : 1, ArrowLeft: isTyping ? 0 : -1 }[event.key];
    if (step) stops[stops.indexOf(event.target) + step]?.focus();
    else if (event.key !== "Enter" || !isTyping || event.isComposing) return;
    else if (event.repeat) event.preventDefault();
    else if (this.#input.value.trim() === "") this.#dialog.close();
    else if (this.#matches().length) this.#pick(this.#matches()[0]);
    else stops.at(-1).focus(); // A slip of the finger must not add a class.
    event.preventDefault();
  }
}
