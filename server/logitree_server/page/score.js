// A text's tokens, coloured by their surprise, and each one's alternatives.

import { firstResult } from "./calls.js";
import { bar, find } from "./dom.js";
import { panel } from "./panel.js";
import { tokenLine, total } from "./tokens.js";

const FULL_SURPRISE = 12; // In nats.

const odds = (logprob) => (logprob === null ? 0 : Math.exp(logprob));

/** The server has escaped the bytes of a part of a character already. */
const quotedToken = (text) => JSON.stringify(text).replace(/\\(\\x[0-9a-f]{2})/g, "$1");

const showTokens = tokenLine(find("#tokens"), find("#alternatives"), {
  tint: (result, places) => -total(result.logprobs, places) / FULL_SURPRISE,
  details(result, places, text) {
    const id = places.length === 1 ? result.continuation_ids[places[0]] : null;
    const others = result.top_logprobs[places[0]];
    const bars = others.map((x) => bar(quotedToken(x.token), odds(x.logprob), x.id === id));
    if (others.some((x) => x.id === id)) return bars;
    return [...bars, bar(JSON.stringify(text), odds(total(result.logprobs, places)), true)];
  },
});

panel("#score", {
  request: ({ text }, model) => ({
    path: "score/text",
    body: { model, requests: [{ prompt: "", continuation: text, top_k: 5 }] },
  }),
  async show(response, sent) {
    const result = await firstResult(response, sent, [sent.body.requests[0].continuation]);
    const count = result.tokens.length;
    showTokens(result);
    const perplexity = Math.exp(-(result.sum ?? NaN) / count).toFixed(1);
    return `${count} token${count === 1 ? "" : "s"}, perplexity ${perplexity}. ` +
      "A stronger colour is less likely. Point at a token for its alternatives, or click to pin them.";
  },
});
