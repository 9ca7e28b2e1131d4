// What the page can ask of the worker. A job that is a generator reports as it goes, and can be cancelled there.

const NEXT_SHOWN = 10;
const LENS_SHOWN = 3;
let model, text;

const bitsOf = (logits, id) => (logSumExp(logits) - logits[id]) / Math.LN2;

function guesses(logits, count) {
  const total = logSumExp(logits);
  if (!Number.isFinite(total)) throw new Error("The model gave logits that are not finite.");
  return largest(logits, count).map((id) => ({ id, name: text.names[id], probability: Math.exp(logits[id] - total) }));
}

const JOBS = {
  /** Returns whether the tokenizer gives Python's ids for a test sentence. */
  async load({ files, model: config, tokenizer }) {
    const load = (bytes) => bytes && import(URL.createObjectURL(new Blob([bytes], { type: "text/javascript" })));
    const [ort, tokenizers, jinja] = await Promise.all([files.ort, files.tokenizers, files.jinja].map(load));
    // Threads would need headers that only a server can send.
    Object.assign(ort.env.wasm, { numThreads: 1, wasmBinary: files.wasm });
    model = new Model(ort, await ort.InferenceSession.create(files.graph), config);
    text = new Text(tokenizers, jinja, tokenizer);
    return String(text.encode(tokenizer.probe.text)) === String(tokenizer.probe.ids);
  },

  read({ text: prompt }) {
    text.check(prompt);
    const ids = text.encode(prompt);
    if (!ids.length && model.start === null) throw new Error("This model needs some text to continue. Type a prompt.");
    return text.tokens(ids.length ? ids : [model.start]);
  },

  /** The model sees as many of the latest exchanges as leave room for its reply, as in `Chat`. */
  readChat({ system, history, asked, length }) {
    const opening = system ? [{ role: "system", content: system }] : [];
    for (const message of [...opening, asked]) text.checkMessage(message);
    let ids = text.chatIds([...opening, asked]);
    for (let start = history.length - 2; text.chat.remembers && start >= 0; start -= 2) {
      const longer = text.chatIds([...opening, ...history.slice(start), asked]);
      if (longer.length > model.window - Math.min(length, model.window / 2)) break;
      ids = longer;
    }
    return text.tokens(ids);
  },

  spell: ({ ids }) => text.tokens(ids).at(-1),

  heal: async ({ text: prompt, ids, settings }) => text.tokens(await healed(model, text, prompt, ids, settings)),

  /** Reports each token that it draws, and returns their count. */
  async *write({ ids, count, settings }) {
    const read = text.reader();
    ids.forEach(read);
    for (let drawn = 1; ; drawn++) {
      const logits = await model.predict(ids);
      const id = sample(allowedLogits(logits, ids, model.suppressed, settings), settings, ids.length);
      ids.push(id);
      yield { ...read(id), bits: bitsOf(logits, id) };
      if (drawn === count || model.ends.includes(id)) return drawn;
    }
  },

  /** Reports the surprise at each position, from the window that would have predicted it. */
  async *score({ ids, positions }) {
    for (const position of positions) {
      yield { position, bits: bitsOf(await model.predict(ids.slice(0, position)), ids[position]) };
    }
  },

  /** The next token after `position`, and attention and the lens from `start` up to `stop`, inside the window. */
  async look({ ids, position, start: wanted, stop, settings }) {
    const first = stop - model.inView(stop);
    const start = Math.max(wanted, first);
    const { attention, lens } = await model.run(ids.slice(first, stop), stop - start);
    const [layers, rows, size] = lens.dims;
    const logitsAt = (row) => lens.data.subarray(row * size, (row + 1) * size);
    const logits = logitsAt((layers - 1) * rows + position - start);
    const shares = chances(allowedLogits(logits, ids.slice(0, position + 1), model.suppressed, settings), settings);
    return {
      first,
      start,
      next: guesses(logits, NEXT_SHOWN).map((guess) => ({ ...guess, chance: shares[guess.id] })),
      attention: attention.data,
      lens: Array.from({ length: layers * rows }, (_, row) => guesses(logitsAt(row), LENS_SHOWN)),
    };
  },
};

let queue = Promise.resolve();
let cancellations = 0;

// Lets waiting messages arrive. A timer would do so too, but takes 4 ms.
const channel = new MessageChannel();
function takeMessages() {
  return new Promise((resolve) => {
    channel.port1.onmessage = resolve;
    channel.port2.postMessage(null);
  });
}

async function perform({ id, kind, request }, isCancelled) {
  await takeMessages();
  if (isCancelled()) return;
  try {
    const result = await JOBS[kind](request);
    if (!result[Symbol.asyncIterator]) return postMessage({ id, result });
    while (!isCancelled()) {
      const { done, value } = await result.next();
      if (done) return postMessage({ id, result: value });
      postMessage({ id, progress: value });
      await takeMessages();
    }
  } catch (error) {
    postMessage({ id, error: String(error.message ?? error) });
  }
}

onmessage = ({ data }) => {
  if (data.kind === "cancel") return void cancellations++;
  const before = cancellations;
  queue = queue.then(() => perform(data, () => cancellations !== before));
};
