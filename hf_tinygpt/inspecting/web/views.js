// The views that `inspect` and the playground share. Text reaches the page only as text, never as markup.
//
// A token is {id, text, name, special, bits, given, prompt}: `text` is its part of the running text, and `name` is how
// it reads alone. One that is `given`, as a chat's prompt is, has no surprise.
// A guess is {name, probability}, and in the playground also has an `id` and its `chance` of being drawn.
"use strict";

const DATA = JSON.parse(document.getElementById("data").textContent);
const MAP_TOKENS = 12;
const SHORT_TOKENS = 48; // such a text is set larger
const LENS_TOKENS = 4;
const MOST_SURPRISE = 12; // bits, at which the scale ends
const MOST_HEADS_BESIDE_MAP = 4;
const HIDDEN = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}\u200b\ufeff]/gu; // would not show, or would reorder the text
const SIGNS = { " ": "·", "\n": "↵", "\t": "⇥", "\r": "\\r" };

const byId = (id) => document.getElementById(id);
const range = (start, stop) => Array.from({ length: Math.max(0, stop - start) }, (_, index) => start + index);
const clamp = (value, lowest, highest) => Math.min(Math.max(value, lowest), highest);

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function withLevel(node, level) {
  node.style.setProperty("--level", clamp(level, 0, 1).toFixed(3));
  return node;
}

function shade(node, level) {
  node.classList.add("shaded");
  node.classList.toggle("strong", level > 0.3);
  return withLevel(node, level);
}

// Shares are shaded by their square root, or all but the largest would look like zero.
const shadeShare = (node, share) => shade(node, Math.sqrt(share));

function percent(share, digits = 0) {
  const text = (100 * share).toFixed(digits);
  return Number(text) === 0 && share > 0 ? `<${10 ** -digits}%` : `${text}%`;
}

function sign(character) {
  const code = character.codePointAt(0).toString(16);
  return SIGNS[character] ?? (code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`);
}

/** A token on its own, with a faint sign for each space and each character that would not show. */
function nameTag(name) {
  const parts = name.split(new RegExp(`( |${HIDDEN.source})`, "u"));
  return element("span", { class: "name" }, ...parts.map((part, at) => (at % 2 ? element("i", {}, sign(part)) : part)));
}

/** A token in running text. */
function textTag(token, attributes) {
  const text = token.special ? "" : token.text.replace(HIDDEN, (each) => ("\n\t".includes(each) ? each : sign(each)));
  const node = element("span", attributes, text);
  if (!text)
    node.dataset.mark = token.special ? token.name : "…"; // part of a character
  else if (text.startsWith("\n")) node.dataset.mark = SIGNS["\n"];
  return node;
}

function cell(tag, name, share) {
  const parts = [nameTag(name), " ", element("span", { class: "share" }, percent(share))];
  return shadeShare(element(tag, { class: "cell" }, ...parts), share);
}

const headerCell = (scope, ...children) => element("th", { scope }, ...children);

/** Scroll a box, and not the page, until one of its children shows. */
function reveal(box, child) {
  const [top, bottom] = [child.offsetTop - 5, child.offsetTop + child.offsetHeight + 5];
  box.scrollTop = clamp(box.scrollTop, bottom - box.clientHeight, top);
}

/** The positions in the attention map: they end at the chosen one, unless that is near the start of the text. */
function mapRange(position, length, window = Infinity) {
  const stop = Math.max(position + 1, Math.min(MAP_TOKENS, length, window));
  return { start: Math.max(0, stop - MAP_TOKENS), stop };
}

class Views {
  tokens = [];
  position = -1;
  head = { layer: 0, head: 0 };
  detail = null;

  /** `onChoose` is given the position of a token that the user chooses. */
  constructor(onChoose) {
    const box = byId("tokens");
    box.addEventListener("click", ({ target }) => {
      if (target !== box) onChoose([...box.children].indexOf(target));
    });
    box.addEventListener("keydown", (event) => {
      const forward = getComputedStyle(box).direction === "rtl" ? -1 : 1;
      const moves = {
        ArrowRight: forward,
        ArrowLeft: -forward,
        ArrowDown: 10,
        ArrowUp: -10,
        End: Infinity,
        Home: -Infinity,
      };
      if (!(event.key in moves) || event.altKey || event.metaKey || !this.tokens.length) return;
      event.preventDefault();
      onChoose(clamp(this.position + moves[event.key], 0, this.tokens.length - 1));
    });
    byId("heads").addEventListener("keydown", (event) => {
      const move = { ArrowRight: [0, 1], ArrowLeft: [0, -1], ArrowDown: [1, 0], ArrowUp: [-1, 0] }[event.key];
      if (!move) return;
      event.preventDefault();
      this.chooseHead(this.head.layer + move[0], this.head.head + move[1]);
    });
  }

  /** Only the tokens after those that are unchanged are drawn again, so that writing stays quick in a long text. */
  showTokens(tokens, position) {
    const box = byId("tokens");
    let same = 0;
    while (same < tokens.length && tokens[same] === this.tokens[same]) same++;
    while (box.children.length > same) box.lastChild.remove();
    this.tokens = [...tokens];
    for (const at of range(same, tokens.length)) {
      const attributes = { id: `token-${at}`, role: "option", class: tokens[at].prompt ? "prompt" : "" };
      box.append(textTag(tokens[at], attributes));
      this.showSurprise(at);
    }
    box.classList.toggle("short", tokens.length <= SHORT_TOKENS);
    const [before, chosen] = [box.children[this.position], box.children[position]];
    before?.classList.remove("chosen");
    before?.removeAttribute("aria-selected");
    this.position = position;
    this.describeChosen();
    if (!chosen) return;
    chosen.classList.add("chosen");
    chosen.setAttribute("aria-selected", "true");
    box.setAttribute("aria-activedescendant", chosen.id);
    reveal(box, chosen);
  }

  showSurprise(position) {
    shade(byId("tokens").children[position], (this.tokens[position].bits ?? 0) / MOST_SURPRISE);
    if (position === this.position) this.describeChosen();
  }

  describeChosen() {
    const token = this.tokens[this.position];
    if (!token) return byId("chosen").replaceChildren();
    const facts = [` is token ${this.position + 1} of ${this.tokens.length}, with id ${token.id}.`];
    if (!token.special && /\\x[89a-f]/.test(token.name) && token.text !== token.name)
      facts.push(" It holds part of a character.");
    if (token.bits != null) {
      facts.push(` The model gave it ${percent(2 ** -token.bits, 1)}: a surprise of ${token.bits.toFixed(1)} bits.`);
    } else if (this.position === 0) {
      facts.push(token.special ? " It marks the start of a text." : " Nothing comes before it to predict it.");
    } else if (token.given) {
      facts.push(" It is given: a chat model learns to predict only its replies.");
    }
    byId("chosen").replaceChildren(nameTag(token.name), ...facts);
  }

  /** With `onPick`, each guess is a button. */
  showNext(guesses, onPick) {
    const list = byId("next");
    const focused = [...list.children].findIndex((row) => row.contains(document.activeElement));
    const isAltered = guesses.some(({ probability, chance = probability }) => Math.abs(chance - probability) > 1e-4);
    const rows = guesses.map((guess) => {
      const bars = element("span", {}, withLevel(element("span", { class: "bar" }), guess.probability));
      const share = element("span", { class: "share" }, percent(guess.probability, 1));
      const row = element(onPick ? "button" : "div", {}, nameTag(guess.name), share, bars);
      if (isAltered) {
        bars.append(withLevel(element("span", { class: "bar drawn" }), guess.chance));
        row.title = `With your settings: ${percent(guess.chance, 1)}`;
        row.classList.toggle("cut", guess.chance === 0);
      }
      row.classList.toggle("actual", guess.name === this.tokens[this.position + 1]?.name);
      if (onPick) row.addEventListener("click", () => onPick(guess));
      return element("li", {}, row);
    });
    list.replaceChildren(...rows);
    rows[focused]?.firstChild.focus({ preventScroll: true });
    const rest = Math.max(
      0,
      guesses.reduce((left, guess) => left - guess.probability, 1),
    );
    const outlined = list.querySelector(".actual") ? " The outlined one comes next in the text." : "";
    byId("rest").textContent = `All other tokens share ${percent(rest, 1)}.${outlined}`;
    byId("next-legend").hidden = !isAltered;
    for (const subject of document.querySelectorAll(".subject")) {
      subject.replaceChildren(nameTag(this.tokens[this.position].name));
    }
  }

  /**
   * Attention and the lens. `first` is the first position in the model's window, and `start` and `stop` are the map's.
   * For a position in the map, `weight(layer, head, from, to)` gives attention and `lens(layer, position)` guesses.
   */
  showDetail(detail) {
    this.detail = { ...detail, tokens: this.tokens, position: this.position };
    [...byId("tokens").children].forEach((node, at) => node.classList.toggle("unseen", at < detail.first));
    this.showAttention();
    this.showLens();
  }

  chooseHead(layer, head) {
    this.head = { layer, head };
    this.showAttention(true);
  }

  showAttention(takesFocus = byId("heads").contains(document.activeElement)) {
    const { layers, heads, first, weight, tokens, position } = this.detail;
    this.head = { layer: clamp(this.head.layer, 0, layers - 1), head: clamp(this.head.head, 0, heads - 1) };
    const headCell = (layer, head) => {
      const weights = range(first, position + 1).map((at) => weight(layer, head, position, at));
      const most = Math.max(...weights);
      const button = cell("button", tokens[first + weights.indexOf(most)].name, most);
      const isChosen = layer === this.head.layer && head === this.head.head;
      button.setAttribute("aria-pressed", isChosen);
      button.setAttribute("aria-label", `Layer ${layer + 1}, head ${head + 1}: ${button.textContent}`);
      button.tabIndex = isChosen ? 0 : -1;
      button.addEventListener("click", () => this.chooseHead(layer, head));
      return element("td", {}, button);
    };
    const table = byId("heads");
    table.style.setProperty("--heads", heads);
    table.closest(".halves").classList.toggle("stacked", heads > MOST_HEADS_BESIDE_MAP);
    table.replaceChildren(
      element("tr", {}, element("td"), ...range(0, heads).map((head) => headerCell("col", `Head ${head + 1}`))),
      ...range(0, layers).map((layer) =>
        element(
          "tr",
          {},
          headerCell("row", `Layer ${layer + 1}`),
          ...range(0, heads).map((head) => headCell(layer, head)),
        ),
      ),
    );
    if (takesFocus) table.querySelector('[aria-pressed="true"]').focus();
    this.showHead((from, to) => weight(this.head.layer, this.head.head, from, to));
  }

  showHead(weight) {
    const { first, start, stop, tokens, position } = this.detail;
    const unseen = first ? ` The first ${first.toLocaleString("en")} tokens have left the window.` : "";
    const title = element("b", {}, `Layer ${this.head.layer + 1}, head ${this.head.head + 1}`);
    byId("head-caption").replaceChildren(title, ` spreads its attention like this.${unseen}`);
    const spans = range(first, position + 1).map((at) => {
      const share = weight(position, at);
      return shadeShare(textTag(tokens[at], { title: percent(share), class: at === position ? "chosen" : "" }), share);
    });
    byId("attended").replaceChildren(...spans);
    reveal(byId("attended"), spans.at(-1));

    const shown = range(start, stop);
    const square = (share) => shadeShare(element("td", { title: percent(share) }), share);
    const earlier = (from) => range(first, start).reduce((sum, to) => sum + weight(from, to), 0);
    const rows = shown.map((from) =>
      element(
        "tr",
        { class: from === position ? "chosen" : "" },
        headerCell("row", nameTag(tokens[from].name)),
        ...(start > first ? [square(Math.min(1, earlier(from)))] : []),
        ...shown.map((to) => (to <= from ? square(weight(from, to)) : element("td"))),
      ),
    );
    const labels = [
      ...(start > first ? [element("span", {}, "all earlier")] : []),
      ...shown.map((at) => nameTag(tokens[at].name)),
    ];
    byId("map").replaceChildren(
      ...rows,
      element("tr", {}, element("td"), ...labels.map((label) => headerCell("col", label))),
    );
  }

  showLens() {
    const { layers, start, lens, tokens, position } = this.detail;
    const shown = range(Math.max(start, position + 1 - LENS_TOKENS), position + 1);
    const role = (at) => ({ class: at === position ? "chosen" : at < position - 2 ? "earlier far" : "earlier" });
    const guessCell = (layer, at) => {
      const cells = lens(layer, at)
        .slice(0, at === position ? 3 : 1)
        .map(({ name, probability }) => {
          const node = cell("div", name, probability);
          node.classList.toggle("final", name === lens(layers - 1, at)[0].name);
          return node;
        });
      return element("td", role(at), ...cells);
    };
    const heading = (at) => element("th", { scope: "col", ...role(at) }, nameTag(tokens[at].name));
    byId("lens").replaceChildren(
      element("tr", {}, headerCell("row", "After"), ...shown.map(heading)),
      ...range(0, layers).map((layer) =>
        element("tr", {}, headerCell("row", `Layer ${layer + 1}`), ...shown.map((at) => guessCell(layer, at))),
      ),
    );
  }
}

function fromBase64(text) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(text);
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = characters.charCodeAt(at);
  return bytes;
}

byId("theme").addEventListener("click", () => {
  const settings = document.documentElement.dataset;
  const isDark = settings.theme ? settings.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  settings.theme = isDark ? "light" : "dark";
});
