// What the tip says about one byte of a panel.

const MAX_ROWS = 8, MAX_QUOTED = 60;

/** A row for each byte of the character, since one of an emoji's can be narrower than the pointer. */
function figures(panel, pointed) {
  const {p, bits, starts, offset = 0} = panel.data, cell = panel.bytes[pointed].cell;
  const routers = p.map((_, stage) => p.length > 1 ? `p, stage ${stage + 1}` : "p");
  const titles = ["offset", "byte, in hex", ...routers, ...(bits ? ["bits"] : [])];
  const table = make("table", "", make("tr", "", ...titles.map(title => make("th", "", title))));
  const first = Math.max(cell.at, pointed - MAX_ROWS / 2);
  for (let at = first; at < Math.min(cell.at + cell.bytes.length, first + MAX_ROWS); at++) {
    const row = make("tr", at === pointed ? "pointed" : "");
    row.append(make("td", "", count(offset + at)), make("td", "", `0x${hex(panel.bytes[at].value, 2)}`));
    p.forEach((_, stage) => {
      const shown = offset + at === 0 ? "forced" : panel.probability(stage, at)?.toFixed(3) ?? "";
      row.append(make("td", starts[stage][holding(starts[stage], at)] === at ? "start" : "", shown));
    });
    if (bits) {
      const [cost, size] = panel.cost(at);
      row.append(make("td", "", cost.toFixed(2) + (size > 1 ? ` for ${size} bytes` : "")));
    }
    table.append(row);
  }
  return table;
}

/** The chunk of each stage that holds the byte, and its token. They are in whole characters, with any cut marked. */
function quotes({data: {starts, tokens}, bytes}, at) {
  const named = starts.map((offsets, stage) => [starts.length > 1 ? `stage ${stage + 1}` : byId("text").dataset.unit, offsets]);
  const cut = edge => edge < bytes.length && bytes[edge].cell.at < edge ? INSIDE : "";
  return [...named, ...(tokens ? [["token", tokens]] : [])].map(([name, offsets]) => {
    const index = holding(offsets, at), start = offsets[index], end = offsets[index + 1] ?? bytes.length;
    const cells = new Set(bytes.slice(start, Math.min(end, start + MAX_QUOTED)).map(byte => byte.cell));
    const text = cut(start) + [...cells].map(cell => cell.shown).join("") + (end - start > MAX_QUOTED ? "…" : cut(end));
    return make("p", "", `${name}: `, make("bdi", "", text));
  });
}
