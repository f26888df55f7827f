// Our routes, and whether the server is there at all.
import { api } from "../../scripts/api.js";

export const server = { reachable: true };

api.addEventListener("reconnecting", () => (server.reachable = false));
api.addEventListener("reconnected", () => (server.reachable = true));

/** The reply, which may hold an `error`. Null if there is none. */
async function call(route, options) {
  try {
    return await (await api.fetchApi(`/framekiln/${route}`, options)).json();
  } catch {
    return null;
  }
}

export const get = (route, query) => call(`${route}?${new URLSearchParams(query)}`);

export const post = (route, body) =>
  call(route, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export const routeUrl = (route, query) => api.apiURL(`/framekiln/${route}?${new URLSearchParams(query)}`);

export function fileUrl(run, file, version) {
  const parts = ["loras", run, ...file.split("/")];
  const query = { type: "output", filename: parts.pop(), subfolder: parts.join("/"), t: version };
  return api.apiURL(`/view?${new URLSearchParams(query)}`);
}
