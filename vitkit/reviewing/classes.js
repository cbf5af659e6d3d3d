// The classes, and their digit keys. A class keeps its digit when others are added, and from one round to the next.
"use strict";

const DIGITS_PREFIX = "vitkit-review-digits/";
const DIGIT_COUNT = 9;

// Whether a review with those classes had this one's task. The same photos may also be sorted by something else.
function isSameTask(names) {
  const shared = names.filter((name) => content.classes.includes(name));
  return 2 * shared.length >= Math.min(names.length, content.classes.length);
}

// By scope, the oldest first: the class of each digit, or null.
function storedDigits() {
  const stored = storedUnder(DIGITS_PREFIX).sort(([, one], [, other]) => one.at - other.at);
  return new Map(stored.map(([scope, { digits }]) => [scope, digits]));
}

// Those of `--classes` come first, as they were typed.
function ownDigits() {
  const stored = (storedDigits().get(content.scope) ?? []).map((name) => (content.named.includes(name) ? null : name));
  return Array.from({ length: DIGIT_COUNT }, (_, place) => content.named[place] ?? stored[place] ?? null);
}

const lastReviewsDigits = [...storedDigits().values()].findLast((names) => isSameTask(names.filter(Boolean))) ?? [];
let digits = ownDigits();

const digitOf = (name) => digits.includes(name) && element("kbd", {}, digits.indexOf(name) + 1);

// A class is added by giving it to a photo.
function classes() {
  const given = rows.flatMap((row) => decisionOf(row) ?? []);
  return [...new Set([...digits.filter(Boolean), ...content.classes, ...given])];
}

function giveFreeDigits() {
  const waiting = new Set(classes().filter((name) => !digits.includes(name)));
  const taken = (name) => (waiting.delete(name) ? name : null);
  digits = digits.map((name, place) => name ?? taken(lastReviewsDigits[place]));
  digits = digits.map((name) => name ?? taken([...waiting][0]));
  tryStorage(() => localStorage.setItem(DIGITS_PREFIX + content.scope, JSON.stringify({ digits, at: Date.now() })));
}

addEventListener("storage", ({ key }) => {
  if (key !== DIGITS_PREFIX + content.scope) return;
  digits = ownDigits();
  paint();
});
