// Starts the sections, and makes the first call, which may need the API key.

import { explained, useKey } from "./calls.js";
import "./choose.js";
import "./divergence.js";
import { find, say } from "./dom.js";
import "./generate.js";
import { refreshModels } from "./models.js";
import "./score.js";

const [login, status] = [find("#login"), find("#key-status")];
let connecting = null;

async function connect(key) {
  connecting?.abort();
  const { signal } = (connecting = new AbortController());
  useKey(key);
  try {
    await refreshModels(signal);
    login.hidden = true;
    for (const failed of document.querySelectorAll(".failed")) say(failed, "");
    say(status, key && "That API key is right.");
  } catch (error) {
    if (!signal.aborted && error.status !== 401) say(status, explained(error), true);
  }
}

login.addEventListener("input", () => say(status, ""));
login.addEventListener("submit", (event) => {
  event.preventDefault();
  connect(login.elements.key.value.trim());
});
connect("");
