// Users' text reaches the page through textContent alone.

const find = (selector, within = document) => within.querySelector(selector);
const FULL_SURPRISE = 12; // In nats.
const METHODS = {
  sum: "The log-probability of the whole choice, which favours short ones.",
  per_token: "The log-probability for each token, so that length counts for less.",
  per_char: "The log-probability for each character, which no tokenizer sways.",
  pmi: "How much likelier the prompt makes the choice than no prompt does.",
  greedy: "The choice that the model would write, if it could write nothing else.",
};
let apiKey = "";

/** The model that the reader has picked, where the server has several. */
const picked = () => (find("#models").hidden ? undefined : find("#models").value);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401) {
    find("#login").hidden = false;
    throw new Error(apiKey ? "That API key is wrong." : "Enter the API key at the top of the page.");
  }
  const { error } = await response.json().catch(() => ({ error: `HTTP ${response.status}` }));
  throw new Error(error.message ?? error);
}

function curl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const key = find("#login").hidden && !apiKey ? "" : ' -H "Authorization: Bearer $LOGITREE_API_KEY"';
  const url = quoted(new URL(path, document.baseURI).href);
  return `curl -N ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(body))}`;
}

function say(status, text, failed = false) {
  status.textContent = text;
  status.classList.toggle("failed", failed);
}

/** Wires a form to the route that `path` gives. `show` gets the response, and returns a status. */
function panel(id, path, request, show) {
  const form = find(id);
  const [status, stale, copy] = [".status", ".stale", ".copy"].map((x) => find(x, form.parentNode));
  const body = () => request(Object.fromEntries(new FormData(form)));
  let running = new AbortController();
  let shown = null; // The call whose result is on the page.

  const refresh = () => {
    stale.hidden = shown === null || shown === JSON.stringify([path(), body()]);
    const command = curl(path(), body());
    if (command !== find(".command", copy).textContent) find(".hint", copy).textContent = "";
    find(".command", copy).textContent = command;
  };
  form.addEventListener("input", refresh);
  document.addEventListener("key", refresh);
  find("#models").addEventListener("change", refresh);

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running.abort();
    const [own, sent] = [(running = new AbortController()), body()];
    for (const result of form.parentNode.querySelectorAll(".result")) result.replaceChildren();
    shown = JSON.stringify([path(), sent]);
    refresh();
    say(status, "Working…");
    try {
      say(status, await show(await call(path(), sent, own.signal), sent));
    } catch (error) {
      if (own !== running) return;
      own.signal.aborted ? say(status, "Stopped.") : say(status, error.message, true);
      if (!find(".result:not(:empty)", form.parentNode)) shown = null;
      refresh();
    }
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  find(".curl", form).addEventListener("click", async () => {
    refresh();
    copy.hidden = false;
    try {
      await navigator.clipboard.writeText(find(".command", copy).textContent);
      find(".hint", copy).textContent = "Copied.";
    } catch {
      // Plain HTTP has no clipboard, except on loopback.
      find(".hint", copy).textContent = "Select the command to copy it.";
    }
  });
  return () => running.abort();
}

function percent(probability) {
  const share = probability * 100;
  if (share >= 0.1 || !share) return `${share.toFixed(1)}%`;
  return share >= 0.001 ? `${share.toPrecision(1)}%` : "<0.001%";
}

function bar(label, probability, picked) {
  return element(
    "div",
    { className: picked ? "picked" : "" },
    element("span", { textContent: label }),
    element("progress", { value: probability ?? 0, ariaHidden: "true" }),
    element("output", { textContent: percent(probability ?? 0) }),
  );
}

const odds = (logprob) => (logprob === null ? 0 : Math.exp(logprob));
/** The server has escaped the bytes of a part of a character already. */
const quotedToken = (text) => JSON.stringify(text).replace(/\\(\\x[0-9a-f]{2})/g, "$1");

/** `texts` are those that the model had to read, to be measured if one was too long. */
async function firstResult(response, model, texts) {
  const [result] = (await response.json()).results;
  if (!result.over_ctx) return result;
  const measure = async (prompt) => (await call("tokenize", { model, prompt })).json();
  const sizes = await Promise.all(texts.map(measure));
  const count = Math.max(...sizes.map((size) => size.count));
  throw new Error(`This has ${count} tokens, and the model takes ${sizes[0].max_model_len}.`);
}

/** The places of each span's tokens, so that a character of several tokens has one colour. */
function spans({ tokens, top_logprobs }) {
  // The token that starts a character has no text, or only a space before it. In that case the
  // sign is that the model expects one of UTF-8's later bytes next.
  const isInside = (at) => tokens[at - 1] === "" || /^\\x[89ab]/.test(top_logprobs[at][0]?.token);
  const found = [];
  tokens.forEach((text, at) => {
    const own = [at];
    while (text.codePointAt(0) > 127 && own[0] && isInside(own[0])) own.unshift(...found.pop());
    found.push(own);
  });
  return found;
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
    const [others, box] = [result.top_logprobs[first], find("#alternatives")];
    box.append(...others.map((x) => bar(quotedToken(x.token), odds(x.logprob), x.id === id)));
    if (!others.some((x) => x.id === id)) box.append(bar(JSON.stringify(text), odds(logprob), true));
    const [own, around] = [span, box.offsetParent].map((x) => x.getBoundingClientRect());
    box.style.top = `${own.bottom - around.top + 6}px`;
    box.style.left = `${Math.min(own.left - around.left, around.width - box.offsetWidth)}px`;
  };
  // The token that has the focus is pinned.
  span.addEventListener("pointerenter", () => find("#tokens :focus") || showAlternatives());
  span.addEventListener("pointerleave", () => find("#tokens :focus") || hideAlternatives());
  span.addEventListener("click", () => span.focus());
  span.addEventListener("blur", hideAlternatives);
  span.addEventListener("focus", () => {
    find('#tokens [tabindex="0"]').tabIndex = -1; // All the tokens are one stop for the Tab key.
    span.tabIndex = 0;
    showAlternatives();
  });
  return span;
}

function hideAlternatives() {
  find("#tokens .shown")?.classList.remove("shown");
  find("#alternatives").replaceChildren();
}

find("#tokens").addEventListener("keydown", (event) => {
  if (event.key === "Escape") event.target.blur();
  const next = {
    ArrowLeft: event.target.previousElementSibling,
    ArrowRight: event.target.nextElementSibling,
    Home: event.currentTarget.firstElementChild,
    End: event.currentTarget.lastElementChild,
  }[event.key];
  if (next) {
    event.preventDefault();
    next.focus();
  }
});

panel(
  "#score",
  () => "score/text",
  ({ text }) => ({ model: picked(), requests: [{ prompt: "", continuation: text, top_k: 5 }] }),
  async (response, sent) => {
    const result = await firstResult(response, sent.model, [sent.requests[0].continuation]);
    const count = result.tokens.length;
    find("#tokens").replaceChildren(...spans(result).map((places) => token(result, places)));
    const perplexity = Math.exp(-(result.sum ?? NaN) / count).toFixed(1);
    return `${count} tokens, perplexity ${perplexity}. A stronger colour is less likely. ` +
      "Point at a token for its alternatives. A click or the Tab key pins them.";
  },
);

panel(
  "#choose",
  () => "choose",
  ({ prompt, choices, method }) => ({
    model: picked(),
    requests: [{ prompt, choices: choices.split("\n").filter(Boolean), method }],
  }),
  async (response, sent) => {
    const [{ prompt, choices }] = sent.requests;
    const texts = choices.map((x) => prompt + x);
    const { probabilities, index, choice } = await firstResult(response, sent.model, texts);
    const bars = choices.map((x, at) => bar(JSON.stringify(x), probabilities[at], at === index));
    find("#choices").replaceChildren(...bars);
    return choice === undefined ? "No choice is possible." : `It picks ${JSON.stringify(choice)}.`;
  },
);

function explainChoosing() {
  const { prompt, choices, method } = Object.fromEntries(new FormData(find("#choose")));
  const lines = choices.split("\n").map((text, at) => [`the choice in line ${at + 1}`, text]);
  const spaced = [["the prompt", prompt], ...lines].filter(([, text]) => /[^\S\n]$/.test(text));
  const names = new Intl.ListFormat("en").format(spaced.map(([name]) => name));
  find("#spaces").textContent = names && `A space ends ${names}. It is scored, and can change the winner.`;
  find("#method").textContent = METHODS[method];
}
find("#choose").addEventListener("input", explainChoosing);
explainChoosing();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const whole = (unread + chunk.value).split("\n\n");
    unread = whole.pop();
    yield* whole.map((event) => JSON.parse(event.slice("data: ".length)));
  }
}

// Each generation has a new seed, which its curl command repeats.
const newSeed = () => crypto.getRandomValues(new Uint32Array(1))[0];
let seed = newSeed();
find("#generate").addEventListener("submit", () => (seed = newSeed()));

const stopGenerating = panel(
  "#generate",
  () => `v2/models/${picked() ? `${encodeURIComponent(picked())}.` : ""}generate/generate_stream`,
  ({ prompt, most, temperature }) => ({
    text_input: prompt,
    max_tokens: Number(most),
    temperature: Number(temperature),
    seed,
  }),
  async (response, sent) => {
    const text = find("#generated");
    const overhang = () => text.getBoundingClientRect().bottom - innerHeight;
    const follow = () => scrollBy(0, Math.max(overhang() + 16, 0));
    text.replaceChildren(element("b", { textContent: sent.text_input }));
    follow();
    for await (const { error, text_output, finish_reason } of events(response)) {
      if (error) throw new Error(error);
      const wasInView = overhang() <= 0; // Or the reader has scrolled away.
      text.append(text_output);
      if (wasInView) follow();
      if (finish_reason) return `Finished: ${finish_reason.replace("_", " ")}.`;
    }
    throw new Error("The connection ended early.");
  },
);
find("#stop").addEventListener("click", stopGenerating);

function listModels(names) {
  const [list, before] = [find("#models"), picked()];
  list.replaceChildren(...names.map((name) => new Option(name, name, false, name === before)));
  list.hidden = names.length < 2;
  find("#model").textContent = list.hidden ? (names[0] ?? "No model is loaded") : "";
}

async function nameModel() {
  const status = find("#key-status");
  try {
    if (/[^ -~]/.test(apiKey)) throw new Error("That API key is wrong."); // No header can carry it.
    listModels((await (await call("v1/models")).json()).data.map(({ id }) => id));
    find("#login").hidden = true;
    for (const failed of document.querySelectorAll(".failed")) say(failed, "");
    say(status, apiKey && "That API key is right.");
  } catch (error) {
    if (apiKey || find("#login").hidden) say(status, error.message, true);
  }
  document.dispatchEvent(new Event("key"));
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = event.target.elements.key.value.trim();
  nameModel();
});
nameModel();
