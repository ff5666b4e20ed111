// The browser lays the text out untouched, so that letters join and run in their own direction. The boxes are then
// drawn behind it, from where each character turned out to lie.

const ROW = 24, NESTING = 3, LANE = 5, TICK = 4, GAP = 14;  // pixels
const RIGHT_TO_LEFT = /^(?!\p{Nd})[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
// In Arabic and many other scripts, ligatures are part of the spelling. In these three they only blur where a chunk ends.
const JOINED = /^[^\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}]/u;

/** One text with its boundaries. `data` has offsets in bytes, from the start of this text. */
class Panel {
  constructor(parent, data, lanes = []) {
    Object.assign(this, {data, lanes, cells: [], bytes: [], marks: make("div", "marks"), cursor: make("div", "marks")});
    const layer = make("div", "layer");
    this.element = make("div", "panel", this.marks, this.cursor, layer);
    this.write(layer);
    // From the middle of the text's row: the top of the tokens' row, and of the lanes.
    const margin = NESTING * (data.starts.length - 1);
    this.tokensTop = ROW / 2 + margin + 3;
    this.lanesTop = this.tokensTop + (data.tokens ? ROW + 3 : 0);
    this.above = ROW / 2 + margin + GAP / 2;
    this.line = this.above + this.lanesTop + LANE * lanes.length + GAP / 2;
    this.element.style.setProperty("--line", `${this.line}px`);
    layer.style.top = `${this.above - this.line / 2}px`;
    if (data.tokens) {
      const beneath = Object.assign(layer.cloneNode(true), {className: "layer beneath", inert: true});
      beneath.style.top = `${this.above - this.line / 2 + this.tokensTop + ROW / 2}px`;
      this.element.append(beneath);
    }
    Object.assign(this.element, {tabIndex: 0, panel: this});
    parent.append(this.element);
  }

  write(layer) {
    let paragraph = null, node = null, joined = false;
    for (const cell of cellsOf(this.data.text)) {
      paragraph ??= layer.appendChild(Object.assign(make("div"), {dir: "auto"}));
      if (cell.shown !== cell.text) {
        // Its own `dir` keeps the letters of an escape from setting the paragraph's direction.
        const escape = Object.assign(make("span", BLANKS.has(cell.text) ? "escape blank" : "escape", cell.shown), {dir: "ltr"});
        Object.assign(cell, {node: paragraph.appendChild(escape).firstChild, from: 0});
        node = null;
      } else {
        if (/^\p{L}/u.test(cell.text) && joined !== (joined = JOINED.test(cell.text))) node = null;
        node ??= (joined ? paragraph.appendChild(make("span", "joined")) : paragraph).appendChild(new Text());
        Object.assign(cell, {node, from: node.length});
        node.appendData(cell.text);
      }
      cell.at = this.bytes.length;
      this.cells.push(cell);
      for (const value of cell.bytes) this.bytes.push({value, cell});
      if (cell.text === "\n") paragraph = node = null;
    }
  }

  /** Gives each byte its line, and its share of its character's width. */
  measure() {
    const origin = this.element.getBoundingClientRect(), range = new Range();
    for (const cell of this.cells) {
      range.setStart(cell.node, cell.from);
      range.setEnd(cell.node, cell.from + cell.shown.length);
      // Where a line wraps, a character can also get an empty box on the other line.
      const box = [...range.getClientRects()].sort((a, b) => b.width - a.width)[0] ?? range.getBoundingClientRect();
      cell.row = Math.floor(((box.top + box.bottom) / 2 - origin.top) / this.line);
      [cell.left, cell.right] = [box.left - origin.left, box.right - origin.left];
    }
    const leftOf = (a, b) => Boolean(a && b) && a.row === b.row && Math.abs(a.right - b.left) < 1 && a.left < b.left;
    this.cells.forEach((cell, index) => {
      // Spaces, punctuation and emoji have no direction of their own: they run as their neighbours were placed.
      const neutral = !/^[\p{L}\p{Nd}]/u.test(cell.text);
      cell.backwards = neutral
        ? leftOf(this.cells[index + 1], cell) || leftOf(cell, this.cells[index - 1])
        : RIGHT_TO_LEFT.test(cell.text);
      const width = (cell.right - cell.left) / cell.bytes.length;
      cell.bytes.forEach((_, place) => {
        const left = cell.backwards ? cell.right - (place + 1) * width : cell.left + place * width;
        Object.assign(this.bytes[cell.at + place], {row: cell.row, left, right: left + width});
      });
    });
  }

  /** The stretches of the page that these bytes cover: several where a line wraps or the direction turns. */
  stretches(start, end) {
    const found = [];
    for (const {row, left, right} of this.bytes.slice(start, end).sort((a, b) => a.row - b.row || a.left - b.left)) {
      const last = found.at(-1);
      if (last?.row === row && left - last.right < 1) last.right = Math.max(last.right, right);
      else found.push({row, left, right});
    }
    return found;
  }

  /** Where a byte begins in reading order, or ends. */
  edge(at, ending) {
    const byte = this.bytes[at];
    return {row: byte.row, x: byte.cell.backwards === ending ? byte.left : byte.right};
  }

  box(parent, className, {row, left, right}, top, height, inset = 0) {
    const box = parent.appendChild(make("div", className));
    // A byte of an emoji can be narrower than two borders, and its box then stands out evenly on both sides.
    const width = Math.max(inset ? 2 : 1, right - left - 2 * inset);
    box.style.cssText = `left:${(left + right - width) / 2}px;width:${width}px;`
      + `top:${row * this.line + this.above + top}px;height:${height}px`;
    return box;
  }

  units(className, starts, top, height, inset) {
    starts.forEach((start, index) => {
      const end = starts[index + 1] ?? this.bytes.length, stretches = this.stretches(start, end);
      // A full edge inside a character would hide it, so a tick stands there.
      const whole = at => at === this.bytes.length || this.bytes[at].cell.at === at, front = this.edge(start, false);
      const edges = [whole(start) && front, whole(end) && this.edge(end - 1, true)].filter(Boolean);
      if (!whole(start) && height >= ROW) {
        const tick = {row: front.row, left: front.x - 1, right: front.x + 1};
        this.box(this.marks, `${className} tick`, tick, top + height - TICK, TICK + 1);
      }
      for (const stretch of stretches) {
        const box = this.box(this.marks, className, stretch, top, height, inset);
        Object.assign(box.dataset, {start, end});
        for (const side of ["left", "right"]) {
          const closed = edges.some(({row, x}) => row === stretch.row && Math.abs(x - stretch[side]) < 1);
          box.classList.toggle(`open-${side}`, !closed);
        }
      }
    });
  }

  /** The cost of the unit that holds a byte, and that unit's size. */
  cost(at) {
    const {bits, starts: [starts]} = this.data, size = this.bytes.length;
    if (bits.length === size) return [bits[at], 1];
    const unit = holding(starts, at);
    return [bits[unit], (starts[unit + 1] ?? size) - starts[unit]];
  }

  /** An inner stage's router sees only the starts of the stage before. */
  probability(stage, at) {
    const {p, starts} = this.data, index = stage ? holding(starts[stage - 1], at) : at;
    return !stage || starts[stage - 1][index] === at ? p[stage][index] : undefined;
  }

  /** `scale` is one of `scaleFor`, or null for no shading. */
  draw(scale) {
    const {starts, tokens} = this.data;
    this.marks.replaceChildren();
    scale?.values(this).forEach((value, at) => {
      const {colour, opacity} = scale.paint(value);
      Object.assign(this.box(this.marks, "shade", this.bytes[at], -ROW / 2, ROW).style, {background: colour, opacity});
    });
    starts.forEach((offsets, stage) => {
      const height = ROW + 2 * NESTING * stage;
      this.units(stage ? "stage-2" : "stage-1", offsets, -height / 2, height, 0.5);
    });
    if (tokens) this.units("token", tokens, this.tokensTop, ROW, 0.5);
    this.lanes.forEach((lane, index) => {
      const className = lane.step === this.data.step ? "lane current" : "lane";
      this.units(className, lane.starts.at(-1), this.lanesTop + LANE * index, LANE - 1, 1);
    });
  }

  /** The byte of this line that is nearest to `x`, or -1 if there is no such line. */
  nearest(row, x) {
    let best = -1, least = Infinity;
    this.bytes.forEach((byte, at) => {
      const distance = byte.row === row ? Math.max(byte.left - x, x - byte.right) : Infinity;
      if (distance < least) [best, least] = [at, distance];
    });
    return best;
  }

  /** The byte at this place in the window, or -1. */
  under({clientX, clientY}) {
    const origin = this.element.getBoundingClientRect();
    const x = clientX - origin.left, line = Math.floor((clientY - origin.top) / this.line);
    return this.bytes.findIndex(({row, left, right}) => row === line && left <= x && x < right);
  }

  /** Whether the text runs from the right at this byte. Digits and signs go by their paragraph. */
  runsFromRight(at) {
    const {text, backwards, node} = this.bytes[at].cell;
    if (/^\p{L}/u.test(text)) return backwards;
    return getComputedStyle(node.parentElement.closest("div")).direction === "rtl";
  }

  /** Draws the cursor on a byte, and returns it. */
  highlight(at) {
    return this.box(this.cursor, "cursor", this.bytes[at], -ROW / 2, this.lanesTop + ROW / 2 - 3);
  }
}
