// The models that the server has, and the reader's pick. The document hears of a change as "model".

import { json } from "./calls.js";
import { find } from "./dom.js";

const UNNAMED = { name: "unknown", fingerprint: "" };
const picker = find("#models");
let served = [];

/** A model's `address` is what a call names it by. One that was served alone may have none. */
export const picked = () => served[picker.selectedIndex] ?? UNNAMED;
export const others = () => served.filter((x) => x !== picked());
export const namedOrPicked = (name) => served.find((x) => x.name === name) ?? picked();

async function identify({ id }, signal) {
  const { stats, ignored_fields } = await json("score", { model: id, requests: [] }, signal);
  const address = ignored_fields?.includes("model") ? undefined : id;
  return { name: id, address, fingerprint: stats.model_fingerprint };
}

/** Asks again, since a restart or a swap changes the models and tells nobody. */
export async function refreshModels(signal) {
  const { data } = await json("v1/models", undefined, signal).catch((error) => {
    if (error.status === 404) return {}; // The oldest repositories score, but cannot name a model.
    throw error;
  });
  const found = await Promise.all((data ?? []).map((card) => identify(card, signal)));
  if (JSON.stringify(found) !== JSON.stringify(served)) {
    const before = picker.value || history.state?.model;
    served = found;
    picker.replaceChildren(...served.map(({ name }) => new Option(name, name, false, name === before)));
    picker.hidden = served.length < 2;
  }
  find("#model").textContent = data && picker.hidden ? (served[0]?.name ?? "No model is loaded") : "";
  document.dispatchEvent(new Event("model"));
}

picker.addEventListener("change", () => {
  history.replaceState({ model: picker.value }, ""); // Back restores no option that a script adds.
  document.dispatchEvent(new Event("model"));
});
