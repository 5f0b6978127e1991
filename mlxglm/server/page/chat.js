// The chat: an ordinary client of /v1/chat/completions that also reads the stream's progress comments.

import { authorization, byId, element } from "./gauges.js";

let messages = [];
let running = null; // the AbortController of the reply in the making

async function* lines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const parts = (rest + chunk.value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}

function showPrefill(text, fraction) {
  const [bar, label] = byId("prefill").children;
  if (fraction === undefined) bar.removeAttribute("value");
  else bar.value = fraction;
  label.textContent = text;
  byId("prefill").hidden = false;
}

function showProgress({ fraction, seconds_left: seconds }) {
  const left = seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`;
  showPrefill(`Reading the prompt, ${Math.floor(100 * fraction)}%${seconds === null ? "" : `, ${left} left`}`, fraction);
}

// Makes a change to the log, which follows its end unless the reader has scrolled away.
function following(change) {
  const log = byId("log");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// Streams a reply into `view`, and gives a note on how it ended.
async function receive(history, view, signal) {
  const body = { messages: history, enable_thinking: byId("thinking").checked };
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...authorization() },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  if (!response.ok) throw new Error((await response.json()).error.message);
  let cut = false;
  for await (const line of lines(response.body)) {
    if (line.startsWith(": progress ")) showProgress(JSON.parse(line.slice(": progress ".length)));
    if (!line.startsWith("data: ")) continue;
    const { error, choices, usage } = JSON.parse(line.slice("data: ".length));
    if (error) throw new Error(error.message);
    if (usage) {
      const prompt = `${usage.prompt_tokens} tokens in (${usage.prompt_tokens_details.cached_tokens} cached)`;
      return `${prompt}, ${usage.completion_tokens} out${cut ? ". The reply reached its limit." : ""}`;
    }
    const { reasoning_content: reasoning, content } = choices[0].delta;
    cut ||= choices[0].finish_reason === "length";
    if (reasoning || content) byId("prefill").hidden = true;
    if (reasoning) following(() => view.reasoning.append(reasoning));
    if (content) following(() => view.content.append(content));
  }
  throw new Error("The connection closed before the reply was complete.");
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("prefill").hidden = true;
}

async function send(text) {
  const conversation = messages; // "New chat" may replace `messages` meanwhile.
  const question = { role: "user", content: text };
  const view = { reasoning: element("div", "reasoning"), content: element("div", "content") };
  const reply = element("article", "assistant", view.reasoning, view.content);
  byId("log").append(element("article", "user", text), reply);
  byId("log").scrollTop = byId("log").scrollHeight;
  setRunning(new AbortController());
  showPrefill("Waiting for the model");

  let note;
  try {
    note = element("div", "note", await receive([...conversation, question], view, running.signal));
  } catch (error) {
    note = running.signal.aborted ? element("div", "note", "Stopped.") : element("div", "error", error.message);
  }
  if (note.className === "error") {
    byId("text").value ||= text; // A failed turn is not kept, so it can be sent again.
  } else {
    const answer = { content: view.content.textContent, reasoning_content: view.reasoning.textContent };
    conversation.push(question, { role: "assistant", ...answer });
  }
  following(() => reply.append(note));
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("text").value;
  if (running || !text.trim()) return;
  byId("text").value = "";
  send(text);
});

byId("text").addEventListener("keydown", (event) => {
  // Enter also ends a word in an input method, which Safari reports only through the key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});

byId("stop").addEventListener("click", () => running?.abort());

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  byId("log").replaceChildren();
  byId("text").focus();
});
