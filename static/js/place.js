// The reader's place in an episode. It holds while turns load around it, and survives a reload, Back and a change of view.
import { parseAnchor } from "./spans.js";

const SAVED = `place ${location.pathname}${location.search}`;
const outline = document.getElementById("outline");
const margin = parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop) || 0;
/** An element's id, with its distance from the top of the window and of the page. Null above the first turn. */
let place = null;
let addressTimer;

const topOf = (id) => document.getElementById(id)?.getBoundingClientRect().top;
const atEnd = () => scrollY > 0 && scrollY + innerHeight >= document.documentElement.scrollHeight - 2;

/** Return the number of the turn that is being read: 0 before the first, and Infinity at the outcome. */
export function currentTurn() {
  return place?.id === "ending" ? Infinity : +(parseAnchor(`#${place?.id}`)?.turn ?? 0);
}

/** Make this element the place, and keep it where it is on the screen until the reader scrolls. */
export function keepInView(element) {
  place = element?.id ? { id: element.id, top: topOf(element.id), at: topOf(element.id) + scrollY } : null;
  sessionStorage[SAVED] = JSON.stringify(place);
  showPlace();
}

/** After a reload or Back, return the place that was left, unless the address names a span there. */
export function savedPlace() {
  const [{ type } = {}] = performance.getEntriesByType("navigation");
  const saved = type !== "navigate" && JSON.parse(sessionStorage[SAVED] ?? "null");
  return saved && document.getElementById(saved.id) && !location.hash.startsWith(`#${saved.id}:`) ? saved : null;
}

/** Undo any shift of the place by turns that have loaded above it. */
function hold() {
  const shift = place ? topOf(place.id) + scrollY - place.at : 0;
  if (!(Math.abs(shift) >= 1)) return;
  place.at += shift;
  // At the end the browser has already scrolled by what the page lost, and rounding errors would add up.
  scrollBy(0, place.id === "ending" || atEnd() ? topOf(place.id) - place.top : shift);
}

function followScroll() {
  hold();
  if (place && Math.abs(topOf(place.id) - place.top) < 3) return;
  const rows = [...document.querySelectorAll('.reader [id^="turn-"], #ending')];
  keepInView(atEnd() ? rows.at(-1) : rows.findLast((row) => row.getBoundingClientRect().top <= margin + 8));
  // Later, since Safari refuses an address that changes too often.
  clearTimeout(addressTimer);
  const { hash } = location;
  addressTimer = setTimeout(() => {
    // A link that was followed meanwhile wins.
    if (location.hash === hash) history.replaceState(null, "", hashOfPlace() || location.pathname + location.search);
  }, 200);
}

/** Load another address in place of this one. Following the scroll stops, since a change of address would cancel that. */
export function leaveFor(address) {
  removeEventListener("scroll", followScroll);
  clearTimeout(addressTimer);
  location.replace(address);
}

function hashOfPlace() {
  return !place ? "" : location.hash.startsWith(`#${place.id}:`) ? location.hash : `#${place.id}`;
}

function showPlace() {
  const cell = place && outline.querySelector(`[href="#${place.id}"]`);
  outline.querySelector("[aria-current]")?.removeAttribute("aria-current");
  cell?.setAttribute("aria-current", "location");
  const top = place?.id === "ending" ? outline.scrollHeight : cell?.offsetTop ?? 0;
  if (top < outline.scrollTop + 30 || top > outline.scrollTop + outline.clientHeight - 60) outline.scrollTop = top - outline.clientHeight / 3;
  document.querySelector(".places .here")?.setAttribute("d", cell ? `M${currentTurn() - 1} 0h1V100h-1z` : "");
  for (const link of document.querySelectorAll("#views a")) {
    const address = new URL(link.href);
    address.hash = place?.id ?? "";
    // Tokens come in pages, so the server must know the turn.
    if (cell && address.searchParams.get("view") === "tokens") address.searchParams.set("turn", currentTurn());
    link.href = address;
  }
}

history.scrollRestoration = "manual";
addEventListener("scroll", followScroll, { passive: true });
new ResizeObserver(hold).observe(document.querySelector("main"));
document.addEventListener("htmx:afterSwap", hold);
outline.addEventListener("live:updated", showPlace);
document.addEventListener("focusin", ({ target }) => target.matches(".turn[data-row]") && queueMicrotask(() => keepInView(target)));
