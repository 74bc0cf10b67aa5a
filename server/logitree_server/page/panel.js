// What the sections share: a form, its call, and a result that says whose it is.

import { call, explained } from "./calls.js";
import { offerCurl } from "./curl.js";
import { find, onEscape, reveal, say } from "./dom.js";
import { namedOrPicked, picked, refreshModels } from "./models.js";

const differ = (one, other) => JSON.stringify(one) !== JSON.stringify(other);

/**
 * `request(fields, address)` gives the call's `path` and `body`. `show(response, sent)` fills the
 * result and returns a status. `stop` is a button to show while that goes on.
 */
export function panel(id, { request, show, stop }) {
  const form = find(id);
  const section = form.parentNode;
  const [status, source, stale, result] = [".status", ".source", ".stale", ".result"].map((x) =>
    find(x, section),
  );
  const read = () => Object.fromEntries(new FormData(form));
  let running = null;
  let shown = null; // The fields and the model of the result on the page.

  function label() {
    source.hidden = stale.hidden = true;
    if (!shown) return;
    const { name, fingerprint } = shown.model;
    source.textContent = `Model: ${name}${fingerprint ? ` (${fingerprint.slice(0, 8)})` : ""}`;
    source.hidden = false;
    const changed = differ(shown.model, picked()) ? "model" : differ(shown.fields, read()) && "input";
    stale.textContent = changed ? `The ${changed} has changed since this result.` : "";
    stale.hidden = !changed;
  }
  form.addEventListener("input", label);
  document.addEventListener("model", label);

  async function run(signal) {
    const [fields, { name }] = [read(), picked()];
    await refreshModels(signal);
    say(find("#key-status"), ""); // What it said of the key or the server is no longer news.
    const model = namedOrPicked(name);
    const { path, body } = request(fields, model.address);
    const response = await call(path, body, signal);
    shown = { fields, model };
    label();
    return show(response, { body, model, signal });
  }

  /** Unless the reader has gone on to another part of the page. */
  function revealHere(...elements) {
    const { top, bottom } = section.getBoundingClientRect();
    if (top < innerHeight && bottom > 0) reveal(...elements);
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    const own = (running = new AbortController());
    for (const each of section.querySelectorAll(".result")) each.replaceChildren();
    shown = null;
    label();
    say(status, "Working…");
    reveal(status);
    if (stop) stop.hidden = false;
    try {
      const text = await run(own.signal);
      if (own !== running) return;
      say(status, text);
      if (!stop) revealHere(status, result); // A stream has kept its own end in sight.
    } catch (error) {
      if (own !== running) return;
      const failed = !own.signal.aborted;
      say(status, failed ? explained(error) : "Stopped.", failed);
      if (!result.hasChildNodes()) shown = null;
      label();
      if (failed) revealHere(status);
    }
    if (stop === document.activeElement) find("button", form).focus({ preventScroll: true });
    if (stop) stop.hidden = true;
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  stop?.addEventListener("click", () => running.abort());
  onEscape(() => running?.abort());
  offerCurl(form, () => request(read(), picked().address));
}
