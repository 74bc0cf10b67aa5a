// Users' text reaches the page through textContent alone.

const find = (selector, within = document) => within.querySelector(selector);
const FULL_SURPRISE = 12; // In nats.
let apiKey = "";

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
  if (response.status === 401) find("#login").hidden = false;
  const { error } = await response.json().catch(() => ({ error: `HTTP ${response.status}` }));
  throw new Error(error.message ?? error);
}

function curl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
  const key = find("#login").hidden && !apiKey ? "" : ' -H "Authorization: Bearer $LOGITREE_API_KEY"';
  const url = quoted(new URL(path, document.baseURI).href);
  return `curl -N ${url} -H 'Content-Type: application/json'${key} -d ${quoted(JSON.stringify(body))}`;
}

/** Wires a form to a route. `show` gets the response, and returns the line for the status. */
function panel(id, path, request, show) {
  const form = find(id);
  const [status, command] = [".status", ".command"].map((name) => find(name, form.parentNode));
  const body = () => request(Object.fromEntries(new FormData(form)));
  const say = (text, failed = false) => {
    status.textContent = text;
    status.classList.toggle("failed", failed);
  };
  let running = new AbortController();

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    running.abort();
    const own = (running = new AbortController());
    say("Working…");
    try {
      const sent = body();
      say(await show(await call(path, sent, own.signal), sent));
    } catch (error) {
      if (own === running) own.signal.aborted ? say("Stopped.") : say(error.message, true);
    }
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
  find(".curl", form).addEventListener("click", async () => {
    command.textContent = curl(path, body());
    command.hidden = false;
    try {
      await navigator.clipboard.writeText(command.textContent);
      say("Copied.");
    } catch {
      say("Select the command to copy it."); // Plain HTTP has no clipboard, except on loopback.
    }
  });
  return () => running.abort();
}

function bar(label, probability, picked) {
  const share = (probability ?? 0) * 100;
  const figure = share >= 0.1 || !share ? share.toFixed(1) : share.toExponential(0);
  return element(
    "div",
    { className: picked ? "picked" : "" },
    element("span", { textContent: JSON.stringify(label) }),
    element("progress", { value: probability ?? 0, ariaHidden: "true" }),
    element("output", { textContent: `${figure}%` }),
  );
}

const odds = (logprob) => (logprob === null ? 0 : Math.exp(logprob));

async function firstResult(response) {
  const [result] = (await response.json()).results;
  if (result.over_ctx) throw new Error("This is longer than the model's context.");
  return result;
}

function token(result, at) {
  const [text, id, logprob] = [result.tokens[at], result.continuation_ids[at], result.logprobs[at]];
  const span = element("span", { textContent: text.replaceAll("\n", "↵\n"), tabIndex: at ? -1 : 0 });
  span.style.setProperty("--surprise", Math.min(-(logprob ?? -Infinity) / FULL_SURPRISE, 1));
  const showAlternatives = () => {
    find("#tokens .shown")?.classList.remove("shown");
    span.classList.add("shown");
    const others = result.top_logprobs[at];
    const bars = others.map((other) => bar(other.token, odds(other.logprob), other.id === id));
    if (!others.some((other) => other.id === id)) bars.push(bar(text, odds(logprob), true));
    find("#alternatives").replaceChildren(...bars);
  };
  span.addEventListener("pointerenter", showAlternatives);
  span.addEventListener("focus", () => {
    find('#tokens [tabindex="0"]').tabIndex = -1; // All the tokens are one stop for the Tab key.
    span.tabIndex = 0;
    showAlternatives();
  });
  return span;
}

find("#tokens").addEventListener("keydown", (event) => {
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
  "score/text",
  ({ text }) => ({ requests: [{ prompt: "", continuation: text, top_k: 5 }] }),
  async (response) => {
    const result = await firstResult(response);
    const count = result.tokens.length;
    find("#tokens").replaceChildren(...result.tokens.map((_, at) => token(result, at)));
    find("#alternatives").replaceChildren();
    const perplexity = Math.exp(-(result.sum ?? NaN) / count).toFixed(1);
    return `${count} tokens, perplexity ${perplexity}. A stronger colour is less likely. ` +
      "Point at a token, or Tab to it, for its alternatives.";
  },
);

panel(
  "#choose",
  "choose",
  ({ prompt, choices, method }) => ({
    requests: [{ prompt, choices: choices.split("\n").filter(Boolean), method }],
  }),
  async (response, sent) => {
    const { probabilities, index, choice } = await firstResult(response);
    const bars = sent.requests[0].choices.map((x, at) => bar(x, probabilities[at], at === index));
    find("#choices").replaceChildren(...bars);
    return choice === undefined ? "No choice is possible." : `It picks ${JSON.stringify(choice)}.`;
  },
);

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const whole = (unread + chunk.value).split("\n\n");
    unread = whole.pop();
    yield* whole.map((event) => JSON.parse(event.slice("data: ".length)));
  }
}

const stopGenerating = panel(
  "#generate",
  "v2/models/generate/generate_stream",
  ({ prompt, most, temperature }) => ({
    text_input: prompt,
    max_tokens: Number(most),
    temperature: Number(temperature),
  }),
  async (response, sent) => {
    find("#generated").replaceChildren(element("b", { textContent: sent.text_input }));
    for await (const { error, text_output, finish_reason } of events(response)) {
      if (error) throw new Error(error);
      find("#generated").append(text_output);
      if (finish_reason) return `Finished: ${finish_reason.replace("_", " ")}.`;
    }
    throw new Error("The connection ended early.");
  },
);
find("#stop").addEventListener("click", stopGenerating);

async function nameModel() {
  try {
    find("#model").textContent = (await (await call("v1/models")).json()).data[0].id;
    find("#login").hidden = true;
  } catch (error) {
    find("#model").textContent = error.message;
  }
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = event.target.elements.key.value.trim();
  nameModel();
});
nameModel();
