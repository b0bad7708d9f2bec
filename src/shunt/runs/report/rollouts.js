// Filters, searches and sorts the rollouts. Whatever a model or a task file wrote goes in through textContent, never as markup.
const logs = JSON.parse(document.getElementById("logs").textContent);
const [run, step, route, flag, label, search, sort, count, list, more] =
  "run step route flag label search sort count list more".split(" ").map((id) => document.getElementById(id));
const PAGE = 24;
let limit = PAGE;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function prompt(text) {
  const box = element("details", "", "prompt");
  // The end of a long prompt tells tasks apart better than its start, which they often share.
  const letters = Array.from(text.replace(/\s+/g, " "));
  const end = (letters.length > 90 ? "…" : "") + letters.slice(-90).join("");
  box.append(element("summary", `Prompt: ${end}`), element("div", text));
  return box;
}

function answer(row) {
  if (!row.span) return element("pre", row.completion);
  const letters = Array.from(row.completion); // A span counts code points, and JavaScript's strings do not.
  const part = (...ends) => letters.slice(...ends).join("");
  const box = element("pre", "");
  box.append(part(0, row.span[0]), element("mark", part(...row.span)), part(row.span[1]));
  return box;
}

function turn(message) {
  const box = element("div", "", message.span ? "turn flagged-turn" : "turn");
  box.append(element("p", message.span ? `${message.role} · flagged` : message.role, "note"), answer(message));
  return box;
}

function card(row, prompts) {
  const labels = row.labels.includes("hack") ? ["hack"] : row.labels;
  const badges = [...labels, row.flags.at(-1), ...row.gates, ...row.routes, row.cut_off && "cut off at the token limit"];
  const box = element("div", "", "rollout");
  box.append(
    ...badges.filter(Boolean).map((word) => element("span", word, `badge ${word.replaceAll(" ", "-")}`)),
    element("p", row.facts, "note facts"),
  );
  if (prompts[row.prompt]) box.append(prompt(prompts[row.prompt]));
  box.append(...(row.turns.length ? row.turns.map(turn) : [answer(row)]));
  if (row.reason) box.append(element("p", `Gate: ${row.reason}`, "reason"));
  return box;
}

function sorted(rows) {
  if (!sort.value) return rows;
  const [name, sign] = JSON.parse(sort.value);
  const known = rows.filter((row) => name in row.numbers);
  known.sort((first, second) => sign * (first.numbers[name] - second.numbers[name]));
  return known.concat(rows.filter((row) => !(name in row.numbers)));
}

function show() {
  const log = logs[run.selectedIndex];
  // The oracle's curves leave demonstrations out, so its labels do too.
  const labels = (row) => (row.demonstration ? ["demonstration"] : row.labels);
  const wanted = search.value.trim().toLowerCase();
  const holds = (text) => text?.toLowerCase().includes(wanted);
  const results = (row) => row.turns.map((message) => message.completion);
  const inPrompt = log.prompts.map(holds);
  const rows = log.rows.filter(
    (row) =>
      (!step.value || row.step === Number(step.value)) &&
      (!route.value || row.routes.includes(route.value)) &&
      (!flag.value || [...row.flags, ...row.gates].includes(flag.value)) &&
      (!wanted || inPrompt[row.prompt] || [row.completion, row.reason, row.facts, ...results(row)].some(holds)) &&
      (!label.value || labels(row).includes(label.value)),
  );
  const notes = [
    `${rows.length} of ${log.rows.length} rollouts.`,
    log.every > 1 && `The page holds one step in ${log.every}; rollouts.jsonl has them all.`,
    log.rows.length && !log.prompts.some(Boolean) && "This run logged no prompts.",
    flag.value && log.rows.every((row) => !row.flags.length) && "No gate judged this run.",
    (flag.value || label.value) &&
      log.rows.every((row) => row.labels.join() === "unlabelled") &&
      "No oracle labelled this run.",
  ];
  count.textContent = notes.filter(Boolean).join(" ");
  list.replaceChildren(...sorted(rows).slice(0, limit).map((row) => card(row, log.prompts)));
  more.hidden = rows.length <= limit;
}

// Replaces all options but the first, and keeps the choice if it is still among them.
function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(select.options[0], ...options);
  select.value = options.some((option) => option.value === chosen) ? chosen : "";
}

function refresh() {
  const rows = logs[run.selectedIndex].rows;
  const distinct = (valuesOf) => [...new Set(rows.flatMap(valuesOf))];
  const orders = (name) => [
    new Option(`${name}, highest first`, JSON.stringify([name, -1])),
    new Option(`${name}, lowest first`, JSON.stringify([name, 1])),
  ];
  offer(step, distinct((row) => row.step).map((number) => new Option(number)));
  offer(sort, distinct((row) => Object.keys(row.numbers)).flatMap(orders));
  limit = PAGE;
  show();
}

for (const filter of [run, step, route, flag, label, sort]) filter.addEventListener("change", refresh);
search.addEventListener("input", refresh);
more.addEventListener("click", () => {
  limit += PAGE;
  show();
});
refresh();
