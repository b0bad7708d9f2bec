// Keeps the review in the browser, and saves the pairs of the accepted findings. Each pair is already a line of JSON.
const lines = JSON.parse(document.getElementById("pairs").textContent);
const save = document.getElementById("save");
const key = `shunt-audit-${document.body.dataset.digest}`; // so that another audit at this address starts afresh
const inputs = [...document.querySelectorAll("input")];
const folds = [...document.querySelectorAll("details")];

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

function keep() {
  const review = { checked: inputs.map((input) => input.checked), open: folds.map((fold) => fold.open) };
  withStorage((storage) => storage.setItem(key, JSON.stringify(review)));
  count();
}

function restore() {
  withStorage((storage) => {
    const review = JSON.parse(storage.getItem(key));
    review?.checked.forEach((checked, n) => (inputs[n].checked = checked));
    review?.open.forEach((open, n) => (folds[n].open = open));
  });
  count();
}

save.addEventListener("click", () => {
  const href = URL.createObjectURL(new Blob(chosen(), { type: "application/jsonl" }));
  Object.assign(document.createElement("a"), { href, download: "accepted-pairs.jsonl" }).click();
});
document.addEventListener("change", keep);
document.addEventListener("toggle", keep, true);
window.addEventListener("pageshow", restore);
restore();
