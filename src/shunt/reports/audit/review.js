// Keeps the review in the browser, and saves the pairs of the accepted findings. Each pair is already a line of JSON.
const lines = JSON.parse(document.getElementById("pairs").textContent);
const save = document.getElementById("save");
const key = `shunt-audit-${document.body.dataset.digest}`; // so that another audit at this address starts afresh
const inputs = [...document.querySelectorAll("input")];
const controls = [...inputs, ...document.querySelectorAll("details")];
const stateOf = (control) => (control.tagName === "INPUT" ? "checked" : "open");

function chosen() {
  const boxes = document.querySelectorAll(".finding:has([value=accept]:checked) .keep:checked");
  return [...boxes].map((box) => lines[box.dataset.finding][box.dataset.pair]);
}

function count() {
  const pairs = chosen().length;
  save.textContent = `Save ${pairs} ${pairs === 1 ? "pair" : "pairs"}`;
  save.disabled = !pairs;
}

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    document.getElementById("kept").textContent = "This browser will not keep your review, so save before you leave.";
  }
}

// Each control has an entry of its own, so that a second tab cannot write its stale choices over this one's.
function keep({ target }) {
  const group = target.name ? inputs.filter((input) => input.name === target.name) : [target];
  withStorage((storage) => group.forEach((one) => storage.setItem(`${key}-${controls.indexOf(one)}`, one[stateOf(one)])));
  count();
}

function restore(some) {
  withStorage((storage) => {
    for (const [n, control] of some.entries()) {
      const kept = storage.getItem(`${key}-${n}`);
      if (kept) control[stateOf(control)] = kept === "true";
    }
  });
  count();
}

save.addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob(chosen(), { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "accepted-pairs.jsonl" }).click();
});
document.addEventListener("change", keep);
document.addEventListener("toggle", keep, true);
window.addEventListener("pageshow", () => restore(controls));
window.addEventListener("storage", () => restore(inputs));
restore(controls);
