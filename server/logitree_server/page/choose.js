// Choices as bars.

import { firstResult } from "./calls.js";
import { bar, find, listed } from "./dom.js";
import { panel } from "./panel.js";

const METHODS = {
  sum: "The log-probability of the whole choice, which favours short ones.",
  per_token: "The log-probability for each token, so that length counts for less.",
  per_char: "The log-probability for each character, which no tokenizer sways.",
  pmi: "How much likelier the prompt makes the choice than no prompt does.",
  greedy: "The choice that the model would write, if it could write nothing else.",
};

panel("#choose", {
  request: ({ prompt, choices, method }, model) => ({
    path: "choose",
    body: { model, requests: [{ prompt, choices: choices.split("\n").filter(Boolean), method }] },
  }),
  async show(response, sent) {
    const [{ prompt, choices }] = sent.body.requests;
    const texts = choices.map((choice) => prompt + choice);
    const { scores, probabilities, index } = await firstResult(response, sent, texts);
    const labels = choices.map((choice) => JSON.stringify(choice));
    const best = labels.filter((_, at) => scores[at] === scores[index]); // `index` is only the first.
    const bars = labels.map((x, at) => bar(x, probabilities[at], at === index && best.length === 1));
    find("#choices").replaceChildren(...bars);
    if (!best.length) return "No choice is possible.";
    return best.length === 1 ? `It picks ${best[0]}.` : `A tie between ${listed(best)}.`;
  },
});

function explain() {
  const { prompt, choices, method } = Object.fromEntries(new FormData(find("#choose")));
  const lines = choices.split("\n").map((text, at) => [`the choice in line ${at + 1}`, text]);
  const spaced = [["the prompt", prompt], ...lines].filter(([, text]) => /[^\S\n]$/.test(text));
  const names = listed(spaced.map(([name]) => name));
  find("#spaces").textContent = names && `A space ends ${names}. It is scored, and can change the winner.`;
  find("#method").textContent = METHODS[method];
}
find("#choose").addEventListener("input", explain);
addEventListener("pageshow", explain); // By then Back has refilled the form, with no input event.
