// Calls to the server, with its API key, and their failures in the reader's words.

import { find, say } from "./dom.js";

const WRONG_KEY = "That API key is wrong.";
let apiKey = "";

export const useKey = (key) => (apiKey = key);
export const needsKey = () => Boolean(apiKey) || !find("#login").hidden;

/** An error whose message was written for the reader, as the browser's own are not. */
export class Failure extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function explained(error) {
  if (error instanceof Failure) return error.message;
  console.error(error);
  return "The server's reply broke off, or could not be read. Try again.";
}

function askForKey() {
  find("#login").hidden = false;
  say(find("#key-status"), apiKey && WRONG_KEY, Boolean(apiKey));
  const remedy = "Enter the API key at the top of the page.";
  return new Failure(apiKey ? `${WRONG_KEY} ${remedy}` : remedy, 401);
}

export async function call(path, body, signal) {
  if (/[^ -~]/.test(apiKey)) throw askForKey(); // No header can carry it.
  const headers = { "Content-Type": "application/json" };
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Failure("The server cannot be reached. Check that it is running, and try again.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw askForKey();
  const error = (await response.json().catch(() => null))?.error; // A proxy's has another form.
  const message = [error?.message, error].find((text) => text && typeof text === "string");
  throw new Failure(message ?? `The server answered HTTP ${response.status}.`, response.status);
}

export const json = async (...given) => (await call(...given)).json();

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const whole = (unread + chunk.value).split("\n\n");
    unread = whole.pop();
    yield* whole.map((event) => JSON.parse(event.slice("data: ".length)));
  }
}

/** The one result of `model`. `texts` are those that it read, to be measured if one was too long. */
export async function firstResult(response, { model, signal }, texts) {
  const { results, stats } = await response.json();
  if (stats.model_fingerprint && model.fingerprint && stats.model_fingerprint !== model.fingerprint) {
    throw new Failure("The server changed its model during the call. Try again.");
  }
  if (!results[0].over_ctx) return results[0];
  const measure = (prompt) => json("tokenize", { model: model.address, prompt }, signal);
  const sizes = await Promise.all(texts.map(measure));
  const count = Math.max(...sizes.map((size) => size.count));
  throw new Failure(`This has ${count} tokens, and the model takes ${sizes[0].max_model_len}.`);
}
