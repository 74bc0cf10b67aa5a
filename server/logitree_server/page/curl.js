// A form's call as a command.

import { needsKey } from "./calls.js";
import { find, onEscape, reveal } from "./dom.js";

function curl({ path, body }) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const key = needsKey() ? ' -H "Authorization: Bearer $LOGITREE_API_KEY"' : "";
  const url = quoted(new URL(path, document.baseURI).href);
  return `curl -N ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(body))}`;
}

/** Wires the form's button to a box that follows `request()` until it is closed. */
export function offerCurl(form, request) {
  const [button, box] = [find(".curl", form), find(".copy", form.parentNode)];
  box.append(find("#copy").content.cloneNode(true));
  const [command, outcome] = [find(".command", box), find("[role=status]", box)];

  const refresh = () => {
    const text = curl(request());
    if (text !== command.textContent) [command.textContent, outcome.textContent] = [text, ""];
    find(".key", box).hidden = !needsKey();
  };
  form.addEventListener("input", refresh);
  document.addEventListener("model", refresh);

  const close = () => {
    if (box.contains(document.activeElement)) button.focus();
    box.hidden = true;
  };
  find("button", box).addEventListener("click", close);
  form.addEventListener("submit", close);
  onEscape(close);

  button.addEventListener("click", async () => {
    refresh();
    box.hidden = false;
    try {
      await navigator.clipboard.writeText(command.textContent);
      outcome.textContent = "Copied.";
    } catch {
      // Plain HTTP has no clipboard, except on loopback.
      outcome.textContent = "Select the command to copy it.";
    }
    reveal(button, box);
  });
}
