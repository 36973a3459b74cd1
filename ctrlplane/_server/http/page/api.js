// Calls the control plane, and keeps the token for this tab.

const MAX_TOKEN_BYTES = 1024;
const TIMEOUT_MS = 30_000;

/** The server wants a token. The message is empty if none was given. */
export class TokenNeeded extends Error {}

/** The token is for another scope. */
export class Forbidden extends Error {}

const utf8 = (text) => new TextEncoder().encode(text);

/** Throws TokenNeeded for a token that no server has, since a header could not carry it. */
export function setToken(token) {
  if (utf8(token).length > MAX_TOKEN_BYTES || /\p{Cc}/u.test(token)) {
    throw new TokenNeeded(`A token has at most ${MAX_TOKEN_BYTES} bytes, and no control characters.`);
  }
  sessionStorage.setItem("token", token);
}

/** An integer that a number cannot hold, such as a time in nanoseconds, becomes its digits. */
function parse(json) {
  const exact = (_, value, { source } = {}) => (/^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? source : value);
  return JSON.parse(json, /[:,[]-?\d{16}/.test(json) ? exact : undefined); // A reviver is slow.
}

/** Sends a POST if there is a body, and otherwise a GET. */
export async function call(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(token && { Authorization: `Bearer ${String.fromCharCode(...utf8(token))}` }),
    },
    signal: AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MS)]),
  });
  if (response.status === 401) {
    sessionStorage.removeItem("token");
    throw new TokenNeeded(token ? "The control plane refused that token." : "");
  }
  // A reverse proxy answers with a page of its own while the server is down.
  if (!response.headers.has("Ctrlplane-Api")) throw new Error(`HTTP status ${response.status}`);
  const answer = parse(await response.text());
  if (!response.ok) throw new (response.status === 403 ? Forbidden : Error)(answer.message);
  return answer;
}
