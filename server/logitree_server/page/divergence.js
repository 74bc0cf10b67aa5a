// On a server with several models: a text's tokens, coloured by how far two of them differ there.

import { bar, element, find } from "./dom.js";
import { others } from "./models.js";
import { panel } from "./panel.js";
import { tokenLine, total } from "./tokens.js";

const [form, rival] = [find("#divergence"), find("#divergence select")];
let names = []; // Of the two models on show.
let largest = 0; // Of their tokens' KL.

document.addEventListener("model", () => {
  const before = rival.value;
  rival.replaceChildren(...others().map(({ name }) => new Option(name, name, false, name === before)));
  form.parentNode.hidden = !rival.length;
});

const showTokens = tokenLine(find("#moved"), find("#both"), {
  tint: (result, places) => Math.sqrt(total(result.kl, places) / largest) || 0,
  details(result, places) {
    const kl = total(result.kl, places).toPrecision(3);
    const best = places.every((at) => result.same_top[at]) ? "the same" : "another";
    const own = [result.logprobs, result.against_logprobs].map((x) => Math.exp(total(x, places)));
    const line = element("p", { textContent: `KL ${kl}, and ${best} best token` });
    return [...names.map((name, at) => bar(name, own[at])), line];
  },
});

panel("#divergence", {
  request: ({ text, against }, model) => ({
    path: "divergence",
    body: { model, against, requests: [{ text }] },
  }),
  async show(response, { model, body }) {
    const [result] = (await response.json()).results;
    const { token_count: count, kl, same_top, mean_kl } = result;
    names = [model.name, body.against];
    largest = kl.reduce((most, x) => Math.max(most, x), 0);
    showTokens(result);
    const [ours, theirs] = [result.logprobs, result.against_logprobs].map((x) =>
      Math.exp(-total(x, [...x.keys()]) / count).toFixed(1),
    );
    return `Mean KL ${(mean_kl ?? NaN).toPrecision(3)}, with the same best token at ` +
      `${same_top.filter(Boolean).length} of ${count}. Perplexity ${ours} under ${names[0]}, and ` +
      `${theirs} under ${names[1]}. The strongest colour is a KL of ${largest.toPrecision(3)}.`;
  },
});
