const getElement = (id) => document.getElementById(id);
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const cards = selectAll("figure");
const filters = ["verdict", "evidence", "decision", "run", "name"].map(getElement);

// Names are compared as they appear: all kinds and runs of spaces are equal, as are both slashes.
function normalizeName(text) {
  const visibleText = text.normalize("NFKC").replace(/\p{Cf}/gu, "").replace(/\s+/g, " ");
  return visibleText.replaceAll("\\", "/").toLowerCase();
}

const sections = selectAll("main > section").map((element) => {
  const isUnexamined = element.classList.contains("unexamined");
  const group = isUnexamined ? "" : (element.querySelector("header h2")?.textContent ?? "");
  const items = selectAll("figure, li", element).map((item) => ({
    element: item,
    names: [(item.querySelector("h2") ?? item).textContent, group].map(normalizeName),
    verdicts: isUnexamined ? ["unexamined"] : [...item.classList],
    evidence: item.dataset.evidence?.split(" ") ?? [],
    isUnexamined,
  }));
  return { element, items };
});

function applyFilters() {
  const [verdict, evidence, decision, run, name] = filters.map((filter) => filter.value);
  const query = normalizeName(name).trim();
  const isMatch = ({ element: { dataset }, ...item }) =>
    (!verdict || item.verdicts.includes(verdict)) &&
    (!evidence || item.evidence.includes(evidence)) &&
    (!decision || (!item.isUnexamined && decision === (dataset.decision ?? "undecided"))) &&
    (!run || "latest" in dataset) &&
    item.names.some((itemName) => itemName.includes(query));
  const activeFilters = filters.filter((filter) => filter.value.trim());
  let [shownCount, totalCount] = [0, 0];
  for (const { element, items } of sections) {
    // `toggleAttribute` invalidates no style if the value is unchanged.
    const shownItems = items.filter((item) => !item.element.toggleAttribute("hidden", !isMatch(item)));
    element.toggleAttribute("hidden", activeFilters.length > 0 && !shownItems.length);
    shownCount += shownItems.length;
    totalCount += items.length;
  }
  const count = `${shownCount} of ${totalCount} shown`;
  const clauses = activeFilters.map(
    (filter) => `${filter.ariaLabel}: ${filter.selectedOptions?.[0].text ?? filter.value}`,
  );
  getElement("shown").textContent = count;
  getElement("filter-description").textContent = clauses.length
    ? `Filtered by ${clauses.join("; ")} (${count}). Files that were not examined are all listed.`
    : "";
}

function handleFilterChange() {
  applyFilters();
  // The browser's own restoration of form values fires no event, so the history entry holds them.
  history.replaceState(filters.map((filter) => filter.value), "");
  if (document.querySelector("nav").getBoundingClientRect().top <= 0) {
    document.querySelector("main").scrollIntoView();
  }
}

async function printCard(card) {
  for (const other of cards) other.classList.toggle("printed", other === card);
  document.body.classList.add("printing-one");
  // A lazily loaded image that was never on screen would print blank.
  await Promise.all(selectAll("img", card).map((image) => ((image.loading = "eager"), image.decode())));
  print();
}

filters.forEach((filter, index) => {
  filter.value = history.state?.[index] ?? "";
  filter.addEventListener("input", handleFilterChange);
});
addEventListener("click", ({ target }) => {
  if (target.matches(".print")) printCard(target.closest("figure"));
  if (!target.dataset.filter) return;
  for (const filter of filters) filter.value = filter.id === target.dataset.filter ? target.value : "";
  handleFilterChange();
});
addEventListener("afterprint", () => document.body.classList.remove("printing-one"));
