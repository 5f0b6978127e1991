// The side panel: polls /stats, and asks for the API key if the server wants one.

const POLL_MS = 1000;
const WINDOW_SAMPLES = 6; // A token can take longer than a poll.

export const byId = (id) => document.getElementById(id);

// Text from a user or a model reaches the page only as text nodes, here and through `append`.
export function element(tag, className = "", ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function authorization() {
  const key = sessionStorage.getItem("api-key");
  return key ? { Authorization: `Bearer ${key}` } : {};
}

const size = (bytes) => (bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);

function showPlan({ model, thinking, backend, mtp, plan }) {
  byId("thinking").defaultChecked = thinking; // It has no effect once the switch has been used.
  const context = plan.context_length.toLocaleString("en");
  byId("model").textContent = `${model} · ${backend} · MTP ${mtp ? "on" : "off"} · ${context} tokens`;
  byId("demo-note").hidden = model !== "demo";
  byId("memory-total").textContent = `${size(plan.planned_bytes)} of ${size(plan.limit_bytes)}`;
  byId("memory-bar").replaceChildren();
  byId("memory-items").replaceChildren();
  const items = Object.entries(plan.items).filter(([, bytes]) => bytes > 0);
  for (const [i, [name, bytes]] of items.sort((a, b) => b[1] - a[1]).entries()) {
    const [segment, swatch] = [element("i"), element("i")];
    segment.style.background = swatch.style.background = `hsl(${220 + i * 137.5} 55% 56%)`;
    segment.style.width = `${(100 * bytes) / plan.limit_bytes}%`;
    byId("memory-bar").append(segment);
    const label = element("span", "", name.replaceAll("_", " "));
    byId("memory-items").append(element("li", "", swatch, label, element("span", "", size(bytes))));
  }
}

let samples = [];

// Rates are over the last few seconds, and an idle server keeps showing those of its last work.
function showRates({ jobs, totals }) {
  const now = { ...totals, seconds: performance.now() / 1000 };
  samples = [...samples.filter((old) => old.generated_tokens <= now.generated_tokens), now].slice(-WINDOW_SAMPLES);
  const gained = (name) => now[name] - samples[0][name];
  const needed = gained("expert_hits") + gained("expert_misses");
  if (gained("decode_seconds") > 0) {
    byId("speed").textContent = `${(gained("generated_tokens") / gained("decode_seconds")).toFixed(1)} tok/s`;
  }
  if (needed > 0) {
    byId("hit-rate").textContent = `${((100 * gained("expert_hits")) / needed).toFixed(0)}%`;
    byId("disk-rate").textContent = `${size(gained("expert_bytes_read") / gained("seconds"))}/s`;
  }
  byId("jobs").textContent = jobs.length || "none";
  if (!jobs.length) samples = [now];
}

async function refresh() {
  try {
    const headers = authorization();
    const response = await fetch("stats", { headers });
    if (response.ok) {
      const stats = await response.json();
      showPlan(stats);
      showRates(stats);
    }
    byId("gauges").hidden = !response.ok;
    byId("key-form").hidden = response.status !== 401;
    byId("wrong-key").hidden = !headers.Authorization;
    byId("offline").hidden = true;
  } catch {
    byId("offline").hidden = false;
  }
}

async function poll() {
  if (!document.hidden && byId("key-form").hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("api-key", byId("key").value);
  refresh();
});
poll();
