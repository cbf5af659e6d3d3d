// The lists of photos that the page offers. An entry is a row, and the heading that it stands under.
"use strict";

const entriesOf = (indices, heading) => indices.map((index) => ({ row: rows[index], heading }));
const conflictHeading = (number) => `Conflict ${number + 1}: one photo under different labels`;

function labelsToCheck() {
  const others = content.toCheck.filter((index) => !conflictOf.has(rows[index]));
  const isDoubtful = (index) => rows[index].chanceWrong > content.doubtful;
  return [
    ...content.conflicts.flatMap((group, number) => entriesOf(group, conflictHeading(number))),
    ...entriesOf(others.filter(isDoubtful), "Probably wrong"),
    ...entriesOf(others.filter((index) => !isDoubtful(index)), "Wrong, or only hard"),
  ];
}

function nearDuplicates() {
  const heading = (number) => (number < content.conflicts.length ? conflictHeading(number) : `Group ${number + 1}`);
  return content.duplicates.flatMap((group, number) => entriesOf(group, heading(number)));
}

function photosToLabel() {
  const heading = ({ suggested }) => (suggested ? joined(suggested) : "No suggestion");
  return content.toLabel.map((index) => ({ row: rows[index], heading: heading(rows[index]) }));
}

const listOfNew = { title: "Photos to label", entries: photosToLabel() };
const listsOfLabelled = [
  { title: "Labels to check", entries: labelsToCheck() },
  { title: "Near-duplicates", entries: nearDuplicates() },
  { title: "Outliers", entries: entriesOf(content.outliers) },
  { title: "All images", entries: entriesOf(content.labelled) },
];
const lists = [...(listOfNew.entries.length ? [listOfNew] : []), ...(content.labelled.length ? listsOfLabelled : [])];
