// A line of coloured tokens, with a box of details for the one that is pointed at.

import { element, find, onEscape, reveal } from "./dom.js";

const GAP = 6; // In pixels, around the box.

export const total = (values, places) => places.reduce((sum, at) => sum + (values[at] ?? -Infinity), 0);

/** The places of each span's tokens. A grapheme is one span, or it would be drawn as its parts. */
function spans({ tokens, top_logprobs }) {
  const text = tokens.join("");
  const starts = new Set(Array.from(new Intl.Segmenter().segment(text), ({ index }) => index));
  // The token that starts a character has no text, or only what comes before it. In that case the
  // signs are that the character has bytes to spare, and the model expects one of its later ones.
  const isInside = (at, character) => {
    const bytes = new TextEncoder().encode(character).length;
    const hasSpare = tokens.slice(at, at + bytes - 1).some(Boolean);
    const isExpected = /^\\x[89ab]/.test(top_logprobs?.[at][0]?.token);
    return bytes > 1 && (tokens[at - 1] === "" || (hasSpare && isExpected));
  };
  const found = [];
  let offset = 0;
  tokens.forEach((token, at) => {
    const [character] = text.slice(offset, offset + 2);
    if (at && (!starts.has(offset) || isInside(at, character))) found.at(-1).push(at);
    else found.push([at]);
    offset += token.length;
  });
  return found;
}

/** Under the token that is shown, or over it where the window ends too soon. */
function place(line, box) {
  const span = find(".shown", line);
  if (!span) return;
  const [own, around] = [span, box.offsetParent].map((x) => x.getBoundingClientRect());
  const [below, above] = [own.bottom + GAP, own.top - GAP - box.offsetHeight];
  const top = below + box.offsetHeight <= innerHeight ? below : Math.max(above, 0);
  box.style.top = `${top - around.top}px`;
  box.style.left = `${Math.min(own.left - around.left, around.width - box.offsetWidth)}px`;
}

function followKeys(line) {
  line.addEventListener("keydown", (event) => {
    const neighbours = [event.target.previousElementSibling, event.target.nextElementSibling];
    const [ArrowLeft, ArrowRight] = line.matches(":dir(rtl)") ? neighbours.reverse() : neighbours;
    const ends = { Home: line.firstElementChild, End: line.lastElementChild };
    const next = { ArrowLeft, ArrowRight, ...ends }[event.key];
    if (next) {
      event.preventDefault();
      next.focus();
    }
  });
}

/**
 * Gives a function that shows a result in `line`. For a span's places, `tint` is from 0 to 1, and
 * `details` gives the elements of `box`.
 */
export function tokenLine(line, box, { tint, details }) {
  function hide() {
    find(".shown", line)?.classList.remove("shown");
    box.replaceChildren();
  }

  function token(result, places) {
    const text = places.map((at) => result.tokens[at]).join("");
    const tabIndex = places[0] ? -1 : 0;
    const span = element("span", { textContent: text.replaceAll("\n", "↵\n"), tabIndex });
    span.style.setProperty("--surprise", Math.min(tint(result, places), 1));
    const show = () => {
      hide();
      span.classList.add("shown");
      box.append(...details(result, places, text));
      place(line, box);
    };
    // The token that has the focus is pinned. A press gives it the focus before the click comes.
    let wasPinned = false;
    span.addEventListener("pointerdown", () => (wasPinned = span === document.activeElement));
    span.addEventListener("click", () => (wasPinned ? span.blur() : span.focus()));
    span.addEventListener("pointerenter", () => find(":focus", line) || show());
    span.addEventListener("pointerleave", () => find(":focus", line) || hide());
    span.addEventListener("blur", hide);
    span.addEventListener("focus", () => {
      find('[tabindex="0"]', line).tabIndex = -1; // All the tokens are one stop for the Tab key.
      span.tabIndex = 0;
      if (span.matches(":focus-visible")) reveal(span); // The browser would scroll only afterwards.
      show();
    });
    return span;
  }

  followKeys(line);
  addEventListener("resize", () => place(line, box));
  onEscape(() => {
    find(":focus", line)?.blur();
    hide();
  });
  return (result) => line.replaceChildren(...spans(result).map((places) => token(result, places)));
}
