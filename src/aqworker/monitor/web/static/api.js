// Talking to the server. The token is kept for this tab, and is never put in a cookie or a URL.

const TOKEN = `aqworker-token:${location.pathname}`;

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

export const get = (path, query = {}) => request(`${path}?${new URLSearchParams(query)}`);
export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (hasToken()) headers.Authorization = `Bearer ${sessionStorage.getItem(TOKEN)}`;
  const signal = AbortSignal.timeout(30_000);
  const response = await fetch(`api/${path}`, { ...options, headers, signal }).catch(() => {
    throw new Error("the dashboard's server does not answer");
  });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const error = new Error(body?.error ?? `the server answered with status ${response.status}`);
  throw Object.assign(error, { status: response.status });
}
