// The byte that the reader points at, with a mouse, a finger or the keys, and the tip that stays beside it.

const TIP_GAP = 6;  // pixels

class Cursor {
  /** `neighbour(panel, step)` gives the panel that comes after it (1) or before it (-1), and turns the page if need be. */
  constructor(neighbour) {
    Object.assign(this, {neighbour, panel: null, at: -1, mouse: null, followsMouse: false, forwardKey: null});
    addEventListener("pointermove", event => {
      // A browser may report a mouse that lies still, when the keys scroll the text beneath it.
      const moved = event.clientX !== this.mouse?.clientX || event.clientY !== this.mouse?.clientY;
      if (event.pointerType !== "touch" && moved) this.point(this.mouse = event);
    });
    addEventListener("pointerdown", event => event.pointerType === "touch" || this.point(this.mouse = event));
    // A finger that scrolls gets no pointerup.
    addEventListener("pointerup", event => event.pointerType === "touch" && this.point(event));
    document.documentElement.addEventListener("pointerleave", () => this.followsMouse && this.clear());
    addEventListener("focusout", event => event.target === this.panel?.element && this.clear());
    addEventListener("keydown", event => this.key(event));
    for (const change of ["scroll", "resize"]) addEventListener(change, () => this.refresh());
    addEventListener("pagehide", () => this.clear());
  }

  clear() {
    this.followsMouse = false;
    this.set(null, -1);
  }

  /** Goes to whatever lies at a pointer's place. */
  point(event) {
    const panel = document.elementFromPoint(event.clientX, event.clientY)?.closest(".panel")?.panel;
    Object.assign(this, {followsMouse: event.pointerType !== "touch", forwardKey: null});
    this.set(panel, panel?.under(event) ?? -1);
  }

  /** To call when the text has moved or changed. A mouse then points at other text, while any other cursor moves along. */
  refresh() {
    if (this.followsMouse) this.point(this.mouse);
    else this.set(this.panel?.element.isConnected ? this.panel : null, this.at);
  }

  set(panel, at, {reveal = false} = {}) {
    const tip = byId("tip");
    this.panel?.cursor.replaceChildren();
    Object.assign(this, panel && at >= 0 ? {panel, at} : {panel: null, at: -1});
    if ((tip.hidden = !this.panel)) return;
    const mark = panel.highlight(at), {clientWidth, clientHeight} = document.documentElement;
    tip.replaceChildren(figures(panel, at), ...quotes(panel, at));
    tip.style.left = "0";  // Else the room to the right of its last place would set its width.
    if (reveal) {
      const {top, bottom} = mark.getBoundingClientRect();
      const above = top - GAP - this.ceiling(panel), below = bottom + 2 * TIP_GAP + tip.offsetHeight - clientHeight;
      scrollBy(0, Math.min(above, Math.max(0, below)));
    }
    const near = mark.getBoundingClientRect(), fitsBelow = near.bottom + TIP_GAP + tip.offsetHeight < clientHeight;
    tip.style.left = `${Math.max(0, Math.min(near.left - 30, clientWidth - tip.offsetWidth - 4))}px`;
    tip.style.top = `${Math.max(0, fitsBelow ? near.bottom + TIP_GAP : near.top - TIP_GAP - tip.offsetHeight)}px`;
    tip.hidden = near.bottom <= this.ceiling(panel) || near.top >= clientHeight;
  }

  /** Where the controls that stay at the top of the window end. */
  ceiling(panel) {
    const slider = panel.element.closest("#training")?.querySelector("#slider");
    return Math.max(...[byId("controls"), slider].filter(Boolean).map(bar => bar.getBoundingClientRect().bottom));
  }

  key(event) {
    if (event.key === "Escape") this.clear();
    // With Alt, an arrow is the browser's Back or Forward.
    if (!event.target.panel || !event.key.startsWith("Arrow") || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const vertical = {ArrowDown: 1, ArrowUp: -1}[event.key];
    let forwardKey = null;
    // The way that the text runs where the reader sets out is forward from then on. If each turn of the text swapped
    // the keys, a key that is held would go to and fro there.
    if (this.panel && !vertical) {
      forwardKey = this.forwardKey ?? (this.panel.runsFromRight(this.at) ? "ArrowLeft" : "ArrowRight");
    }
    const [panel, at] = !this.panel ? this.firstInView(event.target.panel)
      : vertical ? this.nextLine(vertical) : this.nextByte(event.key === forwardKey ? 1 : -1);
    panel.element.focus({preventScroll: true});
    Object.assign(this, {followsMouse: false, forwardKey});
    this.set(panel, at, {reveal: true});
  }

  firstInView(panel) {
    const row = (this.ceiling(panel) - panel.element.getBoundingClientRect().top) / panel.line;
    return [panel, Math.max(0, panel.bytes.findIndex(byte => byte.row >= row))];
  }

  nextByte(step) {
    const {panel, at} = this;
    if (panel.bytes[at + step]) return [panel, at + step];
    const next = this.neighbour(panel, step);
    return next ? [next, step > 0 ? 0 : next.bytes.length - 1] : [panel, at];
  }

  nextLine(step) {
    const {panel, at} = this, {row, left, right} = panel.bytes[at], x = (left + right) / 2;
    const found = panel.nearest(row + step, x);
    if (found >= 0) return [panel, found];
    const next = this.neighbour(panel, step);
    return next ? [next, next.nearest(next.bytes.at(step > 0 ? 0 : -1).row, x)] : [panel, at];
  }
}
