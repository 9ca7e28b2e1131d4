// From logits to a token, by the steps of Transformers' `generate` and in their order.

function logSumExp(logits) {
  let [largest, sum] = [-Infinity, 0];
  for (const logit of logits) if (logit > largest) largest = logit;
  for (const logit of logits) sum += Math.exp(logit - largest);
  return largest + Math.log(sum);
}

function softmax(logits) {
  const total = logSumExp(logits);
  return new Float64Array(logits).map((logit) => Math.exp(logit - total));
}

/** The indices of the `count` largest values, largest first. */
function largest(values, count) {
  const best = [];
  values.forEach((value, index) => {
    let place = best.length;
    while (place > 0 && value > values[best[place - 1]]) place--;
    if (place < count) best.splice(place, 0, index);
    if (best.length > count) best.pop();
  });
  return best;
}

/** The logits after the repetition penalty, and without the tokens that are never drawn. */
function allowedLogits(logits, ids, suppressed, { repetition_penalty: penalty }) {
  const allowed = new Float64Array(logits);
  for (const id of penalty === 1 ? [] : new Set(ids)) allowed[id] *= allowed[id] < 0 ? penalty : 1 / penalty;
  for (const id of suppressed) allowed[id] = -Infinity;
  return allowed;
}

/** Each token's chance of being drawn. */
function chances(logits, { temperature, top_k, top_p, min_p }) {
  const [best] = largest(logits, 1);
  if (temperature === 0) return new Float64Array(logits.length).fill(1, best, best + 1);
  const shares = softmax(logits.map((logit) => logit / temperature));
  let least = min_p * shares[best];
  if (top_k || top_p < 1) {
    const sorted = shares
      .slice()
      .sort()
      .reverse()
      .subarray(0, top_k || shares.length);
    const wanted = top_p * sorted.reduce((sum, share) => sum + share);
    let [count, sum] = [0, 0];
    while (count < sorted.length && sum < wanted) sum += sorted[count++];
    least = Math.max(least, sorted[count - 1]);
  }
  const kept = shares.map((share) => (share < least ? 0 : share));
  const total = kept.reduce((sum, share) => sum + share);
  return kept.map((share) => share / total);
}

/** From 0 up to 1. With a seed it depends only on that and the position, so stepping and writing give the same text. */
function uniform(seed, position) {
  if (seed === null) return Math.random();
  const mix = (value) => {
    // MurmurHash3's finalizer
    value = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
    value = Math.imul(value ^ (value >>> 13), 0xc2b2ae35);
    return (value ^ (value >>> 16)) >>> 0;
  };
  return mix(mix(seed + 1) + Math.imul(position + 1, 0x9e3779b9)) / 2 ** 32;
}

function sample(logits, settings, position) {
  const shares = chances(logits, settings);
  let left = uniform(settings.seed, position);
  const index = shares.findIndex((share) => (left -= share) < 0);
  return index < 0 ? shares.findLastIndex((share) => share > 0) : index; // rounding can leave a little over
}
