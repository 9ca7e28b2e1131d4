// Token healing, as in inference/healing.py, which explains it. The page's greedy text is tested against Python's.

const TAIL_CHARACTERS = 200;
const PROBES = 16;
const BYTE_TOKEN = /^<0x[0-9A-F]{2}>$/;

/** Each stem, as ids, with the set of tokens that can follow it to reach or pass the prompt's end. */
function ways(text, prompt, ids) {
  const characters = [...prompt].slice(-TAIL_CHARACTERS);
  const tail = characters.join("");
  const own = text.spell(tail);
  const spelt = own.join("");
  const spellings = [...text.tokenizer.get_vocab().keys()].filter(
    (token) => token && !text.added.has(token) && !BYTE_TOKEN.test(token),
  );
  const longest = spellings.reduce((most, token) => Math.max(most, token.length), 0);
  const startingWith = (rest) => (rest.length > longest ? [] : spellings.filter((token) => token.startsWith(rest)));

  const probes = new Set(["a", ...characters.slice(-PROBES)]);
  const { decoder } = text.tokenizer;
  for (let size = 1; size <= Math.min(spelt.length, longest); size++) {
    for (const token of startingWith(spelt.slice(-size)).slice(0, PROBES)) {
      probes.add(decoder ? decoder([token.slice(size)]) : token.slice(size));
    }
  }
  const stems = own.map((_, length) => own.slice(0, length));
  for (const probe of probes) {
    let length = 0;
    stems.push(text.spell(tail + probe).filter((token) => (length += token.length) < spelt.length));
  }

  const found = new Map([[String(ids.slice(0, -1)), { stem: ids.slice(0, -1), last: new Set(ids.slice(-1)) }]]);
  for (const stem of new Map(stems.map((each) => [JSON.stringify(each), each])).values()) {
    const [same, begun] = [sharedLength(stem, own), stem.join("")];
    const kept = ids.length - (own.length - same);
    const fitsPrompt = kept >= 0 && own.slice(same).every((token, at) => text.idOf(token) === ids[kept + at]);
    const last = fitsPrompt && spelt.startsWith(begun) ? startingWith(spelt.slice(begun.length)) : [];
    if (!last.length) continue;
    const key = [...ids.slice(0, kept), ...stem.slice(same).map((token) => text.idOf(token))];
    if (!found.has(String(key))) found.set(String(key), { stem: key, last: new Set() });
    for (const token of last) found.get(String(key)).last.add(text.idOf(token));
  }
  return [...found.values()];
}

/** The prompt's ids, with an ending that is drawn as a token is. */
async function healed(model, text, prompt, ids, settings) {
  if (!prompt || !text.decode(ids).endsWith(prompt.at(-1))) return ids;
  const banned = new Set(model.suppressed.filter((id) => id !== ids.at(-1)));
  const all = ways(text, prompt, ids).map(({ stem, last }) => ({
    stem,
    last: [...last].filter((id) => !banned.has(id)),
  }));
  if (all.flatMap(({ last }) => last).length < 2) return ids;

  const common = Math.min(...all.map(({ stem }) => sharedLength(stem, all[0].stem)));
  const opening = common || model.start === null ? [] : [model.start]; // something must predict the first token
  const first = Math.max(0, opening.length + Math.max(...all.map(({ stem }) => stem.length)) - model.window);
  if (first >= common + opening.length) return ids;
  const logprobsAfter = async (stem) => {
    const logits = await model.logitsAfter([...opening, ...stem].slice(first));
    const total = logSumExp(logits);
    return (id) => logits[id] - total;
  };

  const [choices, scores] = [[], []];
  for (const { stem, last } of all) {
    let score = 0;
    for (let at = common; at < stem.length; at++) score += (await logprobsAfter(stem.slice(0, at)))(stem[at]);
    const logprob = await logprobsAfter(stem);
    for (const id of last) {
      choices.push([stem, id]);
      scores.push(score + logprob(id));
    }
  }
  return choices[sample(scores, settings, -1)].flat();
}
