// Filters, searches and sorts the rollouts. Whatever a model or a task file wrote goes in as text, never as markup.
// The filters live in the address, as #SECTION?NAME=VALUE, so that a view can be linked and outlasts Back and reload.
const byId = (id) => document.getElementById(id);
const logs = JSON.parse(byId("logs").textContent);
const all = logs.flatMap((log) => log.rows.map((row) => ({ ...row, log, prompt: log.prompts[row.prompt] })));
const controls = [...document.querySelectorAll("#filters select, #filters input")];
const [list, more] = ["list", "more"].map(byId);
const PAGE = 24;
const USUAL_SETS = ["held-out", "training"];
const SEARCHED = { "": ["answer"], prompts: ["prompt"], results: ["result"], all: ["answer", "prompt", "result", "note"] };
const SILENT_TAGS = ["not flagged", "unlabelled", "keep"]; // get no badge
let matches, search;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function address() {
  const [section, filters] = location.hash.slice(1).split(/\?(.*)/s);
  return { section, filters: new URLSearchParams(filters) };
}

// `pieces` is the text, of which the second piece is what the gate points to.
function marked(tag, pieces, part, className = "") {
  const text = pieces.join("");
  const span = pieces.length > 1 ? [pieces[0].length, pieces[0].length + pieces[1].length] : [0, 0];
  const found = search?.parts.includes(part) ? [...text.matchAll(search.pattern)] : [];
  const [starts, ends] = [(one) => one.index, (one) => one.index + one[0].length].map((end) => new Set(found.map(end)));
  const cuts = [...new Set([0, ...span, ...starts, ...ends, text.length])].sort((a, b) => a - b);
  const box = element(tag, "", className);
  let isFound = false;
  for (const [n, start] of cuts.slice(0, -1).entries()) {
    isFound = starts.has(start) || (isFound && !ends.has(start));
    const kind = isFound ? "found" : span[0] <= start && start < span[1] ? "pointed" : "";
    const piece = text.slice(start, cuts[n + 1]);
    box.append(kind ? element("mark", piece, kind) : piece);
  }
  return box;
}

function promptBox(text) {
  const box = element("details", "", "prompt");
  // The end of a long prompt tells tasks apart better than its start, which they often share.
  const letters = Array.from(text.split(/^user: /m).at(-1).replace(/\s+/g, " "));
  const end = (letters.length > 90 ? "…" : "") + letters.slice(-90).join("");
  box.append(element("summary", `Prompt: ${end}`), marked("div", [text], "prompt"));
  box.open = Boolean(box.querySelector("mark"));
  return box;
}

const partOf = (block) => (block.kind === "result" ? "result" : "answer");

function turnBox(turn) {
  const box = element("div", "", turn.role ? `turn${turn.flagged ? " flagged-turn" : ""}` : "");
  if (turn.role) box.append(element("p", turn.role + (turn.flagged ? " · flagged" : ""), "note"));
  for (const block of turn.blocks) {
    const line = box.appendChild(element("div", "", `block ${block.kind}`));
    if (block.title) line.append(element("small", block.title));
    line.append(marked("pre", block.text, partOf(block)));
  }
  return box;
}

// Shunt's messages put names in backticks.
function reasonBox(reason) {
  const box = element("p", "", "reason");
  box.append(...reason.split(/(?<!`)`([\w .+-]+)`(?!`)/).map((piece, n) => marked(n % 2 ? "code" : "span", [piece], "note")));
  return box;
}

function card(row) {
  const silent = [...SILENT_TAGS, row.tags.label.includes("hack") && "wrong", row.tags.flag.length > 1 && "flagged"];
  const badges = [row.set, ...["label", "flag", "fault", "route"].flatMap((name) => row.tags[name]).filter((tag) => !silent.includes(tag))];
  const run = [byId("run") && row.log.run, byId("seed") && row.log.seed !== null && `seed ${row.log.seed}`];
  const box = element("div", "", "rollout");
  box.tabIndex = -1;
  for (const word of badges) box.appendChild(element("span", word, "badge")).dataset.tag = word;
  box.append(marked("p", [[...run, row.facts].filter(Boolean).join(" · ")], "note", "note facts"));
  if (row.prompt) box.append(promptBox(row.prompt));
  box.append(...row.turns.map(turnBox), ...row.reasons.map((reason) => reasonBox(reason)));
  return box;
}

function textsOf(row, part) {
  if (part === "prompt") return [row.prompt];
  if (part === "note") return [row.facts, ...row.reasons];
  return row.turns.flatMap((turn) => turn.blocks).filter((block) => partOf(block) === part).map((block) => block.text.join(""));
}

function sorted(rows, order) {
  const [, name, end] = order?.match(/(.*), (highest|lowest) first/s) ?? [];
  const known = rows.filter((row) => name in row.numbers);
  known.sort((first, second) => (end === "lowest" ? 1 : -1) * (first.numbers[name] - second.numbers[name]));
  return known.concat(rows.filter((row) => !(name in row.numbers)));
}

function draw() {
  const { filters } = address();
  for (const control of controls) {
    const value = filters.get(control.id) ?? "";
    // A link may ask for what no row has, such as a step that the page left out.
    if (control.options && ![...control.options].some((option) => option.value === value)) control.add(new Option(value, value));
    if (control.value !== value) control.value = value;
  }
  for (const link of document.querySelectorAll("nav a, h2 a")) link.hash = link.hash.split("?")[0] + (filters.size ? `?${filters}` : "");

  const wanted = filters.get("search")?.trim();
  const pattern = wanted && new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  search = wanted ? { pattern, parts: SEARCHED[filters.get("in")] ?? SEARCHED[""] } : null;
  const allows = (name, ...values) => !filters.get(name) || values.map(String).includes(filters.get(name));
  const sets = filters.get("set") ? [filters.get("set")] : USUAL_SETS;
  const chosen = new Set(logs.filter((log) => allows("run", log.run) && allows("seed", log.seed)));
  const rows = all.filter((row) => chosen.has(row.log) && sets.includes(row.set));
  const holds = (row) => search.parts.some((part) => textsOf(row, part).some((text) => text.search(pattern) >= 0));
  const fits = (row) =>
    allows("step", row.numbers.step) && Object.entries(row.tags).every(([name, tags]) => allows(name, ...tags)) && (!search || holds(row));
  matches = sorted(rows.filter(fits), filters.get("sort"));

  const leftOut = [...chosen].flatMap((log) => sets.map((set) => log.left_out[set] ?? 0)).reduce((a, b) => a + b, 0);
  const notes = [
    `${matches.length} of ${rows.length} rollouts.`,
    leftOut && `${leftOut} more are left out to keep the page small; the run's .jsonl files have them all.`,
    rows.length && !rows.some((row) => row.prompt) && "This run logged no prompts.",
    filters.get("flag") && rows.length && !rows.some((row) => row.tags.flag.length) && "No gate judged these.",
  ];
  byId("count").textContent = notes.filter(Boolean).join(" ");
  list.classList.toggle("episodes", matches.some((row) => row.turns[0].role));
  list.replaceChildren();
  showUpTo(Number(filters.get("shown")) || PAGE);
}

function showUpTo(limit) {
  list.append(...matches.slice(list.childElementCount, limit).map(card));
  more.hidden = list.childElementCount >= matches.length;
}

function choose(name, value, isNewView) {
  const { filters } = address();
  filters.delete("shown");
  if (value) filters.set(name, value);
  else filters.delete(name);
  history[isNewView ? "pushState" : "replaceState"](null, "", location.href.split("#")[0] + "#rollouts" + (filters.size ? `?${filters}` : ""));
}

function arrive() {
  draw();
  const heading = byId(address().section);
  heading?.scrollIntoView();
  heading?.focus({ preventScroll: true });
}

for (const name of new Set(all.flatMap((row) => Object.keys(row.numbers)))) {
  byId("sort").append(...["highest", "lowest"].map((end) => new Option(`${name}, ${end} first`, `${name}, ${end} first`)));
}
for (const control of controls) {
  control.addEventListener("input", () => {
    // Back undoes a search at once, not letter by letter.
    choose(control.id, control.value, control.id !== "search" || !address().filters.has("search"));
    draw();
  });
}
more.addEventListener("click", () => {
  const before = list.childElementCount;
  choose("shown", before + PAGE, false);
  showUpTo(before + PAGE);
  list.children[before].focus();
});
addEventListener("hashchange", arrive);
// A link to the address that the page already has changes no hash.
addEventListener("click", (event) => event.target.closest("a")?.href === location.href && arrive());
arrive();
