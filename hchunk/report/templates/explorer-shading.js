// A scale gives each byte of a panel a value, and each value a colour. The legend is drawn from the same scale.

const AMBER = [246, 178, 36], CRIMSON = [222, 44, 112];
// A uniform guess costs 8 bits. Up to there, a cost has the same colour on every page.
const UNIFORM_BITS = 8, LEAST_TOP = 12, UNIFORM_OPACITY = 0.6, TOP_OPACITY = 0.8;
const LEGEND_STEPS = 4;

const mix = (from, to, share) => from + (to - from) * share;
const blend = share => `rgb(${AMBER.map((level, index) => Math.round(mix(level, CRIMSON[index], share))).join(" ")})`;

const PROBABILITY = {
  ticks: [0, 1],
  unit: " probability of a start",
  values: panel => panel.data.p[0],
  paint: p => ({colour: blend(0), opacity: p}),
};

/** Above 8 bits, the colour turns to crimson, which it reaches at the dearest byte of these panels. */
function costScale(panels) {
  const values = panel => panel.data.bits ? panel.bytes.map((_, at) => panel.cost(at).reduce((bits, size) => bits / size)) : [];
  const most = panels.flatMap(values).reduce((a, b) => Math.max(a, b), 0), top = Math.max(LEAST_TOP, Math.ceil(most));
  return {
    ticks: most > UNIFORM_BITS ? [0, UNIFORM_BITS, top] : [0, UNIFORM_BITS],
    unit: " bits per byte",
    values,
    paint(bits) {
      if (bits <= UNIFORM_BITS) return {colour: blend(0), opacity: UNIFORM_OPACITY * bits / UNIFORM_BITS};
      const share = (bits - UNIFORM_BITS) / (top - UNIFORM_BITS);
      return {colour: blend(share), opacity: mix(UNIFORM_OPACITY, TOP_OPACITY, share)};
    },
  };
}

function scaleFor(shade, panels) {
  return shade === "bits" ? costScale(panels) : shade === "p" ? PROBABILITY : null;
}

/** The ticks, with the colours between each two. */
function legend({ticks, unit, paint}) {
  const ramp = (low, high) => {
    const stops = Array.from({length: LEGEND_STEPS + 1}, (_, step) => paint(mix(low, high, step / LEGEND_STEPS)));
    const colours = stops.map(({colour, opacity}) => colour.replace(")", ` / ${opacity})`));
    return Object.assign(make("i"), {style: `background: linear-gradient(to right, ${colours})`});
  };
  return [...ticks.flatMap((tick, index) => index ? [ramp(ticks[index - 1], tick), `${tick}`] : [`${tick}`]), unit];
}
