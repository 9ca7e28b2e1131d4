// The ONNX graph on ONNX Runtime Web, with its KV cache and the window rule.
"use strict";

function sharedLength(first, second) {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length++;
  return length;
}

class Model {
  cached = []; // the ids that the cache holds
  logits = null; // after the last of them

  constructor(ort, session, config) {
    Object.assign(this, config, { Tensor: ort.Tensor, session });
    const parts = session.inputNames.filter((name) => name.startsWith("past_key_values."));
    this.cache = parts.map((input) => ({ input, output: input.replace("past_key_values", "present"), tensor: null }));
  }

  /** How many of `count` tokens predict the next: `tokens_in_view` in window_tinygpt.py. */
  inView(count) {
    const over = count - this.window;
    return over <= 0 ? count : count - Math.ceil(over / this.windowStep) * this.windowStep;
  }

  /** The next token's logits, after a text of any length. */
  predict(ids) {
    return this.logitsAfter(ids.slice(-this.inView(ids.length)));
  }

  /** The same, after ids that fit the window. */
  async logitsAfter(ids) {
    if (ids.length !== this.cached.length || sharedLength(ids, this.cached) < ids.length) await this.run(ids, 0);
    return this.logits;
  }

  /** Run the graph on what the cache lacks of `ids`. It also gives attention and the lens for the last `watched`. */
  async run(ids, watched) {
    const known = Math.min(sharedLength(ids, this.cached), ids.length - Math.max(1, watched));
    const fresh = ids.length - known;
    const integers = (length, value, ...rows) =>
      new this.Tensor(
        "int64",
        BigInt64Array.from({ length }, (_, at) => BigInt(value(at))),
        [...rows, length],
      );
    const inputs = {
      input_ids: integers(fresh, (at) => ids[known + at], 1),
      attention_mask: new this.Tensor("int64", new BigInt64Array(ids.length).fill(1n), [1, ids.length]),
      position_ids: integers(fresh, (at) => known + at, 1),
      kept: integers(1, () => fresh - 1),
      watched: integers(watched, (at) => fresh - watched + at),
    };
    for (const { input, tensor } of this.cache) inputs[input] = this.cropped(tensor, known);
    const outputs = await this.session.run(inputs);
    for (const part of this.cache) part.tensor = outputs[part.output];
    [this.cached, this.logits] = [[...ids], outputs.logits.data];
    return outputs;
  }

  /** The first `length` positions of keys or values, which are (1, key/value heads, positions, head size). */
  cropped(tensor, length) {
    if (tensor?.dims[2] === length) return tensor;
    const [size, stride] = [length * this.headSize, this.cached.length * this.headSize];
    const data = new Float32Array(this.keyValueHeads * size);
    for (let head = 0; length && head < this.keyValueHeads; head++) {
      data.set(tensor.data.subarray(head * stride, head * stride + size), head * size);
    }
    return new this.Tensor("float32", data, [1, this.keyValueHeads, length, this.headSize]);
  }
}
