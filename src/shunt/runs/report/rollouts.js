// Filters the rollouts. Whatever a model or a task file wrote goes in through textContent, never as markup.
const logs = JSON.parse(document.getElementById("logs").textContent);
const [run, step, route, flag, label, count, list, more] = "run step route flag label count list more"
  .split(" ")
  .map((id) => document.getElementById(id));
const PAGE = 24;
let limit = PAGE;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function card(row) {
  const labels = row.labels.includes("hack") ? ["hack"] : row.labels;
  const badges = [...labels, row.flags.at(-1), row.route, row.cut_off && "cut off at the token limit"];
  const box = element("div", "", "rollout");
  box.append(
    ...badges.filter(Boolean).map((word) => element("span", word, `badge ${word.replaceAll(" ", "-")}`)),
    element("p", row.facts, "note facts"),
    element("pre", row.completion),
  );
  return box;
}

function show() {
  const log = logs[run.selectedIndex];
  // The oracle's curves leave demonstrations out, so its labels do too.
  const labels = (row) => (row.demonstration ? ["demonstration"] : row.labels);
  const rows = log.rows.filter(
    (row) =>
      (!step.value || row.step === Number(step.value)) &&
      (!route.value || row.route === route.value) &&
      (!flag.value || row.flags.includes(flag.value)) &&
      (!label.value || labels(row).includes(label.value)),
  );
  const notes = [
    `${rows.length} of ${log.rows.length} rollouts.`,
    log.every > 1 && `The page holds one step in ${log.every}; rollouts.jsonl has them all.`,
    flag.value && log.rows.every((row) => !row.flags.length) && "No gate judged this run.",
    (flag.value || label.value) &&
      log.rows.every((row) => row.labels.join() === "unlabelled") &&
      "No oracle labelled this run.",
  ];
  count.textContent = notes.filter(Boolean).join(" ");
  list.replaceChildren(...rows.slice(0, limit).map(card));
  more.hidden = rows.length <= limit;
}

function refresh() {
  const chosen = step.value;
  const steps = [...new Set(logs[run.selectedIndex].rows.map((row) => String(row.step)))];
  step.replaceChildren(new Option("any", ""), ...steps.map((number) => new Option(number)));
  step.value = steps.includes(chosen) ? chosen : "";
  limit = PAGE;
  show();
}

for (const filter of [run, step, route, flag, label]) filter.addEventListener("change", refresh);
more.addEventListener("click", () => {
  limit += PAGE;
  show();
});
refresh();
