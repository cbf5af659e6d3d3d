// The page for trying a model. What answers is the `backend` given to `startPage`:
//
//   concurrency                  how many photos to ask about at a time
//   answer(file)                 a line of `vitkit predict --json`, with every label. If it throws, the work pauses.
//   ready, onProgress(callback)  optional: a promise to wait for, and text to show meanwhile
//   preview(file)                optional: a URL, for a photo that the browser cannot show
//   explain(file, label)         optional: the URL of a heat map
"use strict";

const CARDS_PER_PAGE = 48;
const MOST_GUESSES = 20;
const REDRAW_MILLISECONDS = 100;
const STATUS_NAMES = { sure: "Sure", unsure: "Unsure", unknown: "Unknown", error: "Not read" };

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const statusOf = ({ record }) => (record?.error ? "error" : record?.status);
const classesOf = ({ record }) => (record ? labelsThatApply(record, content.multi_label) : []);

// A model may have thousands of labels.
function shortened(record) {
  const count = Math.max(MOST_GUESSES, labelsThatApply({ predictions: record.predictions }, content.multi_label).length);
  return { ...record, predictions: record.predictions?.slice(0, count) };
}

// Photos, each { file, name, record }, and the asking about those that have no record yet.
class Work {
  batches = [];
  isPaused = false;
  #waiting = [];
  #asking = 0;

  constructor(backend, onChange, onFault) {
    Object.assign(this, { backend, onChange, onFault });
  }

  add(photos) {
    this.batches.push(photos);
    this.#waiting = this.#waiting.concat(photos);
    this.resume();
  }

  pause() {
    this.isPaused = true;
    this.onChange();
  }

  resume() {
    this.isPaused = false;
    while (this.#waiting.length && this.#asking < this.backend.concurrency) this.#askInTurn();
    this.onChange();
  }

  async #askInTurn() {
    this.#asking += 1;
    while (this.#waiting.length && !this.isPaused) {
      const photo = this.#waiting.shift();
      try {
        await this.backend.ready;
        photo.record = shortened(await this.backend.answer(photo.file));
      } catch (error) {
        this.#waiting.unshift(photo);
        this.isPaused = true;
        this.onFault(error.message);
      }
      this.onChange();
    }
    this.#asking -= 1;
  }
}

// The rows of `vitkit predict --csv`.
function tableOf(photos) {
  const columns = ["path", "rank", "label", "score", "error"];
  if (content.can_abstain) columns.push("status");
  if (content.multi_label) columns.push("applies");
  if (content.has_interval) columns.push("value", "low", "high");
  const rows = photos.flatMap(({ name: path, record: { predictions, status, error } }) => {
    if (error) return { path, error };
    const applying = labelsThatApply({ predictions }, content.multi_label).length;
    return predictions.slice(0, Math.max(content.top_k, applying)).map(({ label, score, value, interval: [low, high] = [] }, index) => {
      const applies = index < applying ? "True" : "False";
      return { path, rank: index + 1, label, score: Number(score.toPrecision(6)), status, applies, value, low, high };
    });
  });
  return [columns, ...rows.map((row) => columns.map((column) => row[column]))];
}

// One photo on the screen. Only those of the present page have one, so any number of photos stay light.
class Card {
  static #lastPreview = Promise.resolve();
  node = element("figure", { className: "card" });
  #urls = [];
  #drawn = null;

  constructor(photo, backend) {
    Object.assign(this, { photo, backend });
  }

  draw() {
    const { name, record } = this.photo;
    if (record === this.#drawn) return;
    this.#drawn = record;
    const caption = element("figcaption", {}, name);
    if (!record) this.node.replaceChildren(element("div", { className: "blank" }, "Waiting"), caption);
    else if (record.error) this.node.replaceChildren(caption, answer(record));
    else this.node.replaceChildren(this.#picture(), caption, answer(record, content.multi_label), this.#questions());
  }

  remove() {
    this.node.remove();
    this.#urls.forEach((url) => URL.revokeObjectURL(url));
  }

  #kept(url) {
    this.#urls.push(url);
    return url;
  }

  #picture() {
    const { file, name } = this.photo;
    const picture = photo(this.#kept(URL.createObjectURL(file)), name);
    const preview = async () => {
      if (!this.node.isConnected) return;
      const url = await this.backend.preview?.(file).catch(() => null);
      picture.replaceWith(url ? photo(this.#kept(url), name) : element("div", { className: "blank" }, "No preview"));
    };
    // One at a time, to leave the backend free for answers.
    picture.querySelector("img").onerror = () => (Card.#lastPreview = Card.#lastPreview.then(preview));
    return picture;
  }

  #questions() {
    const { file, name } = this.photo;
    const row = element("div", { className: "row" });
    for (const label of this.backend.explain ? classesOf(this.photo) : []) {
      const question = content.has_patch_scores ? "Show the map" : `Why ${label}?`;
      const meaning = content.has_patch_scores ? "look most like a defect" : `did most to raise the score of ${label}`;
      const button = element("button", { type: "button" }, question);
      button.onclick = async () => {
        if (button.ariaBusy === "true") return;
        Object.assign(button, { ariaBusy: "true", textContent: "Drawing…" });
        try {
          const url = this.#kept(await this.backend.explain(file, label));
          enlarge(url, `${name}: the brightest parts ${meaning}.`);
        } catch (error) {
          showFault(`No heat map for ${name}: ${error.message}`);
        }
        Object.assign(button, { ariaBusy: "false", textContent: printable(question) });
      };
      row.append(button);
    }
    return row;
  }
}

// The cards that the filters and the pager choose, the latest batch first.
class Gallery {
  #cards = new Map();
  #page = 0;
  #awaited = null; // the first photo of the latest batch, until it has its answer
  #classFilter = new ClassFilter(() => this.turnTo(0));

  constructor(work) {
    this.work = work;
    const statuses = content.can_abstain ? Object.keys(STATUS_NAMES) : ["error"];
    byId("status").append(new Option("All", ""), ...statuses.map((status) => new Option("", status)));
    byId("status").onchange = () => this.turnTo(0);
    byId("filters").addEventListener("focusout", () => this.draw());
    byId("filters").prepend(this.#classFilter.node);
    for (const [id, step] of [["earlier", -1], ["later", 1]]) {
      byId(id).onclick = () => {
        this.turnTo(this.#page + step);
        byId("results").scrollIntoView();
        byId("answers").querySelector("button")?.focus({ preventScroll: true });
      };
    }
  }

  // On a small screen, the cards start below its edge.
  showLatest() {
    this.#classFilter.chosen = null;
    byId("status").value = "";
    this.turnTo(0);
    [this.#awaited] = this.work.batches.at(-1);
    this.#cards.get(this.#awaited).node.scrollIntoView({ block: "nearest" });
  }

  turnTo(page) {
    this.#page = page;
    this.draw();
  }

  draw() {
    const photos = [...this.work.batches].reverse().flat();
    // A list that is in use would change under the user's hand.
    const isInUse = byId("filters").querySelector("select:focus") !== null;
    if (!isInUse || this.work.isPaused || photos.every(({ record }) => record)) this.#drawFilters(photos);
    const [name, status] = [this.#classFilter.chosen, byId("status").value];
    const ofClass = name === null ? photos : photos.filter((each) => classesOf(each).includes(name));
    const matching = status ? ofClass.filter((each) => statusOf(each) === status) : ofClass;
    const start = this.#page * CARDS_PER_PAGE;
    const shown = matching.slice(start, start + CARDS_PER_PAGE);
    this.#drawCards(shown);
    byId("no-match").hidden = matching.length > 0;
    byId("pager").hidden = matching.length <= CARDS_PER_PAGE;
    byId("place").textContent = `${start + 1} to ${start + shown.length} of ${matching.length}`;
    byId("earlier").disabled = start === 0;
    byId("later").disabled = start + CARDS_PER_PAGE >= matching.length;
    if (this.#awaited?.record) this.#showAwaitedAnswer();
  }

  // Its card has grown. A user who has scrolled away from it meanwhile is left there.
  #showAwaitedAnswer() {
    const node = this.#cards.get(this.#awaited)?.node;
    const box = node?.getBoundingClientRect();
    if (box && box.top < innerHeight && box.bottom > 0) node.scrollIntoView({ block: "nearest" });
    this.#awaited = null;
  }

  #drawFilters(photos) {
    const counts = new Map(content.labels.map((label) => [label, 0]));
    for (const label of photos.flatMap(classesOf)) counts.set(label, counts.get(label) + 1);
    this.#classFilter.show(new Map([...counts].filter(([, count]) => count > 0)));
    for (const option of [...byId("status").options].slice(1)) {
      const count = photos.filter((each) => statusOf(each) === option.value).length;
      option.text = `${STATUS_NAMES[option.value]} (${count})`;
    }
  }

  // A card that stays is not moved, so that it keeps the focus.
  #drawCards(photos) {
    for (const [photo, card] of this.#cards) {
      if (photos.includes(photo)) continue;
      card.remove();
      this.#cards.delete(photo);
    }
    photos.forEach((photo, place) => {
      if (!this.#cards.has(photo)) {
        this.#cards.set(photo, new Card(photo, this.work.backend));
        byId("answers").insertBefore(this.#cards.get(photo).node, byId("answers").children[place] ?? null);
      }
      this.#cards.get(photo).draw();
    });
  }
}

function showFault(message) {
  Object.assign(byId("fault"), { textContent: printable(message), hidden: !message });
  if (message) byId("fault").scrollIntoView({ block: "nearest" });
}

function showPassedOver(names) {
  const more = names.length > 5 ? ` and ${names.length - 5} more` : "";
  const kind = names.length === 1 ? "that is not an image" : "that are not images";
  const text = `Passed over ${counted(names.length, "file")} ${kind}: ${names.slice(0, 5).join(", ")}${more}.`;
  Object.assign(byId("passed-over"), { textContent: printable(text), hidden: !names.length });
}

function showProgress(work) {
  const photos = work.batches.flat();
  const done = photos.filter(({ record }) => record).length;
  const left = photos.length - done;
  const unread = photos.filter((each) => statusOf(each) === "error").length;
  const count = `${left ? `${done.toLocaleString("en")} of ` : ""}${counted(photos.length, "photo")} done`;
  byId("count").textContent = unread ? `${count}; ${unread.toLocaleString("en")} could not be read` : count;
  Object.assign(byId("progress"), { max: photos.length, value: done, hidden: !left });
  byId("stop").hidden = !left || work.isPaused;
  Object.assign(byId("resume"), { textContent: `Go on with ${counted(left, "photo")}`, hidden: !(left && work.isPaused) });
  Object.assign(byId("save"), { textContent: left ? `Save these ${done} as CSV` : "Save as CSV", disabled: !done });
}

function startPage(backend) {
  const work = new Work(backend, redrawSoon, showFault);
  const gallery = new Gallery(work);
  let passedOver = [];
  let savedCount = 0;
  let timer = null;

  function redrawSoon() {
    timer ??= setTimeout(() => {
      timer = null;
      showProgress(work);
      gallery.draw();
    }, REDRAW_MILLISECONDS);
  }

  listenForPhotos((photos, others) => {
    showFault(photos.length ? "" : "There are no photos in what you chose.");
    showPassedOver((passedOver = passedOver.concat(others)));
    if (!photos.length) return;
    work.add(photos);
    showProgress(work);
    byId("results").hidden = false;
    gallery.showLatest();
  }, showFault);

  byId("stop").onclick = () => work.pause();
  byId("resume").onclick = () => {
    showFault("");
    work.resume();
  };
  byId("save").onclick = () => {
    const answered = work.batches.flat().filter(({ record }) => record);
    download("predictions.csv", `\ufeff${csvText(tableOf(answered))}`);
    savedCount = answered.length;
  };
  addEventListener("beforeunload", (event) => {
    if (work.batches.flat().length > savedCount) event.preventDefault();
  });

  backend.onProgress?.((text) => (byId("loading").textContent = text));
  Promise.resolve(backend.ready)
    .catch((error) => showFault(error.message))
    .finally(() => (byId("loading").hidden = true));
}
