// JSON Lines, with each label in a list: no name can then be taken for a formula, or for several labels.
"use strict";

function manifestText() {
  const hasSplits = rows.some((row) => row.split !== "train");
  const droppedLine = (file) => ({ file, label: null, review: "dropped" });
  const lineOf = (row) => {
    if (decisionOf(row) === null) return droppedLine(row.file);
    if (isNew(row) && isUndecided(row)) return { file: row.file, label: null, review: "unlabelled" };
    const line = { file: row.file, label: decisionOf(row) ?? row.labels };
    if (hasSplits) line.split = row.split;
    if (content.groupColumn) line[content.groupColumn] = row.group ?? null;
    return { ...line, review: row.checked || !isUndecided(row) ? "checked" : "unchecked" };
  };
  const listed = rows.filter((row) => row.file !== null);
  const lines = [...listed.map(lineOf), ...content.dropped.map(droppedLine)];
  return lines.map((line) => `${JSON.stringify(line)}\n`).join("");
}
