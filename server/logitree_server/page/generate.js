// A text as it streams.

import { events, Failure } from "./calls.js";
import { element, find, reveal } from "./dom.js";
import { panel } from "./panel.js";

const ENDS = { length: "no more tokens are allowed", eos_token: "the model ended the text" };
const text = find("#generated");

// A seed lasts until a text has been made with it. Copying the command keeps it for one more, so
// the command repeats the last text if nothing has been edited, and always gives the next.
const newSeed = () => crypto.getRandomValues(new Uint32Array(1))[0];
let [seed, isSpent] = [newSeed(), false];
find("#generate .curl").addEventListener("click", () => (isSpent = false));
find("#generate").addEventListener("submit", () => {
  if (isSpent) [seed, isSpent] = [newSeed(), false];
});

/** Gives a function that keeps the text's end in sight, unless the reader has scrolled up. */
function follower() {
  let reached = 0;
  return () => {
    if (scrollY < reached - 1) return;
    reveal(find("#end"));
    reached = scrollY;
  };
}

panel("#generate", {
  stop: find("#stop"),
  request: ({ prompt, most, temperature }, model) => ({
    path: `v2/models/${model ? `${encodeURIComponent(model)}.` : ""}generate/generate_stream`,
    body: { text_input: prompt, max_tokens: Number(most), temperature: Number(temperature), seed },
  }),
  async show(response, { body }) {
    isSpent = true;
    const follow = follower();
    text.replaceChildren(element("b", { textContent: body.text_input }));
    follow();
    for await (const { error, text_output, finish_reason } of events(response)) {
      if (error) throw new Failure(error);
      text.append(text_output);
      follow();
      if (finish_reason) return `Finished: ${ENDS[finish_reason] ?? finish_reason}. Seed ${body.seed}.`;
    }
    throw new Failure("The connection ended early.");
  },
});
