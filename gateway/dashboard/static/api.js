// Calls to the server, with the API key. Paths are relative, so the page works behind a path prefix.

export const KEY_ITEM = "llamayard-key";
const GET_TIMEOUT_MS = 60_000;

// `status` is 0 if no answer came, and `code` is the server's error code.
export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function lost(error, message) {
  throw error.name === "AbortError" ? error : new ApiError(message);
}

export async function send(method, path, { body, signal, headers = {}, key = sessionStorage.getItem(KEY_ITEM) } = {}) {
  const request = {
    method,
    signal,
    headers: { ...headers, ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify(body),
  };
  const response = await fetch(path, request).catch((error) =>
    lost(error, "The server does not answer. Check that it is running."),
  );
  if (response.ok) return response;
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  throw new ApiError(message ?? `The server answered ${response.status}.`, response.status, code);
}

export const get = async (path, options) =>
  (await send("GET", path, { signal: AbortSignal.timeout(GET_TIMEOUT_MS), ...options })).json();
export const call = async (method, path, body) => (await send(method, path, { body })).json();

// The server-sent events of a response, up to its last line.
export async function* events(response) {
  const broke = "The connection broke before the reply was complete.";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const part = await reader.read().catch((error) => lost(error, broke));
    if (part.done) throw new ApiError(broke);
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ApiError(event.error.message, response.status, event.error.code);
      yield event;
    }
  }
}
