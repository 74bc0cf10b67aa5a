// Users' text reaches the page through textContent and text nodes alone.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(status, text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

/** Scrolls as little as it takes. If they do not all fit, the first is the one in sight. */
export function reveal(...elements) {
  for (const each of elements.reverse()) each.scrollIntoView({ block: "nearest" });
}

export function onEscape(act) {
  addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && act());
}

export const listed = (texts) => new Intl.ListFormat("en").format(texts);

function percent(probability) {
  const share = probability * 100;
  if (share >= 0.1 || !share) return `${share.toFixed(1)}%`;
  return share >= 0.001 ? `${share.toPrecision(1)}%` : "<0.001%";
}

export function bar(label, probability, picked) {
  return element(
    "div",
    { className: picked ? "picked" : "" },
    element("span", { textContent: label }),
    element("progress", { value: probability ?? 0, ariaHidden: "true" }),
    element("output", { textContent: percent(probability ?? 0) }),
  );
}
