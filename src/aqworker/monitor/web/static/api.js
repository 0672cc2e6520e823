// Talking to the server. The token is kept for this tab, and is never put in a cookie or a URL.

const TOKEN = `aqworker-token:${location.pathname}`;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** Keep the text as the token, unless no token can look like it. Only outer spaces are forgiven. */
export function setToken(text) {
  const isPossible = /^[!-~]{1,4096}$/.test(text.trim());
  if (isPossible) sessionStorage.setItem(TOKEN, text.trim());
  return isPossible;
}

export const get = (path, query = {}) => request(`${path}?${new URLSearchParams(query)}`);
export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });

async function request(path, options) {
  const response = await send(path, options);
  return response.json().catch(() => {
    throw new Error("the server's answer is cut short, or is not JSON");
  });
}

/** Resolves to a successful response whose body has not been read. `options` are those of fetch. */
export async function send(path, { signal = AbortSignal.timeout(30_000), ...options } = {}) {
  const headers = { "Content-Type": "application/json", ...options.headers };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const response = await fetch(`api/${path}`, { ...options, headers, signal }).catch(() => {
    throw new Error("the dashboard's server does not answer");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const error = new Error(body?.error ?? `the server answered with status ${response.status}`);
  throw Object.assign(error, { status: response.status });
}
