// The playground's controls. The model runs in a worker, so that typing and Stop never wait for it.

const LONGEST_PROMPT = 20000; // characters
const SLOW_MOTION_MILLISECONDS = 450;
const DRAW_MILLISECONDS = 60; // while it writes; drawing every frame takes more CPU than a tiny model does
const IS_CHAT = DATA.tokenizer.chat !== null;

/** Asks the worker to do the jobs in worker/jobs.js, one after another. */
class Engine {
  worker = new Worker(URL.createObjectURL(new Blob([DATA.worker], { type: "text/javascript" })));
  jobs = new Map();
  count = 0;

  constructor() {
    this.worker.onmessage = ({ data }) => {
      const job = this.jobs.get(data.id);
      if ("progress" in data) return job?.onProgress(data.progress);
      this.jobs.delete(data.id);
      if ("error" in data) job?.reject(new Error(data.error));
      else job?.resolve(data.result);
    };
    this.worker.onerror = (event) => {
      for (const job of this.jobs.values()) job.reject(new Error(event.message ?? "The browser refused a worker."));
    };
  }

  ask(kind, request, onProgress = null, transfer = []) {
    return new Promise((resolve, reject) => {
      this.jobs.set(++this.count, { resolve, reject, onProgress });
      this.worker.postMessage({ id: this.count, kind, request }, transfer);
    });
  }

  /** Drop every job. Their promises never settle, so whatever awaited them goes no further. */
  cancel() {
    this.jobs.clear();
    this.worker.postMessage({ kind: "cancel" });
  }
}

const engine = new Engine();
const state = {
  prompt: [], // its tokens, as typed
  tokens: [], // those, perhaps healed, and what has been written
  position: -1, // of the chosen token
  messages: [], // in a chat, up to the one being answered
  isReady: false,
  isRead: false, // whether `prompt` is of what the box holds now
  isWriting: false,
  timer: null,
};
const views = new Views((position) =>
  act(() => {
    state.position = position;
    return look();
  }),
);

const idsOf = (tokens) => tokens.map((token) => token.id);
const hasEnded = () => DATA.model.ends.includes(state.tokens.at(-1)?.id) && !state.tokens.at(-1).prompt;
const hasMessage = () => IS_CHAT && byId("prompt").value.trim() !== "";
const say = (text) => (byId("status").textContent = text);

function report(id, text) {
  byId(id).textContent = text;
  byId(id).hidden = !text;
}

function settings() {
  const read = (id, empty) => {
    const input = byId(id);
    if (!input.checkValidity()) throw new Error(`${input.parentNode.textContent.trim()}: ${input.validationMessage}`);
    return input.value === "" ? empty : input.valueAsNumber;
  };
  const seed = read("seed", null);
  return {
    ...DATA.sampling,
    temperature: read("temperature"),
    top_p: read("top_p"),
    top_k: read("top_k", 0),
    length: read("length"),
    seed: seed === null ? null : seed + state.messages.length, // a seed for each reply
  };
}

/** The views go on following the text while a box holds a bad value. */
function settingsToShow() {
  try {
    return settings();
  } catch (error) {
    report("problem", error.message);
    return DATA.sampling;
  }
}

/** The conversation, with the reply as far as it has been written. */
function conversation() {
  const reply = state.tokens.slice(state.prompt.length).filter((token) => !token.special);
  const content = reply.map((token) => token.text).join("");
  return state.messages.length ? [...state.messages, { role: "assistant", content }] : [];
}

function draw() {
  const { tokens, prompt, isWriting } = state;
  const canWrite = IS_CHAT ? hasMessage() || (tokens.length > 0 && !hasEnded()) : tokens.length > 0;
  const isWritten = tokens.some((token) => !token.prompt);
  const goesOn = IS_CHAT ? canWrite && !hasMessage() : isWritten;
  byId("write").textContent = isWriting ? "Stop" : goesOn ? "Continue" : IS_CHAT ? "Send" : "Write";
  byId("write").disabled = !IS_CHAT && !canWrite; // in a chat it keeps the focus, ready for the next message
  byId("step").disabled = !canWrite;
  byId("undo").disabled = !isWritten;
  byId("reset").disabled = IS_CHAT ? !tokens.length : !isWritten && tokens.length === prompt.length;
  views.showTokens(tokens, state.position);
  for (const view of document.querySelectorAll(".follows")) view.hidden = !tokens.length;
  if (!IS_CHAT) return;
  byId("text-view").hidden = !tokens.length;
  const log = byId("conversation");
  const messages = conversation();
  while (log.children.length > messages.length) log.lastChild.remove();
  messages.forEach(({ role, content }, at) => {
    const bubble = log.children[at] ?? log.appendChild(element("p", { class: role, dir: "auto" }));
    if (bubble.textContent === content) return;
    bubble.textContent = content;
    log.scrollTop = log.scrollHeight;
  });
}

let drawTimer = null;
function drawSoon() {
  drawTimer ??= setTimeout(() => {
    drawTimer = null;
    draw();
  }, DRAW_MILLISECONDS);
}

function setTokens(tokens) {
  state.tokens = tokens;
  state.position = tokens.length - 1;
}

/** Whatever the user does first stops what the page was doing. */
async function act(action) {
  if (!state.isReady) return;
  engine.cancel();
  clearTimeout(state.timer);
  if (state.isWriting) say("Stopped.");
  state.isWriting = false;
  report("problem", "");
  document.body.setAttribute("aria-busy", "true");
  try {
    if (!IS_CHAT && !state.isRead) await readPrompt();
    await action();
  } catch (error) {
    state.isWriting = false;
    report("problem", error.message);
    say("");
    await look().catch(() => {}); // or the views would be of an earlier text; the first error is the one to show
    document.body.setAttribute("aria-busy", "false");
  }
}

/** Show the chosen token's views. */
async function lookInside() {
  draw();
  const { position, tokens } = state;
  if (!tokens.length) return;
  const { start, stop } = mapRange(position, tokens.length, DATA.model.window);
  const seen = await engine.ask("look", { ids: idsOf(tokens), position, start, stop, settings: settingsToShow() });
  const { layers, heads } = DATA.model;
  const [rows, columns] = [stop - seen.start, stop - seen.first];
  views.showNext(seen.next, (guess) => act(() => pick(position, guess)));
  views.showDetail({
    ...seen,
    layers,
    heads,
    stop,
    weight: (layer, head, from, to) =>
      seen.attention[((layer * heads + head) * rows + from - seen.start) * columns + to - seen.first],
    lens: (layer, at) => seen.lens[layer * rows + at - seen.start],
  });
}

/** The same, and then find the surprise of any token that lacks it. */
async function look() {
  await lookInside();
  const { tokens } = state;
  const positions = range(1, tokens.length).filter((at) => tokens[at].bits == null && !tokens[at].given);
  document.body.setAttribute("aria-busy", "false");
  await engine.ask("score", { ids: idsOf(tokens), positions }, ({ position, bits }) => {
    tokens[position].bits = bits;
    views.showSurprise(position);
  });
}

/** New tokens in place of the present ones. Those that begin both keep the surprise that is known. */
function replaceTokens(tokens) {
  for (let at = 0; at < tokens.length && tokens[at].id === state.tokens[at]?.id; at++) {
    tokens[at].bits = state.tokens[at].bits;
  }
  setTokens(tokens);
}

function setPrompt(tokens) {
  state.prompt = tokens.map((token) => ({ ...token, prompt: true, given: IS_CHAT }));
  (IS_CHAT ? setTokens : replaceTokens)([...state.prompt]);
}

function typedText() {
  const text = byId("prompt").value;
  if (text.length <= LONGEST_PROMPT) return text;
  const [length, limit] = [text.length, LONGEST_PROMPT].map((count) => count.toLocaleString("en"));
  throw new Error(`The text has ${length} characters, and the limit is ${limit}. Shorten it.`);
}

async function readPrompt() {
  try {
    setPrompt(await engine.ask("read", { text: typedText() }));
  } catch (error) {
    setPrompt([]);
    throw error;
  }
  state.isRead = true;
  say("");
}

async function sendMessage() {
  const [history, asked] = [conversation(), { role: "user", content: typedText().trim() }];
  const tokens = await engine.ask("readChat", {
    system: byId("system").value,
    history,
    asked,
    length: settings().length,
  });
  state.messages = [...history, asked];
  byId("prompt").value = "";
  setPrompt(tokens);
}

/** Draw up to `count` tokens. Returns how many it drew. */
function drawTokens(count) {
  return engine.ask("write", { ids: idsOf(state.tokens), count, settings: settings() }, (token) => {
    state.position = state.tokens.push(token) - 1;
    drawSoon();
  });
}

/** As `generate` does, let the model choose how the prompt's end is cut into tokens. */
async function heal() {
  const { prompt, tokens } = state;
  if (IS_CHAT || DATA.tokenizer.isWords || tokens.length !== prompt.length || !tokens.at(-1).prompt) return;
  const healed = await engine.ask("heal", { text: typedText(), ids: idsOf(prompt), settings: settings() });
  const isTyped = (token, at) => at < healed.length - 1 || token.id === prompt[at]?.id;
  replaceTokens(healed.map((token, at) => ({ ...token, prompt: isTyped(token, at) })));
}

async function write() {
  const { length } = settings();
  if (hasMessage()) await sendMessage();
  else if (IS_CHAT && (hasEnded() || !state.tokens.length)) return look().then(() => byId("prompt").focus());
  state.isWriting = true;
  say("Writing…");
  draw();
  await heal();
  const began = performance.now();
  let [count, pace] = [0, ""];
  if (byId("slow").checked) {
    document.body.setAttribute("aria-busy", "false");
    do {
      count += await drawTokens(1);
      await lookInside();
      await new Promise((resolve) => (state.timer = setTimeout(resolve, SLOW_MOTION_MILLISECONDS)));
    } while (count < length && !hasEnded());
  } else {
    count = await drawTokens(length);
    pace = `, at ${Math.round((1000 * count) / (performance.now() - began)).toLocaleString("en")} a second`;
  }
  state.isWriting = false;
  if (hasEnded()) state.position--; // the token after which it chose to end
  say(
    `Wrote ${count.toLocaleString("en")} token${count === 1 ? "" : "s"}${pace}.${hasEnded() ? " It ended there." : ""}`,
  );
  await look();
}

async function step() {
  if (hasMessage()) await sendMessage();
  await drawTokens(1);
  say("");
  await look();
}

/** Put a token of the user's choice after `position`, in place of all that followed. */
async function pick(position, guess) {
  if (IS_CHAT && position + 1 < state.prompt.length) {
    throw new Error("Only the reply can be changed. Choose one of its tokens, or the last one before it.");
  }
  const kept = state.tokens.slice(0, position + 1);
  const token = await engine.ask("spell", { ids: [...idsOf(kept), guess.id] });
  setTokens([...kept, { ...token, bits: -Math.log2(guess.probability) }]);
  say("");
  await look();
}

function undo() {
  const rest = state.tokens.slice(0, -1);
  setTokens(rest.some((token) => !token.prompt) ? rest : [...state.prompt]);
  say("");
  return look();
}

function reset() {
  if (IS_CHAT) [state.messages, state.prompt] = [[], []];
  setTokens([...state.prompt]);
  say("");
  return look();
}

function showSliders() {
  for (const slider of document.querySelectorAll(".slider")) {
    slider.querySelector(".value").textContent = slider.querySelector("input").valueAsNumber.toFixed(2);
  }
}

function listen() {
  byId("write").addEventListener("click", () => act(state.isWriting ? look : write));
  for (const action of [step, undo, reset]) byId(action.name).addEventListener("click", () => act(action));
  byId("prompt").addEventListener("input", () => {
    state.isRead = false;
    if (!IS_CHAT) act(look);
    else if (state.isReady) draw();
  });
  byId("settings").addEventListener("input", () => {
    showSliders();
    if (!state.isWriting) act(look);
  });
  document.addEventListener("keydown", (event) => {
    if (event.isComposing) return; // an input method uses these keys too
    const sends = IS_CHAT && event.target === byId("prompt") && !event.shiftKey;
    if (event.key === "Escape" && state.isWriting) act(look);
    if (event.key === "Enter" && (sends || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      act(write);
    }
  });
}

function embedded(key) {
  const holder = byId(`file-${key}`);
  holder.remove(); // so that its text can be freed
  return fromBase64(holder.textContent);
}

async function library(key) {
  if (!(key in DATA.downloads)) {
    return new Response(new Blob([embedded(key)]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  }
  const { url, integrity } = DATA.downloads[key];
  try {
    return await (await fetch(url, { integrity, credentials: "omit", referrerPolicy: "no-referrer" })).arrayBuffer();
  } catch {
    throw new Error(
      `It needs ${url}, which could not be downloaded, or was not the expected file. Check the network, and reload. ` +
        "For a page that needs no network, export it again with --runtime.",
    );
  }
}

async function start() {
  showSliders();
  listen();
  document.body.setAttribute("aria-busy", "true");
  for (const view of document.querySelectorAll("#text-view, .follows")) view.hidden = true;
  if (Object.keys(DATA.downloads).length) say("Downloading the runtime…");
  try {
    const files = Object.fromEntries(await Promise.all(DATA.libraries.map(async (key) => [key, await library(key)])));
    files.graph = embedded("graph").buffer;
    const request = { files, model: DATA.model, tokenizer: DATA.tokenizer };
    if (!(await engine.ask("load", request, null, Object.values(files)))) {
      report(
        "warning",
        "On a test sentence, this browser cuts text into other tokens than Python does, so results may differ.",
      );
    }
  } catch (error) {
    say("");
    document.body.setAttribute("aria-busy", "false");
    return report("problem", `The model could not start. ${error.message}`);
  }
  state.isReady = true;
  byId("text-view").hidden = false;
  say("");
  await act(look);
}

start();
