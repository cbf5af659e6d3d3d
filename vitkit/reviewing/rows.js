// The photos, and what is decided about them. A row has `labels` of null if the photo is new.
// Its decision is a list of labels, null if it is dropped, or undefined until one is made.
"use strict";

const { rows, multiLabel } = content;
const copiesOf = Map.groupBy(rows, (row) => row.photo);
const decisions = new Decisions(content.scope, () => paint());

const isNew = (row) => row.labels === null;
const joined = (labels) => labels.join(" + ") || "(no label)";
const sameLabels = (some, others) => some.length === others.length && some.every((name) => others.includes(name));
const sameDecision = (one, other) => (one && other ? sameLabels(one, other) : one === other);

// A new photo may have been `given` a decision by the manifest that this page's will replace.
function decisionOf(row) {
  const record = decisions.get(row.key);
  return record ? record.labels : row.given;
}

const isUndecided = (row) => decisionOf(row) === undefined;

// Beside the decision, it has what a review of other data needs to take it over.
function recordOf(row, labels, at = Date.now()) {
  const { photo, file, checked } = row;
  return { labels, at, photo, file, checked, from: row.labels, copies: copiesOf.get(photo).length };
}

function stateOf(row) {
  const decision = decisionOf(row);
  if (decision === undefined) return row.checked ? "kept" : "";
  if (decision === null) return "dropped";
  if (isNew(row)) return "labelled";
  return sameLabels(decision, row.labels) ? "kept" : "changed";
}

const conflictOf = new Map(
  content.conflicts.map((group) => group.map((index) => rows[index])).flatMap((group) => group.map((row) => [row, group])),
);

// It lasts until the copies that stay have the same labels.
function isInOpenConflict(row) {
  if (!conflictOf.has(row) || decisionOf(row) === null) return false;
  const labelsOf = (each) => decisionOf(each) ?? each.labels;
  return conflictOf.get(row).some((other) => decisionOf(other) !== null && !sameLabels(labelsOf(other), labelsOf(row)));
}

const isLeft = (row) => stateOf(row) === "" || isInOpenConflict(row);
