// Decisions from the reviews of other data, about photos that this page has too.
"use strict";

const rowsByKey = new Map(rows.map((row) => [row.key, row]));

// Paths start at the page, which may have been written somewhere else.
function isSameFile(one, other) {
  const [first, second] = [one, other].map((file) => `/${file.replace(/^(\.\.\/)+/, "")}`);
  return first.endsWith(second) || second.endsWith(first);
}

// An undated record has only its labels, so the row says it.
const hasLostCopies = (record, row) => (record.copies ? record.copies > copiesOf.get(row.photo).length : "formerCopies" in row);

// The key only numbers identical files, so it leads to another once one of them has gone.
function rowOf(record) {
  const byKey = rowsByKey.get(record.key);
  const copies = copiesOf.get(record.photo) ?? [];
  const sameFile = copies.find(({ file }) => file !== null && isSameFile(file, record.file));
  const likeliest = byKey ?? (copies.length === 1 ? copies[0] : undefined);
  return sameFile ?? (likeliest && record.labels === null && hasLostCopies(record, likeliest) ? undefined : likeliest);
}

// By row, the oldest first.
function historiesOfRows() {
  const history = decisions.history();
  const digitsOf = storedDigits();
  const scopesOfTask = new Set();
  for (const [scope, records] of Map.groupBy(history, (record) => record.scope)) {
    const names = digitsOf.get(scope) ?? new Set(records.flatMap(({ labels }) => labels ?? []));
    if (isSameTask([...names].filter(Boolean))) scopesOfTask.add(scope);
  }
  const fits = ({ labels, scope }, row) => {
    if (!multiLabel && labels && labels.length !== 1) return false;
    return !isNew(row) || scopesOfTask.has(scope) || labels?.every((name) => content.classes.includes(name));
  };
  return Map.groupBy(history, (record) => {
    const row = rowOf(record);
    return row && fits(record, row) ? row : undefined;
  });
}

// A decision counts if it was made under the labels that the photo has here, or that such a decision gave it.
function newest(row, history) {
  const held = [row.labels];
  const counting = [];
  for (const record of history) {
    if (record.key !== row.key && !held.some((labels) => sameDecision(labels, record.from))) continue;
    counting.push(record);
    if (record.labels !== null) held.push(record.labels);
  }
  const last = counting.at(-1);
  const isClear = counting.every(({ at, labels }) => at < last.at || sameDecision(labels, last.labels));
  return isClear ? last : undefined; // Of undated ones that differ, any could be the newer.
}

// By row, the newest record where it is newer than this page's own, and differs.
function newerRecords() {
  const histories = historiesOfRows();
  const newer = new Map();
  for (const row of rows.filter(({ file }) => file !== null)) {
    const saved = "saved" in row ? { labels: row.saved, at: 0 } : undefined; // for a browser that knows nothing
    const record = histories.has(row) ? newest(row, histories.get(row)) : saved;
    const isNewer = record && record.at > (decisions.get(row.key)?.at ?? -1);
    if (isNewer && !sameDecision(record.labels, decisionOf(row))) newer.set(row, record);
  }
  return newer;
}

// What was decided here, and then otherwise in a review of its manifest, or one that is in the manifest by now.
// The change stands without asking.
function applyRevisions() {
  for (const [row, { labels, at, checked }] of newerRecords()) {
    const isInManifest = [row.given, row.saved].some((decision) => sameDecision(decision, labels));
    if (decisions.get(row.key) && (checked || isInManifest)) decisions.store(row.key, recordOf(row, labels, at));
  }
}

// [row, record]. What a manifest has settled stays, and so does the last copy of a photo that had several.
function offers() {
  const newer = newerRecords();
  const willBeDropped = (row) => (newer.has(row) ? newer.get(row).labels : decisionOf(row)) === null;
  const dropsLastCopy = (row, record) => hasLostCopies(record, row) && copiesOf.get(row.photo).every(willBeDropped);
  return [...newer].filter(([row, record]) => !row.checked && !("given" in row) && !dropsLastCopy(row, record));
}

function offerEarlierDecisions() {
  const count = offers().length;
  byId("earlier").hidden = count === 0;
  byId("earlier").firstChild.textContent = `You decided on ${photos(count)} in another review.`;
  byId("earlier").lastChild.onclick = () => {
    decide(offers().map(([row, { labels, at }]) => [row, labels, at]));
    byId("earlier").hidden = true;
  };
}

// Labels that were given for this set, to photos that are neither on this page nor carried by it.
function warnOfLabelsLeftOut() {
  const droppedFiles = new Set(content.dropped);
  const isLeftOut = ({ scope, labels, from, photo, file }) =>
    scope === content.scope && labels && from === null && !copiesOf.has(photo) && !droppedFiles.has(file);
  const leftOut = decisions.history().filter(isLeftOut);
  byId("left-out").hidden = leftOut.length === 0;
  if (leftOut.length) {
    byId("left-out").firstChild.textContent = printable(
      `The manifest will lack ${photos(leftOut.length)} that you labelled, such as ${leftOut[0].file}.`,
    );
  }
}
