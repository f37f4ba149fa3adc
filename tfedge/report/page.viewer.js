
const MAX_ZOOM = 16;
const MAX_CROP_ZOOM = 6;
const ZOOM_STEP = 1.5;
const [viewer, viewport] = ["viewer", "viewport"].map(getElement);
let view; // The open image: its card, its element, its size in stored pixels, and the zoom.

function setOverlay(card, isVisible) {
  card.classList.toggle("no-overlay", !isVisible);
  for (const input of selectAll("input", card)) input.checked = isVisible;
  if (card !== view?.card) return;
  viewport.classList.toggle("no-overlay", !isVisible);
  getElement("viewer-overlay").checked = isVisible;
}

const hasOverlay = (card) => !card.classList.contains("no-overlay");
const computeFitZoom = (width = view.width, height = view.height) =>
  Math.min(viewport.offsetWidth / width, viewport.offsetHeight / height);

// Converts a point of the viewport, by default its center, to stored pixels.
function toImagePoint([x, y] = [viewport.clientWidth / 2, viewport.clientHeight / 2]) {
  const [image, frame] = [view.element, viewport].map((element) => element.getBoundingClientRect());
  return [(frame.left + x - image.left) / view.zoom, (frame.top + y - image.top) / view.zoom];
}

// Shows `imagePoint`, in stored pixels, at `viewportPoint`, by default the center.
function setZoom(zoom, imagePoint = toImagePoint(), viewportPoint = undefined) {
  view.zoom = Math.min(Math.max(zoom, Math.min(1, computeFitZoom())), MAX_ZOOM);
  view.element.style.width = `${view.width * view.zoom}px`;
  view.element.classList.toggle("magnified", view.zoom > 1);
  const [x, y] = viewportPoint ?? [viewport.clientWidth / 2, viewport.clientHeight / 2];
  viewport.scrollTo(imagePoint[0] * view.zoom - x, imagePoint[1] * view.zoom - y);
  getElement("zoom").textContent = `${Math.round(100 * view.zoom)}%`;
}

// Replaces the thumbnail with the full-resolution image, and describes the one that is shown.
async function loadOriginal({ element, width, height }) {
  const { original } = element.dataset;
  const isEmbedded = original.startsWith("#");
  const url = isEmbedded ? document.querySelector(original)?.dataset.url : original;
  const [thumbnail, image] = [element.querySelector("img"), new Image()];
  if (url) await Object.assign(image, { src: url, alt: thumbnail.alt }).decode().catch(() => {});
  if (image.naturalWidth !== width || image.naturalHeight !== height) {
    return `Preview only: the ${width} x ${height} original is not in this page, and its file cannot be loaded.`;
  }
  thumbnail.replaceWith(image);
  return `${width} x ${height} stored pixels${isEmbedded ? "" : ", from the file as it is now"}`;
}

async function openViewer(card, imageElement = card.querySelector(".picture"), box = undefined) {
  if (!imageElement) return;
  const [width, height] = imageElement.dataset.size.split(" ").map(Number);
  const element = document.createElement("div");
  element.className = imageElement.className;
  element.style.cssText = imageElement.style.cssText;
  element.dataset.original = imageElement.dataset.original;
  element.append(...imageElement.cloneNode(true).children);
  view = { card, element, width, height };
  viewport.replaceChildren(element);
  getElement("viewer-name").textContent = element.querySelector("img").alt;
  getElement("viewer-source").textContent = "Loading";
  setOverlay(card, hasOverlay(card));
  viewer.showModal();
  const [x0, y0, x1, y1] = box ?? [0, 0, width, height];
  const cropZoom = Math.max(1, Math.min(0.7 * computeFitZoom(x1 - x0, y1 - y0), MAX_CROP_ZOOM));
  setZoom(box ? cropZoom : computeFitZoom(), [(x0 + x1) / 2, (y0 + y1) / 2]);
  const description = await loadOriginal(view);
  if (view.element === element) getElement("viewer-source").textContent = description;
}

const viewerActions = [
  ["zoom-in", "+=", () => setZoom(view.zoom * ZOOM_STEP)],
  ["zoom-out", "-", () => setZoom(view.zoom / ZOOM_STEP)],
  ["zoom-fit", "0", () => setZoom(computeFitZoom())],
  ["zoom-stored", "1", () => setZoom(1)],
  ["viewer-close", "", () => viewer.close()],
];
for (const [id, keys, runAction] of viewerActions) {
  getElement(id).addEventListener("click", runAction);
  viewer.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if ([...keys].includes(key) && !ctrlKey && !metaKey) runAction();
  });
}
viewport.addEventListener("pointermove", ({ buttons, pointerType, movementX, movementY }) => {
  if (buttons === 1 && pointerType === "mouse") viewport.scrollBy(-movementX, -movementY);
});
// A touchpad's pinch is a wheel event with `ctrlKey`.
viewport.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  const point = [event.clientX - left, event.clientY - top];
  setZoom(view.zoom * ZOOM_STEP ** (-event.deltaY / 100), toImagePoint(point), point);
});
addEventListener("click", ({ target }) => {
  const button = target.closest("figure :is(.picture, .crop)");
  if (!button) return;
  const [card, { image, box }] = [button.closest("figure"), button.dataset];
  if (box) openViewer(card, selectAll(".picture", card)[image], box.split(" ").map(Number));
  else openViewer(card, button);
});
addEventListener("change", ({ target }) => {
  if (target.type !== "checkbox") return;
  const targets = target.id === "marks" ? cards : [target.closest("figure") ?? view.card];
  for (const card of targets) setOverlay(card, target.checked);
});
