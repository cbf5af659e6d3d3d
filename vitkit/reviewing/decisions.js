// What was decided about each photo: its labels, or null if it is dropped. The browser keeps each under a key of its
// own, as it is made, so two tabs cannot overwrite each other's.
"use strict";

const STORAGE_PREFIX = "vitkit-review/";
const MOST_UNDO_STEPS = 200;

// A browser may refuse any use of its storage, or be full. Returns whether it worked.
function tryStorage(use) {
  try {
    use();
    return true;
  } catch {
    return false;
  }
}

class Decisions {
  #prefix;
  #texts = new Map(); // key -> decision, as JSON
  #refused = new Map(); // those that the browser did not store; undefined for one that it did not remove
  #steps = []; // each a list of [key, text before, text after]
  #hasStorage = tryStorage(() => {
    localStorage.setItem(STORAGE_PREFIX, "");
    localStorage.removeItem(STORAGE_PREFIX);
  });

  // `scope` stands for the data. `onChange` is called when another tab decides something.
  constructor(scope, onChange) {
    this.#prefix = `${STORAGE_PREFIX}${scope}/`;
    this.refresh();
    tryStorage(() => (this.#steps = JSON.parse(sessionStorage.getItem(this.#prefix)) ?? []));
    addEventListener("storage", ({ key, newValue }) => {
      if (!key?.startsWith(this.#prefix)) return;
      this.#remember(key.slice(this.#prefix.length), newValue ?? undefined);
      onChange();
    });
  }

  get areStored() {
    return this.#hasStorage && this.#refused.size === 0;
  }

  get canUndo() {
    return this.#steps.length > 0;
  }

  // Undefined if there is none.
  get(key) {
    return this.#texts.has(key) ? JSON.parse(this.#texts.get(key)) : undefined;
  }

  refresh() {
    this.#texts.clear();
    for (const [scope, key, text] of this.#everything()) if (scope === this.#prefix) this.#texts.set(key, text);
    for (const [key, text] of this.#refused) this.#remember(key, text);
  }

  // [key, decision] from the reviews of other data.
  elsewhere() {
    const others = this.#everything().filter(([scope]) => scope !== this.#prefix);
    return others.map(([, key, text]) => [key, JSON.parse(text)]);
  }

  // A list of [key, decision], which is undone as one.
  make(decided) {
    const step = decided.map(([key, decision]) => [key, this.#texts.get(key) ?? null, JSON.stringify(decision)]);
    if (step.every(([, before, after]) => before === after)) return;
    for (const [key, , after] of step) this.#store(key, after);
    this.#keepSteps([...this.#steps, step].slice(-MOST_UNDO_STEPS));
  }

  // Returns the keys of the last step. What another tab has decided since stays.
  undo() {
    const step = this.#steps.at(-1) ?? [];
    this.refresh();
    for (const [key, before, after] of step) if (this.#texts.get(key) === after) this.#store(key, before ?? undefined);
    this.#keepSteps(this.#steps.slice(0, -1));
    return step.map(([key]) => key);
  }

  #everything() {
    let entries = [];
    tryStorage(() => (entries = Object.entries(localStorage)));
    const ours = entries.filter(([name]) => name.startsWith(STORAGE_PREFIX) && name !== STORAGE_PREFIX);
    return ours.map(([name, text]) => {
      const end = name.lastIndexOf("/") + 1;
      return [name.slice(0, end), name.slice(end), text];
    });
  }

  #remember(key, text) {
    if (text === undefined) this.#texts.delete(key);
    else this.#texts.set(key, text);
  }

  #store(key, text) {
    const name = this.#prefix + key;
    const isStored = tryStorage(() => (text === undefined ? localStorage.removeItem(name) : localStorage.setItem(name, text)));
    if (isStored) this.#refused.delete(key);
    else this.#refused.set(key, text);
    this.#remember(key, text);
  }

  #keepSteps(steps) {
    this.#steps = steps;
    tryStorage(() => sessionStorage.setItem(this.#prefix, JSON.stringify(steps)));
  }
}
