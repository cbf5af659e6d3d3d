// What was decided about each photo: its labels, or null if it is dropped. The browser keeps a record of each under a
// key of its own, as it is made, so two tabs cannot overwrite each other's.
"use strict";

const STORAGE_PREFIX = "vitkit-review-2/";
const UNDATED_PREFIX = "vitkit-review/"; // Pages that stored only the labels. They cannot read a record.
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

// A file that asks for storage before Chromium has registered its opening gets one that is empty and keeps nothing, with
// no error. Reading the cookies waits until it has.
tryStorage(() => document.cookie);

// [the rest of the name, value] for all that the browser holds under a prefix.
function storedUnder(prefix) {
  let entries = [];
  tryStorage(() => (entries = Object.entries(localStorage)));
  const ours = entries.filter(([name]) => name.startsWith(prefix) && name !== prefix);
  return ours.map(([name, text]) => [name.slice(prefix.length), JSON.parse(text)]);
}

// The records whose names, `scope/key`, have that start, by the rest of the name.
function storedRecords(start = "") {
  const undated = storedUnder(UNDATED_PREFIX + start).map(([name, labels]) => [name, { labels, at: 0 }]);
  return new Map([...undated, ...storedUnder(STORAGE_PREFIX + start)]);
}

class Decisions {
  #scope;
  #prefix;
  #records; // key -> record, which has `labels` and the time `at` which they were given
  #refused = new Map(); // those that the browser did not store; null for one that it did not remove
  #steps = []; // each a list of [key, record before or null, record after]
  #hasStorage = tryStorage(() => {
    localStorage.setItem(STORAGE_PREFIX, "");
    localStorage.removeItem(STORAGE_PREFIX);
  });

  // `scope` stands for the data. `onChange` is called when another tab decides something.
  constructor(scope, onChange) {
    this.#scope = scope;
    this.#prefix = `${STORAGE_PREFIX}${scope}/`;
    this.refresh();
    tryStorage(() => (this.#steps = JSON.parse(sessionStorage.getItem(this.#prefix)) ?? []));
    addEventListener("storage", ({ key, newValue }) => {
      if (!key?.startsWith(this.#prefix)) return;
      this.#remember(key.slice(this.#prefix.length), JSON.parse(newValue));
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
    return this.#records.get(key);
  }

  refresh() {
    this.#records = storedRecords(`${this.#scope}/`);
    for (const [key, record] of this.#refused) this.#remember(key, record);
  }

  // The records of every review in this browser, oldest first, each with its `scope` and `key`.
  history() {
    const records = [...storedRecords()].map(([name, record]) => {
      const [scope, key] = name.split("/");
      return { ...record, scope, key };
    });
    return records.sort((one, other) => one.at - other.at);
  }

  // A list of [key, record], which is undone as one.
  make(decided) {
    const step = decided.map(([key, record]) => [key, this.get(key) ?? null, record]);
    if (step.every(([, before, after]) => before && sameDecision(before.labels, after.labels))) return;
    for (const [key, , after] of step) this.store(key, after);
    this.#keepSteps([...this.#steps, step].slice(-MOST_UNDO_STEPS));
  }

  // Returns the keys of the last step. What another tab has decided since stays.
  undo() {
    const step = this.#steps.at(-1) ?? [];
    this.refresh();
    for (const [key, before, after] of step) if (this.get(key)?.at === after.at) this.store(key, before);
    this.#keepSteps(this.#steps.slice(0, -1));
    return step.map(([key]) => key);
  }

  // With no step to undo. Null removes the record.
  store(key, record) {
    const name = this.#prefix + key;
    const isStored = tryStorage(() => (record ? localStorage.setItem(name, JSON.stringify(record)) : localStorage.removeItem(name)));
    if (isStored) this.#refused.delete(key);
    else this.#refused.set(key, record);
    this.#remember(key, record);
  }

  #remember(key, record) {
    if (record) this.#records.set(key, record);
    else this.#records.delete(key);
  }

  #keepSteps(steps) {
    this.#steps = steps;
    tryStorage(() => sessionStorage.setItem(this.#prefix, JSON.stringify(steps)));
  }
}
