// Requests to the server. Each failure becomes an Error whose message is for the user.

export const dataset = await (await fetch("/api/dataset")).json();

async function request(path, options = {}) {
  const headers = { "Trackway-Viewer": dataset.identity, "Content-Type": "application/json" };
  const response = await fetch(`/api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The viewer does not answer. Start `trackway view` again, and this page goes on.");
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Error(reply.error ?? `The viewer failed (${response.status}). Its terminal says why.`);
}

export async function get(path, query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value != null);
  return (await request(`${path}?${new URLSearchParams(pairs)}`)).json();
}

export async function getBytes(path) {
  return (await request(path)).arrayBuffer();
}

export async function put(path, content) {
  return (await request(path, { method: "PUT", body: JSON.stringify(content) })).json();
}
