// The page that `inspect` writes. It has a frame for each of the run's snapshots, and last for the model itself.

const PLAY_MILLISECONDS = 6000; // for all of training
const LONGEST_PAUSE = 900;

const frames = DATA.frames.map((frame) => ({ ...frame, attention: fromBase64(frame.attention) }));
const views = new Views((position) => show(current, position));
const asGuesses = (pairs) => pairs.map(([name, probability]) => ({ name, probability }));
const triangle = (rows) => (rows * (rows + 1)) / 2; // a head's weights are stored up to the diagonal, row by row
let current = frames.length - 1;

/** NaN if every token is given. */
function meanSurprise({ tokens }) {
  const predicted = tokens.filter((token) => !token.given);
  return predicted.reduce((sum, token) => sum + token.bits, 0) / predicted.length;
}

function show(index, wanted) {
  const { tokens, layers, heads, attention, lens, next } = frames[index];
  const position = Math.min(wanted, tokens.length - 1); // a run may have changed its tokenizer
  current = index;
  views.showTokens(tokens, position);
  views.showNext(asGuesses(next[position]));
  views.showDetail({
    layers,
    heads,
    first: 0,
    ...mapRange(position, tokens.length),
    weight: (layer, head, from, to) =>
      attention[(layer * heads + head) * triangle(tokens.length) + triangle(from) + to] / 255,
    lens: (layer, at) => asGuesses(lens[layer][at]),
  });
}

function showFrame(index) {
  show(index, views.position);
  const [{ label }, mean] = [frames[index], meanSurprise(frames[index])];
  const bits = Number.isNaN(mean) ? "" : `${mean.toFixed(1)} bits of surprise per token`;
  byId("frame").value = index;
  byId("frame").setAttribute("aria-valuetext", bits ? `${label}, ${bits}` : label);
  byId("frame-label").textContent = label;
  byId("frame-bits").textContent = bits;
  [...byId("curve").children].forEach((bar, at) => bar.classList.toggle("current", at === index));
}

function showTraining() {
  let timer = null;
  const pause = () => {
    clearInterval(timer);
    timer = null;
    byId("play").textContent = "Play";
  };
  const goTo = (index) => {
    pause();
    showFrame(index);
  };
  const highest = Math.max(...frames.map(meanSurprise));
  byId("curve").hidden = !highest;
  frames.forEach((frame, index) => {
    const bar = withLevel(element("div", { title: frame.label }), meanSurprise(frame) / highest);
    bar.addEventListener("click", () => goTo(index));
    byId("curve").append(bar);
  });
  byId("frame").addEventListener("input", ({ target }) => goTo(target.valueAsNumber));
  byId("play").addEventListener("click", () => {
    if (timer) return pause();
    if (current === frames.length - 1) showFrame(0);
    byId("play").textContent = "Pause";
    const advance = () => (current + 2 < frames.length ? showFrame : goTo)(current + 1);
    timer = setInterval(advance, Math.min(LONGEST_PAUSE, PLAY_MILLISECONDS / frames.length));
  });
  showFrame(current);
}

show(current, Infinity);
if (frames.length > 1) showTraining();
if (window.frameElement) {
  // In a notebook, the frame takes the page's height.
  new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight + 1}px`)).observe(document.body);
}
