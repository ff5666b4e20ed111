// The pages and the controls. `view` is all that the reader has chosen. The controls and the text both follow it, and
// the browser's history keeps it, so that they still agree after Back or a reload.

const MAX_LANES = 12;

const stored = id => byId(id) && JSON.parse(byId(id).textContent);
const clamp = (number, low, high) => Math.max(low, Math.min(high, number));
const documents = stored("documents"), training = stored("history"), pages = paginate();
const view = {page: 0, shade: "bits", point: training ? training.points.length - 1 : 0};
const cursor = new Cursor(neighbour), excerpt = training ? [excerptPanel(training)] : [];
// The list shows this in place of a document whose start is out of sight. To choose that document is then a change.
const further = Object.assign(new Option(), {hidden: true});
let shown = [];

/** The sections of each page. */
function paginate() {
  const found = [];
  let room = 0;
  for (const section of document.querySelectorAll("script.section")) {
    if (room <= 0) {
      found.push([]);
      room = Number(byId("text").dataset.pageBytes);
    }
    found.at(-1).push(section);
    room -= section.dataset.bytes;
  }
  return found;
}

function excerptPanel({points, ...text}) {
  const lanes = points.length <= MAX_LANES ? points
    : Array.from({length: MAX_LANES}, (_, index) => points[Math.round(index * (points.length - 1) / (MAX_LANES - 1))]);
  return new Panel(byId("excerpt"), {...text, ...points.at(-1)}, lanes);
}

function showPage() {
  byId("page").value = view.page + 1;
  byId("previous").disabled = view.page === 0;
  byId("next").disabled = view.page >= pages.length - 1;
  byId("text").replaceChildren();
  shown = (pages[view.page] ?? []).map(section => {
    const data = JSON.parse(section.textContent), number = Number(section.dataset.document);
    const place = documents.length > 1 ? `${count(number + 1)}. ` : "";
    const heading = make("h2", "", place, make("bdi", "", documents[number].name));
    heading.append(data.offset ? `, from byte ${count(data.offset)}` : "");
    byId("text").append(heading);
    return Object.assign(new Panel(byId("text"), data), {heading, number});
  });
  lay();
}

function showPoint() {
  const {points} = training, point = points[byId("point").value = view.point], [panel] = excerpt;
  Object.assign(panel.data, point);
  byId("moment").value = `Step ${count(point.step)}, ${Math.round(100 * point.flops / points.at(-1).flops)}% of the FLOPs: `
    + `${(panel.bytes.length / point.starts.at(-1).length).toFixed(2)} bytes per chunk`;
}

/** Measuring comes first, since drawing between two measurements would make the browser lay the page out again. */
function lay(panels = [...shown, ...excerpt]) {
  const scale = scaleFor(byId("shade").value = view.shade, shown);
  const ofExcerpt = scale && PROBABILITY;  // The course of training has no costs.
  byId("scale").replaceChildren(...(scale ? legend(scale) : []));
  byId("training-scale")?.replaceChildren(...(scale ? legend(ofExcerpt) : []));
  document.documentElement.style.setProperty("--controls", `${byId("controls").offsetHeight}px`);
  for (const panel of panels) panel.measure();
  for (const panel of panels) panel.draw(excerpt.includes(panel) ? ofExcerpt : scale);
  cursor.refresh();
  followScroll();
}

/** The list names the document at the top of the window. The last ones cannot get there, so those stay if chosen. */
function followScroll() {
  const top = byId("controls").getBoundingClientRect().bottom + 1, chosen = Number(byId("document").value);
  const inView = shown.filter(panel => panel.element.getBoundingClientRect().bottom > top);
  const atEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - 1;
  const panel = (atEnd && inView.find(({number}) => number === chosen)) || (inView[0] ?? shown.at(-1));
  byId("scale").style.visibility = inView.length ? "" : "hidden";
  if (panel) choose(panel.number, !panel.data.offset && panel.heading.getBoundingClientRect().bottom > top);
}

function choose(number, atStart = true) {
  const option = options[number];
  if (atStart) further.remove();
  else if (option.nextSibling !== further) option.after(Object.assign(further, {text: option.text, value: number}));
  (atStart ? option : further).selected = true;
}

function remember() {
  history.replaceState(view, "");
}

/** A link within the page makes an entry that has no view yet. */
function recall() {
  if (!history.state) remember();
  Object.assign(view, history.state);
  // The file may have been written anew since.
  view.page = clamp(view.page, 0, Math.max(0, pages.length - 1));
  if (![...byId("shade").options].some(option => option.value === view.shade)) view.shade = "bits";
  if (training) {
    view.point = clamp(view.point, 0, training.points.length - 1);
    showPoint();
  }
  showPage();
}

function turn(page) {
  view.page = clamp(page, 0, pages.length - 1);
  remember();
  showPage();
  scrollTo(0, 0);
  choose(shown[0].number, !shown[0].data.offset);
}

function jump(number) {
  const page = pages.findIndex(sections => sections.some(section => Number(section.dataset.document) === number));
  if (page !== view.page) turn(page);
  shown.find(panel => panel.number === number).heading.scrollIntoView();
  choose(number);
}

function neighbour(panel, step) {
  if (!shown.includes(panel)) return null;
  const next = shown[shown.indexOf(panel) + step];
  if (next || !pages[view.page + step]) return next;
  turn(view.page + step);
  return shown.at(step > 0 ? 0 : -1);
}

byId("pages").textContent = count(pages.length);
byId("pager").hidden = pages.length < 2;
byId("document").hidden = documents.length < 2;
// Records with no id all have their file's name, so their first words follow. U+2068 and U+2069 are a <bdi> in text.
const options = documents.map(({name, opening}, number) =>
  byId("document").appendChild(new Option(`${count(number + 1)}. \u2068${name}\u2069: \u2068${opening}\u2069`, number)));
byId("document").onchange = () => jump(Number(byId("document").value));
byId("page").onchange = () => turn((Math.round(byId("page").valueAsNumber) || 1) - 1);
byId("previous").onclick = () => turn(view.page - 1);
byId("next").onclick = () => turn(view.page + 1);
byId("shade").onchange = () => {
  view.shade = byId("shade").value;
  remember();
  lay();
};
if (training) {
  byId("point").oninput = () => {
    view.point = byId("point").valueAsNumber;
    showPoint();
    lay(excerpt);
  };
  byId("point").onchange = remember;  // Not at each step of a drag: browsers limit how often the history may change.
}
addEventListener("scroll", followScroll);
addEventListener("popstate", recall);
recall();
// Draw again whenever the width changes, which it also does when a scroll bar comes or goes.
let width = byId("text").clientWidth;
new ResizeObserver(() => {
  if (width !== (width = byId("text").clientWidth)) lay();
}).observe(byId("text"));
