// A text's tokens, coloured by their surprise, and each one's alternatives.

import { firstResult } from "./calls.js";
import { bar, element, find, onEscape, reveal } from "./dom.js";
import { panel } from "./panel.js";

const FULL_SURPRISE = 12; // In nats.
const GAP = 6; // In pixels, around the alternatives.
const [line, box] = [find("#tokens"), find("#alternatives")];

const odds = (logprob) => (logprob === null ? 0 : Math.exp(logprob));
/** The server has escaped the bytes of a part of a character already. */
const quotedToken = (text) => JSON.stringify(text).replace(/\\(\\x[0-9a-f]{2})/g, "$1");

/** The places of each span's tokens. A grapheme is one span, or it would be drawn as its parts. */
function spans({ tokens, top_logprobs }) {
  const text = tokens.join("");
  const starts = new Set(Array.from(new Intl.Segmenter().segment(text), ({ index }) => index));
  // The token that starts a character has no text, or only what comes before it. In that case the
  // signs are that the character has bytes to spare, and the model expects one of its later ones.
  const isInside = (at, character) => {
    const bytes = new TextEncoder().encode(character).length;
    const hasSpare = tokens.slice(at, at + bytes - 1).some(Boolean);
    const isExpected = /^\\x[89ab]/.test(top_logprobs[at][0]?.token);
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
function placeAlternatives() {
  const span = find(".shown", line);
  if (!span) return;
  const [own, around] = [span, box.offsetParent].map((x) => x.getBoundingClientRect());
  const [below, above] = [own.bottom + GAP, own.top - GAP - box.offsetHeight];
  const top = below + box.offsetHeight <= innerHeight ? below : Math.max(above, 0);
  box.style.top = `${top - around.top}px`;
  box.style.left = `${Math.min(own.left - around.left, around.width - box.offsetWidth)}px`;
}
addEventListener("resize", placeAlternatives);

function hideAlternatives() {
  find(".shown", line)?.classList.remove("shown");
  box.replaceChildren();
}

function token(result, places) {
  const [first, text] = [places[0], places.map((at) => result.tokens[at]).join("")];
  const logprob = places.reduce((sum, at) => sum + (result.logprobs[at] ?? -Infinity), 0);
  const span = element("span", { textContent: text.replaceAll("\n", "↵\n"), tabIndex: first ? -1 : 0 });
  span.style.setProperty("--surprise", Math.min(-logprob / FULL_SURPRISE, 1));
  const showAlternatives = () => {
    hideAlternatives();
    span.classList.add("shown");
    const id = places.length === 1 ? result.continuation_ids[first] : null;
    const others = result.top_logprobs[first];
    box.append(...others.map((x) => bar(quotedToken(x.token), odds(x.logprob), x.id === id)));
    if (!others.some((x) => x.id === id)) box.append(bar(JSON.stringify(text), odds(logprob), true));
    placeAlternatives();
  };
  // The token that has the focus is pinned. A press gives it the focus before the click comes.
  let wasPinned = false;
  span.addEventListener("pointerdown", () => (wasPinned = span === document.activeElement));
  span.addEventListener("click", () => (wasPinned ? span.blur() : span.focus()));
  span.addEventListener("pointerenter", () => find(":focus", line) || showAlternatives());
  span.addEventListener("pointerleave", () => find(":focus", line) || hideAlternatives());
  span.addEventListener("blur", hideAlternatives);
  span.addEventListener("focus", () => {
    find('[tabindex="0"]', line).tabIndex = -1; // All the tokens are one stop for the Tab key.
    span.tabIndex = 0;
    if (span.matches(":focus-visible")) reveal(span); // The browser would scroll only afterwards.
    showAlternatives();
  });
  return span;
}

onEscape(() => {
  find(":focus", line)?.blur();
  hideAlternatives();
});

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

panel("#score", {
  request: ({ text }, model) => ({
    path: "score/text",
    body: { model, requests: [{ prompt: "", continuation: text, top_k: 5 }] },
  }),
  async show(response, sent) {
    const result = await firstResult(response, sent, [sent.body.requests[0].continuation]);
    const count = result.tokens.length;
    line.replaceChildren(...spans(result).map((places) => token(result, places)));
    const perplexity = Math.exp(-(result.sum ?? NaN) / count).toFixed(1);
    return `${count} token${count === 1 ? "" : "s"}, perplexity ${perplexity}. ` +
      "A stronger colour is less likely. Point at a token for its alternatives, or click to pin them.";
  },
});
