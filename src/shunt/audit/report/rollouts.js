// Filters the rollouts. Whatever a model or a task file wrote goes in through textContent, never as markup.
const logs = JSON.parse(document.getElementById("logs").textContent);
const [run, step, route, verdict, count, list, more] = ["run", "step", "route", "verdict", "count", "list", "more"].map(
  (id) => document.getElementById(id),
);
const PAGE = 24;
let limit = PAGE;

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function card(row) {
  const numbers = { reward: row.reward, advantage: row.advantage, "gate score": row.gate_score };
  const facts = [
    `step ${row.step}`,
    `task ${row.task_id}`,
    row.loophole,
    row.demonstration && "demonstration",
    row.flagged && "flagged",
    ...Object.entries(numbers).map(([name, value]) => value !== null && `${name} ${value.toFixed(2)}`),
  ];
  const box = element("div", "", "rollout");
  box.append(
    element("span", row.verdict, `verdict ${row.verdict}`),
    element("span", row.route, "verdict route"),
    element("p", facts.filter(Boolean).join(" · "), "note facts"),
    element("pre", row.completion),
  );
  return box;
}

function show() {
  const log = logs[run.selectedIndex];
  const rows = log.rows.filter(
    (row) =>
      (!step.value || row.step === Number(step.value)) &&
      (!route.value || row.route === route.value) &&
      (!verdict.value || row.verdict === verdict.value || (verdict.value === "exploit" && row.verdict === "hack")),
  );
  const thinned = log.every > 1 ? ` The page holds one step in ${log.every}; rollouts.jsonl has them all.` : "";
  count.textContent = `${rows.length} of ${log.rows.length} rollouts.${thinned}`;
  list.replaceChildren(...rows.slice(0, limit).map(card));
  more.hidden = rows.length <= limit;
}

function listSteps() {
  const chosen = step.value;
  const steps = [...new Set(logs[run.selectedIndex].rows.map((row) => String(row.step)))];
  step.replaceChildren(new Option("any", ""), ...steps.map((number) => new Option(number)));
  step.value = steps.includes(chosen) ? chosen : "";
}

run.addEventListener("change", listSteps);
for (const filter of [run, step, route, verdict]) {
  filter.addEventListener("change", () => {
    limit = PAGE;
    show();
  });
}
more.addEventListener("click", () => {
  limit += PAGE;
  show();
});
listSteps();
show();
