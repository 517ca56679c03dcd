// Calls to the service. Every path is relative, so that a proxy may put the page under a prefix.

const TIMEOUT_SECONDS = 8, IDS_PER_CALL = 50;
const KEY = `ncf key ${location.pathname}`;

/** `state` is a word or two for the header, and `status` that of HTTP, if there was an answer. */
export class Failure extends Error {
  constructor(state, message, status) {
    super(message);
    Object.assign(this, { state, status });
  }
}

export const setKey = key => sessionStorage.setItem(KEY, key);

async function call(path, body) {
  const key = sessionStorage.getItem(KEY) ?? "";
  let response, text;
  try {
    response = await fetch(`v1/${path}`, {
      method: body ? "POST" : "GET",
      body: JSON.stringify(body),
      headers: { "X-API-Key": String.fromCharCode(...new TextEncoder().encode(key)) }, // a header holds bytes
      cache: "no-store",
      signal: AbortSignal.timeout(1000 * TIMEOUT_SECONDS),
    });
    text = await response.text();
  } catch (error) {
    throw error.name === "TypeError"
      ? new Failure("Unreachable", "The service cannot be reached. The page keeps trying.")
      : new Failure("No answer", `The service has not answered for ${TIMEOUT_SECONDS} seconds. The page keeps trying.`);
  }
  const content = response.headers.get("Content-Type") === "application/json" ? JSON.parse(text) : null;
  if (response.ok && content) return content;
  throw failureOf(response.status, content?.detail, key);
}

function failureOf(status, detail, key) {
  if (status === 401) {
    return new Failure("Locked", key ? "The service refused this key." : "The service needs its key.", status);
  }
  if (!detail && status >= 502) {
    return new Failure("Unreachable", `The proxy cannot reach the service (${status}). The page keeps trying.`);
  }
  if (status === 503) return new Failure("Not ready", `${detail} The page keeps trying.`, status);
  const faults = Array.isArray(detail) && detail.map(({ loc, msg }) => `${loc.slice(1).join(".")}: ${msg}.`);
  return new Failure("Error", faults ? faults.join(" ") : (detail ?? `The request failed with ${status}.`), status);
}

export const getModel = () => call("model");
export const getList = request => call("recommendations", request);
export const drawUsers = async () => (await call("users?sample=2")).users;
export const searchItems = search => call(`items?${new URLSearchParams({ search })}`);

/** Null for a visitor, and for a user whom the model does not know. */
export async function getHistory(user) {
  try {
    return user ? await call(`users/${encodeURIComponent(user)}/history`) : null;
  } catch (failure) {
    if (failure.status === 404) return null;
    throw failure;
  }
}

/** The titles and features of those items that the model knows, by id. */
export async function describeItems(ids) {
  const wanted = [...new Set(ids)].filter(Boolean).map(id => ["item", id]), calls = [];
  while (wanted.length) calls.push(call(`items?${new URLSearchParams(wanted.splice(0, IDS_PER_CALL))}`));
  return new Map((await Promise.all(calls)).flatMap(({ items }) => items).map(found => [found.item, found]));
}
