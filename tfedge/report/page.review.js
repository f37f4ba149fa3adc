
// `tfedge.data.layouts.review` reads these columns.
const MANIFEST_COLUMNS = "image label decision finding reviewed_at picture source sha256 url review_version".split(" ");
const records = new Map(cards.map((card) => [card, JSON.parse(card.dataset.record)]));
const reviews = new Map(); // By card: its `decision`, `finding` and `reviewed_at`.
const undoStack = []; // Each element is a card and its review before a decision.

// One item per image, so that a later report of the same images, or another tab, loses no decision.
function getStorageKey(card) {
  const { image, sha256, picture } = records.get(card);
  return `tfedge-review-1 ${sha256} ${picture ?? 1} ${image}`;
}

function useStorage(callback) {
  try {
    callback(localStorage);
  } catch {
    getElement("storage-error").hidden = false;
  }
}

function showReview(card, review) {
  if (!review && !reviews.has(card)) return;
  if (review) {
    reviews.set(card, review);
    card.dataset.decision = review.decision;
  } else {
    reviews.delete(card);
    delete card.dataset.decision;
  }
  for (const button of selectAll("[aria-pressed]", card)) {
    button.ariaPressed = button.dataset.decision === review?.decision;
  }
}

function refreshPage() {
  getElement("reviewed").textContent = `${reviews.size} of ${cards.length} reviewed`;
  getElement("download").disabled = !reviews.size;
  applyFilters();
}

function loadReviews() {
  useStorage((storage) => {
    for (const card of cards) showReview(card, JSON.parse(storage.getItem(getStorageKey(card))));
  });
  refreshPage();
}

function setDecision(card, decision) {
  const { finding } = records.get(card);
  undoStack.push([card, reviews.get(card)]);
  storeReview(card, decision && { decision, finding, reviewed_at: new Date().toISOString() });
}

function undoDecision() {
  if (!undoStack.length) return;
  const [card, review] = undoStack.pop();
  viewer.close();
  storeReview(card, review);
  focusCard(card);
}

function storeReview(card, review) {
  const key = getStorageKey(card);
  useStorage((storage) => (review ? storage.setItem(key, JSON.stringify(review)) : storage.removeItem(key)));
  showReview(card, review);
  refreshPage();
}

// A confirmed reuse or generated image has neither label, so it trains and calibrates nothing.
function getLabel({ decision, finding }) {
  if (decision === "dismissed") return "untouched";
  return finding === "tampered" ? "tampered" : "";
}

function downloadManifest() {
  const formatCell = (value) => `"${String(value ?? "").replaceAll('"', '""')}"`;
  const lines = cards.filter((card) => reviews.has(card)).map((card) => {
    const values = { ...records.get(card), ...reviews.get(card), label: getLabel(reviews.get(card)) };
    return MANIFEST_COLUMNS.map((column) => formatCell(values[column])).join(",");
  });
  const text = `\ufeff${[MANIFEST_COLUMNS.join(","), ...lines].join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "review.csv" }).click();
}

function isOnScreen(card) {
  const { top, bottom } = card.getBoundingClientRect();
  return top < innerHeight && bottom > document.querySelector("nav").getBoundingClientRect().bottom;
}

function focusCard(card) {
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: card.offsetHeight > innerHeight / 2 ? "start" : "nearest" });
}

function focusFirstCardOnScreen() {
  const shownCards = cards.filter((card) => !card.hidden);
  focusCard(shownCards.find(isOnScreen) ?? shownCards[0]);
}

function findNeighbor(card, step) {
  let index = cards.indexOf(card) + step;
  while (cards[index]?.hidden) index += step;
  return cards[index];
}

function decideAndAdvance(card, decision) {
  setDecision(card, decision);
  focusCard(findNeighbor(card, 1) ?? card);
}

const cardActions = {
  j: (card) => focusCard(findNeighbor(card, 1) ?? card),
  k: (card) => focusCard(findNeighbor(card, -1) ?? card),
  c: (card) => decideAndAdvance(card, "confirmed"),
  d: (card) => decideAndAdvance(card, "dismissed"),
  o: (card) => setOverlay(card, !hasOverlay(card)),
  v: (card) => (viewer.open ? viewer.close() : openViewer(card)),
};

addEventListener("keydown", (event) => {
  const { target, repeat } = event;
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("select, [type=search]")) {
    if (key === (target.id === "name" ? "enter" : "escape")) focusFirstCardOnScreen();
    return;
  }
  if (key === "u" && !repeat) undoDecision();
  if (key === "/" && !viewer.open) {
    event.preventDefault();
    getElement("name").focus();
  }
  // A held key must not decide images that were never seen.
  if (!Object.hasOwn(cardActions, key) || (repeat && !"jk".includes(key))) return;
  const card = viewer.open ? view.card : target.closest("figure");
  if (!viewer.open && !(card && isOnScreen(card))) return focusFirstCardOnScreen();
  if ("jkcd".includes(key)) viewer.close();
  cardActions[key](card);
});
addEventListener("click", ({ target }) => {
  if (!target.matches("button[data-decision]")) return;
  setDecision(target.closest("figure"), target.ariaPressed === "true" ? null : target.dataset.decision);
});
// A list that kept the focus after a click would take the next review key as a search of its options.
for (const select of selectAll("select")) {
  select.addEventListener("pointerdown", () => (select.onchange = () => select.blur()));
  select.addEventListener("blur", () => (select.onchange = null));
}
getElement("download").addEventListener("click", downloadManifest);
addEventListener("storage", loadReviews);
addEventListener("pageshow", ({ persisted }) => persisted && loadReviews());
loadReviews();
